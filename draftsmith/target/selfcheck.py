"""Compare a runtime with the model's ordinary forward pass, so that none is wrong in silence."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from draftsmith.kernel.linear import KernelLinear
from draftsmith.target.backends.base import Backend, Output
from draftsmith.target.backends.recurrent import ChainPool
from draftsmith.target.chat import Chat
from draftsmith.target.session import Session, TreePool
from draftsmith.target.spec import TargetSpec

#: The relative error that is allowed. Half precision needs room for rounding that builds up over the layers.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
#: The same where the kernel rounds activations to 8 bits. The reference has the same quantised weights.
ROUNDED_TOLERANCE = 2.5e-1
TEXT = (
    "The old ferry crossed the river twice a day, once in the morning and once again just before the sun went down. "
    "Most of its passengers were farmers on their way to the market, and they knew one another by name. When the "
    "bridge was finished in 1962, the council voted to sell the boat, but nobody made an offer. It is now a museum, "
    "where visitors can start the engine, read the captain's log, and learn why the crossing took so long in spring."
)
PASSAGE_TOKENS = 96
#: These follow the text, so that there are enough tokens with any tokenizer.
SPARE_TOKENS = range(3, 19)


class SelfCheck:
    """Prefills a prompt, verifies a draft, keeps the right part of it and decodes one more token, as decoding does.

    Each check returns what went wrong, or None if logits and features equal those of one plain pass.
    """

    def __init__(self, model: PreTrainedModel, chat: Chat, spec: TargetSpec) -> None:
        self.model = model
        self.layers = (spec.num_layers // 2, spec.num_layers)
        tokens = [token % spec.vocab_size for token in [*chat.encode(TEXT), *SPARE_TOKENS]]
        #: What a quantised model is compared with its original on. The check itself reads only `text`, its start.
        self.passage = tokens[: min(PASSAGE_TOKENS, spec.context)]
        self.text = tokens[:12]
        self.prompt = tokens[:8]
        self.accepted = tokens[8:11]
        self.next_token = tokens[11]
        self.rejected = tokens[12:16]
        self.dtype: torch.dtype = model.dtype
        self.rounds_activations = any(isinstance(module, KernelLinear) for module in model.modules())

    @functools.cached_property
    def expected(self) -> Output:
        """What one plain pass gives. It may be set instead, for a model that does not hold its weights."""
        input_ids = torch.tensor([self.text], device=self.model.device)
        return self.expected_in(self.model(input_ids=input_ids, output_hidden_states=True))

    def expected_in(self, output: Any) -> Output:
        """The same, from transformers' output for a batch whose first sequence starts with `text`."""
        end = len(self.text)
        features = torch.stack([output.hidden_states[layer][0, :end].cpu() for layer in self.layers], dim=1)
        return Output(output.logits[0, len(self.prompt) - 1 : end], features)

    def on_tree(self, backend: Backend) -> str | None:
        """The accepted path lies behind rejected branches, so keeping it moves rows of the cache."""
        # 0 first ─┬─ 1 ─── 3 ─── 4
        #          ├─ 2
        #          └─ 5 second ─┬─ 6
        #                       └─ 7 third
        first, second, third = self.accepted
        nodes = [first, *self.rejected, second, self.prompt[0], third]
        parents = [-1, 0, 0, 1, 3, 0, 5, 5]
        return self._compare(TreePool(backend, self.layers).open(), nodes, parents, path=[0, 5, 7])

    def on_chain(self) -> str | None:
        """The chain has two rejected tokens at its end, which the model's own cache must forget."""
        nodes = [*self.accepted, *self.rejected[:2]]
        parents = [-1, 0, 1, 2, 3]
        return self._compare(ChainPool(self.model, self.layers).open(), nodes, parents, path=[0, 1, 2])

    @torch.inference_mode()
    def _compare(self, session: Session, nodes: list[int], parents: list[int], path: list[int]) -> str | None:
        expected = self.expected
        prefilled = session.prefill(self.prompt)
        verified = session.verify(nodes, parents)
        session.keep(path)
        decoded = session.verify([self.next_token], [-1])
        logits = torch.cat([prefilled.logits, verified.logits[path], decoded.logits])  # from the prompt's last token on
        features = torch.cat([prefilled.features, verified.features[path], decoded.features])  # [text, layers, width]

        logit_errors = _relative_errors(logits, expected.logits)
        feature_errors = _relative_errors(features, expected.features)
        tolerance = TOLERANCE.get(self.dtype, TOLERANCE[torch.float32])
        if self.rounds_activations:
            # A first token has a few huge channels, which drown their groups and later cancel, so its row is noisy.
            feature_errors = feature_errors.mean()
            tolerance = ROUNDED_TOLERANCE
        error = float(torch.maximum(logit_errors.max(), feature_errors.max()))
        return None if error <= tolerance else f"its results differ from transformers' by {error:.1%}"  # NaN fails too


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """One for each row."""
    actual = actual.float().cpu()
    expected = expected.float().cpu()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-9)
