"""Compare a runtime with the model's ordinary forward pass, so that none is wrong in silence."""

import functools
import os

import torch
from torch import Tensor
from transformers import PreTrainedModel

from draftsmith.errors import explained
from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.batch import Output
from draftsmith.target.backends.base import Backend
from draftsmith.target.backends.windows import narrowed
from draftsmith.target.chat import Chat
from draftsmith.target.runner import StaticRunner
from draftsmith.target.spec import TargetSpec

#: The relative error that is allowed. Half precision needs room for rounding that builds up over the layers.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
#: The same where the kernel rounds activations to 8 bits. The reference has the same quantised weights.
ROUNDED_TOLERANCE = 2.5e-1
#: Replaces both, for a model whose rounding is known to be worse.
TOLERANCE_VARIABLE = "DRAFTSMITH_TOLERANCE"
TEXT = (
    "The old ferry crossed the river twice a day, once in the morning and once again just before the sun went down. "
    "Most of its passengers were farmers on their way to the market, and they knew one another by name. When the "
    "bridge was finished in 1962, the council voted to sell the boat, but nobody made an offer. It is now a museum, "
    "where visitors can start the engine, read the captain's log, and learn why the crossing took so long in spring."
)
PASSAGE_TOKENS = 96
#: These follow the text, so that there are enough tokens with any tokenizer.
SPARE_TOKENS = range(3, 43)
#: The checked prompt ends just before a block does, so that the tree crosses into the next.
PROMPT_TOKENS = BLOCK_SIZE - 2


class SelfCheck:
    """Prefills a prompt, verifies a draft, commits the right part of it and decodes one more token, as decoding does.

    Another sequence shares each pass. Sliding windows are narrowed meanwhile, so that the text reaches past them.
    """

    def __init__(self, model: PreTrainedModel, chat: Chat, spec: TargetSpec) -> None:
        self.model = model
        self.layers = (spec.num_layers // 2, spec.num_layers)
        tokens = [token % spec.vocab_size for token in [*chat.encode(TEXT), *SPARE_TOKENS]]
        #: What a quantised model is compared with its original on. The check itself reads only `text`, its start.
        self.passage = tokens[: min(PASSAGE_TOKENS, spec.context)]
        end = max(1, min(PROMPT_TOKENS, spec.context - 5))
        self.text = tokens[: end + 4]
        self.prompt = tokens[:end]
        self.accepted = tokens[end : end + 3]
        self.rejected = tokens[end + 4 : end + 8]
        self.dtype: torch.dtype = model.dtype
        self.rounds_activations = any(getattr(module, "rounds_activations", False) for module in model.modules())
        self.has_experts = any(hasattr(module, "experts") for module in model.modules())
        with explained(f"{TOLERANCE_VARIABLE} must be a relative error", "Give one such as 0.3.", ValueError):
            self.chosen_tolerance = float(os.environ.get(TOLERANCE_VARIABLE) or 0)

    @functools.cached_property
    def expected(self) -> Output:
        """What one plain pass gives. It may be set instead, for a model that does not hold its weights."""
        input_ids = torch.tensor([self.text], device=self.model.device)
        with narrowed(self.model):
            output = self.model(input_ids=input_ids, output_hidden_states=True)
        features = torch.stack([output.hidden_states[layer][0].cpu() for layer in self.layers], dim=1)
        return Output(output.logits[0, len(self.prompt) - 1 :], features)

    @torch.inference_mode()
    def compare(self, backend: Backend) -> str | None:
        """What went wrong, or None if logits and features equal those of one plain pass."""
        expected = self.expected
        first, second, third = self.accepted
        if backend.verifies_trees:
            # 0 first ─┬─ 1 ─── 3 ─── 4
            #          ├─ 2
            #          └─ 5 second ─┬─ 6
            #                       └─ 7 third
            nodes = [first, *self.rejected, second, self.prompt[0], third]
            parents, path = [-1, 0, 0, 1, 3, 0, 5, 5], [0, 5, 7]
        else:
            nodes = [*self.accepted, *self.rejected[:2]]
            parents, path = [-1, 0, 1, 2, 3], [0, 1, 2]

        other = self.prompt[::-3]
        with narrowed(self.model, backend):
            runner = StaticRunner(backend, self.layers, [len(self.text)] * 2, len(nodes), graphs=True)
            # torch.compile specialises on one row, and the next number that it meets stands for all others.
            runner.prefill([other[:1], []])
            prefilled = runner.prefill([other, self.prompt])
            # A first tree is dropped whole. A graph that this pass captures is then replayed on other tokens.
            runner.verify([nodes, nodes[::-1]], parents, path=[])
            verified = runner.verify([nodes[::-1], nodes], parents, path)
            decoded = runner.verify([other[:1], self.text[-1:]], [-1], [0])
        found = [
            Output(prefilled.logits[1:], prefilled.features[len(other) :]),
            Output(*(part[len(nodes) :][path] for part in verified)),
            Output(*(part[1:] for part in decoded)),
        ]
        return self._fault(Output.join(found), expected)

    def _fault(self, found: Output, expected: Output) -> str | None:
        """Logits are those from the prompt's last token on, and features `[text, layers, width]`."""
        logit_errors = _relative_errors(found.logits, expected.logits)
        feature_errors = _relative_errors(found.features, expected.features)
        tolerance = TOLERANCE.get(self.dtype, TOLERANCE[torch.float32])
        if self.rounds_activations:
            # A first token has a few huge channels, which drown their groups and later cancel, so its row is noisy.
            feature_errors = feature_errors.mean()
            tolerance = ROUNDED_TOLERANCE
        if self.has_experts and (self.rounds_activations or self.dtype != torch.float32):
            # Rounding can send one row to another expert.
            logit_errors, feature_errors = logit_errors.mean(), feature_errors.mean()
        error = float(torch.maximum(logit_errors.max(), feature_errors.max()))
        passes = error <= (self.chosen_tolerance or tolerance)  # NaN fails
        return None if passes else f"its results differ from transformers' by {error:.1%}"


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """One for each row."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-9)
