"""Run the real loop and drafters against a stored answer, with no target. For greedy answers it is exact."""

import torch
from torch import Tensor

from draftsmith.decode.loop import Round, decode
from draftsmith.decode.proposer import TreeProposer
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.target.backends.base import Output
from draftsmith.target.session import Session


def replay(proposer: TreeProposer, tokens: list[int], answer: range, features: Tensor) -> list[Round]:
    """The verification rounds that write the positions `answer` of `tokens`. `features` hold the drafters' taps."""
    session = _RecordedSession(tokens, features)
    prompt = tokens[: answer.start]
    passes = list(decode(session, proposer, prompt, Sampler(), Stop(max_length=answer.stop)))
    return passes[1:]


class _RecordedSession(Session):
    """Answers each position with the stored next token and features.

    For a node off the stored text that answer is wrong, but the loop never reaches such a node.
    """

    def __init__(self, text: list[int], features: Tensor) -> None:
        super().__init__(())
        self.text = text
        self.features = features

    def _output_at(self, positions: list[int], logit_rows: int) -> Output:
        next_tokens = [self.text[position + 1] for position in positions[-logit_rows:]]
        # One-hot, and only as wide as these tokens need.
        logits = torch.zeros(logit_rows, max(next_tokens) + 1)
        logits[range(logit_rows), next_tokens] = 1
        return Output(logits, self.features[positions])

    def _append(self, tokens: list[int], logit_rows: int) -> Output:
        start = len(self.tokens)
        return self._output_at(list(range(start, start + len(tokens))), logit_rows)

    def verify(self, tokens: list[int], parents: list[int]) -> Output:
        self.pending = tokens
        positions: list[int] = []
        for parent in parents:
            positions.append(len(self.tokens) if parent < 0 else positions[parent] + 1)
        return self._output_at(positions, logit_rows=len(tokens))

    def keep(self, path: list[int]) -> None:
        self.tokens += [self.pending[node] for node in path]

    def rewind(self, length: int) -> None:
        del self.tokens[length:]
