"""What a head learns from: the target's hidden states and its likeliest next tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.target.backends.base import Output


class TargetSignals(NamedTuple):
    """For each position: features `[layers, width]`, and the likeliest next tokens with their log-probabilities."""

    features: Tensor
    teacher_ids: Tensor
    teacher_logprobs: Tensor

    def rows(self, start: int, end: int | None = None) -> "TargetSignals":
        return TargetSignals(*(part[start:end] for part in self))

    @staticmethod
    def join(pieces: list["TargetSignals"]) -> "TargetSignals":
        return TargetSignals(*(torch.cat(parts) for parts in zip(*pieces, strict=True)))


def topk_logprobs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The top log-probabilities of each row, and their ids."""
    logits, size, block = logits.float(), logits.shape[-1], 32
    if size <= max(8192, 4 * block * count):
        return logits.log_softmax(-1).topk(min(count, size))
    # The best tokens lie in the blocks with the best maxima, which spares sorting the rest.
    blocks = F.pad(logits, (0, -size % block), value=-torch.inf) if size % block else logits
    blocks = blocks.unflatten(-1, (-1, block))
    chosen = blocks.amax(-1).topk(count).indices
    values, places = blocks.gather(1, chosen[..., None].expand(-1, -1, block)).flatten(1).topk(count)
    ids = chosen.gather(1, places // block) * block + places % block
    return values - logits.logsumexp(-1, keepdim=True), ids


def to_signals(output: Output, top_k: int) -> TargetSignals:
    """A pass as it is stored. Positions that have no logits, which are never supervised, get zeros."""
    logprobs, ids = topk_logprobs(output.logits, top_k)
    missing = (0, 0, len(output.features) - len(ids), 0)
    parts = output.features.bfloat16(), F.pad(ids.int(), missing), F.pad(logprobs.half(), missing)
    return TargetSignals(*(part.cpu() for part in parts))
