"""Run the real loop and drafters against a stored answer, with no target. For greedy answers it is exact."""

import torch
from torch import Tensor

from draftsmith.data.document import Document
from draftsmith.decode.drafting import Drafting
from draftsmith.decode.loop import Round, decode
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.target.backend import Output
from draftsmith.target.session import Session


class _Recording(Session):
    """Answers each position with the stored next token and features. Nodes off the stored text are never reached."""

    def __init__(self, text: list[int], features: Tensor) -> None:
        super().__init__(())
        self.text, self.features = text, features

    def _at(self, positions: list[int], logit_rows: int) -> Output:
        following = [self.text[position + 1] for position in positions[-logit_rows:]]
        logits = torch.zeros(logit_rows, max(following) + 1)
        logits[range(logit_rows), following] = 1
        return Output(logits, self.features[positions])

    def _append(self, tokens: list[int], logit_rows: int) -> Output:
        return self._at(list(range(len(self.tokens), len(self.tokens) + len(tokens))), logit_rows)

    def verify(self, tokens: list[int], parents: list[int]) -> Output:
        self.pending, positions = tokens, list[int]()
        for parent in parents:
            positions.append(len(self.tokens) if parent < 0 else positions[parent] + 1)
        return self._at(positions, len(tokens))

    def keep(self, path: list[int]) -> None:
        self.tokens += [self.pending[node] for node in path]

    def rewind(self, length: int) -> None:
        del self.tokens[length:]


def replay(drafting: Drafting, document: Document, features: Tensor, max_new_tokens: int) -> list[Round]:
    """The verification rounds of the document's first answer. `features` hold the drafters' taps."""
    start = document.written.index(True)
    end = min([*document.written, False].index(False, start), start + max_new_tokens)
    return list(decode(_Recording(document.tokens, features), drafting, document.tokens[:start], Sampler(), Stop(end)))[
        1:
    ]
