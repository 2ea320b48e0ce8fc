"""Whether rounding explains why two answers differ that should be the same."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from draftsmith.engine.hf_generate import sampling_and_stop
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.sequence import Sampling
from draftsmith.ops.sampling import noise_keys, truncated_softmax, waiting_times
from draftsmith.target.chat import shared_length
from draftsmith.target.spec import is_quantised
from draftsmith.target.target import Target

# Two logits are a near-tie within this many steps of the target's precision, or within the fixed gap.
ROUNDING_STEPS = 4
NEAR_TIE_GAP = 1e-3
# A quantised matmul rounds its input to 8 bits, whatever the target's dtype.
QUANTISED_EPS = 2**-7


@torch.inference_mode()
def find_difference(
    target: Target, prompt: list[int], tokens: list[int], plain: list[int], params: SamplingParams | None = None
) -> dict[str, Any]:
    """The first position at which two answers differ, and the gap between their tokens' logits there."""
    position = shared_length(tokens, plain)
    if position == min(len(tokens), len(plain)):
        return {"position": position, "logit_gap": None}
    history = prompt + plain[:position]
    logits = target.prefill(history).logits[:1].float()  # [1, vocabulary]
    if penalty := target.generation_model.generation_config.repetition_penalty:
        # It applies to greedy decoding too, so the tie is between the penalised logits.
        input_ids = torch.tensor([history], device=logits.device)
        logits = RepetitionPenaltyLogitsProcessor(float(penalty))(input_ids, logits)
    rivals = torch.tensor([plain[position], tokens[position]])
    gap = abs(float(logits[0].cpu()[rivals].diff()))
    if params and params.temperature:
        gap = _sampled_gap(logits[0].cpu(), rivals, sampling_and_stop(target, prompt, params)[0], len(history))

    def within(eps: float) -> bool:
        return gap <= max(ROUNDING_STEPS * eps * float(logits.abs().max()), NEAR_TIE_GAP)

    # `target.model` comes last, as a packed target has to build it.
    near_tie = within(torch.finfo(target.dtype).eps) or (within(QUANTISED_EPS) and is_quantised(target.model))
    return {"position": position, "logit_gap": gap, "near_tie": near_tie}


def _sampled_gap(logits: Tensor, rivals: Tensor, sampling: Sampling, position: int) -> float:
    """The gap with the seed's Gumbel noise added, or if that is less, either token's to the cut of top-k and top-p."""
    keys = noise_keys(np.array([sampling.seed % 2**64], dtype=np.uint64), np.array([position]))
    noise = -waiting_times(torch.from_numpy(keys), rivals[None])[0].log()
    gaps = [(logits[rivals] + sampling.temperature * noise).diff()]
    ranked = logits.sort(descending=True).values
    filters = torch.tensor([[sampling.top_k or len(logits), sampling.top_p, sampling.min_p]]).split(1, dim=1)
    kept = int(truncated_softmax(ranked[None] / sampling.temperature, *filters).count_nonzero())
    gaps += [logits[rivals] - edge for edge in ranked[kept - 1 : kept + 1] if kept < len(logits)]
    return float(torch.cat(gaps).abs().min())
