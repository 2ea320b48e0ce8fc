"""Compare a runtime with the model's ordinary forward pass, so that none is wrong in silence."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from draftsmith.target.backends.base import Backend
from draftsmith.target.backends.recurrent import ChainPool
from draftsmith.target.chat import Chat
from draftsmith.target.session import Session, TreePool
from draftsmith.target.spec import TargetSpec

#: The relative error that is allowed. Half precision needs room for rounding that builds up over the layers.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
TEXT = "The old ferry crossed the river twice a day, once in the morning and once again just before the sun went down."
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
        self.prompt = tokens[:8]
        self.accepted = tokens[8:11]
        self.next_token = tokens[11]
        self.rejected = tokens[12:16]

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
        text = [*self.prompt, *self.accepted, self.next_token]
        expected = self.model(input_ids=torch.tensor([text], device=self.model.device), output_hidden_states=True)

        prefilled = session.prefill(self.prompt)
        verified = session.verify(nodes, parents)
        session.keep(path)
        decoded = session.verify([self.next_token], [-1])
        logits = torch.cat([prefilled.logits, verified.logits[path], decoded.logits])  # from the prompt's last token on
        features = torch.cat([prefilled.features, verified.features[path], decoded.features])  # [text, layers, width]

        errors = [_relative_error(logits, expected.logits[0, len(self.prompt) - 1 :])]
        for index, layer in enumerate(self.layers):
            errors.append(_relative_error(features[:, index], expected.hidden_states[layer][0]))
        tolerance = TOLERANCE.get(self.model.dtype, TOLERANCE[torch.float32])
        if all(error <= tolerance for error in errors):  # NaN fails this too
            return None
        return f"its results differ from transformers' by {max(errors):.1%}"


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row."""
    actual = actual.float().cpu()
    expected = expected.float().cpu()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-9)
    return float(errors.max())
