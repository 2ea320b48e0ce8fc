"""Compare a runtime with the model's ordinary forward pass, so that none is wrong in silence."""

import functools
import os
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from draftsmith.errors import UserError
from draftsmith.kernel.linear import KernelLinear
from draftsmith.target.backends.base import Backend, Output
from draftsmith.target.backends.recurrent import ChainPool
from draftsmith.target.chat import Chat
from draftsmith.target.hybrid import pool_on
from draftsmith.target.session import Feed, Session
from draftsmith.target.spec import TargetSpec
from draftsmith.target.windows import narrowed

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
SPARE_TOKENS = range(3, 19)


class SelfCheck:
    """Prefills a prompt, verifies a draft, keeps the right part of it and decodes one more token, as decoding does.

    Each check returns what went wrong, or None if logits and features equal those of one plain pass. Sliding windows
    are narrowed meanwhile, so that the short text reaches past them.
    """

    def __init__(self, model: PreTrainedModel, chat: Chat, spec: TargetSpec) -> None:
        self.model = model
        self.spec = spec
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
        self.has_experts = any(hasattr(module, "experts") for module in model.modules())
        self.chosen_tolerance = _chosen_tolerance()

    @functools.cached_property
    def expected(self) -> Output:
        """What one plain pass gives. It may be set instead, for a model that does not hold its weights."""
        input_ids = torch.tensor([self.text], device=self.model.device)
        with narrowed(self.model):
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
        with narrowed(self.model, backend):
            return self._compare(pool_on(backend, self.layers, self.spec).open(), nodes, parents, path=[0, 5, 7])

    def on_chain(self) -> str | None:
        """The chain has two rejected tokens at its end, which the model's own cache must forget."""
        nodes = [*self.accepted, *self.rejected[:2]]
        parents = [-1, 0, 1, 2, 3]
        with narrowed(self.model):
            return self._compare(ChainPool(self.model, self.layers).open(), nodes, parents, path=[0, 1, 2])

    @torch.inference_mode()
    def on_chain_batch(self) -> str | None:
        """Beside a longer sequence with a longer chain, the checked one is padded on both sides."""
        expected = self.expected
        with narrowed(self.model):
            pool = ChainPool(self.model, self.layers, batch_span=self.spec.context)
            session, longer = pool.open(), pool.open()
            prefilled = session.prefill(self.prompt)
            longer.prefill(self.text[::-1])
            outputs = [prefilled]
            for chain in (self.accepted, [self.next_token]):
                feeds = [_chain_feed(session, chain), _chain_feed(longer, self.rejected)]
                outputs.append(Output(*(part[: len(chain)] for part in pool.run(feeds))))
                pool.keep([(session, list(range(len(chain)))), (longer, [0])])
        return self._fault(Output.join(outputs), expected)

    @torch.inference_mode()
    def _compare(self, session: Session, nodes: list[int], parents: list[int], path: list[int]) -> str | None:
        expected = self.expected
        prefilled = session.prefill(self.prompt)
        verified = session.verify(nodes, parents)
        session.keep(path)
        decoded = session.verify([self.next_token], [-1])
        return self._fault(Output.join([prefilled, Output(*(part[path] for part in verified)), decoded]), expected)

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


def _chain_feed(session: Session, chain: list[int]) -> Feed:
    return Feed(session, chain, len(chain), list(range(-1, len(chain) - 1)))


def _chosen_tolerance() -> float | None:
    chosen = os.environ.get(TOLERANCE_VARIABLE)
    try:
        return float(chosen) if chosen else None
    except ValueError:
        raise UserError(f"{TOLERANCE_VARIABLE} must be a relative error such as 0.3, not {chosen!r}.") from None


def _relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """One for each row."""
    actual = actual.float().cpu()
    expected = expected.float().cpu()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-9)
