"""Run the real loop and drafters against a stored answer, with no target. For greedy answers it is exact."""

import torch
from torch import Tensor

from draftsmith.decode.loop import Round, decode
from draftsmith.decode.proposer import TreeProposer
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.target.backends.base import Output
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


def replay(proposer: TreeProposer, tokens: list[int], answer: range, features: Tensor) -> list[Round]:
    """The verification rounds that write the positions `answer` of `tokens`. `features` hold the drafters' taps."""
    prompt = tokens[: answer.start]
    passes = decode(_Recording(tokens, features), proposer, prompt, Sampler(), Stop(answer.stop))
    return list(passes)[1:]
