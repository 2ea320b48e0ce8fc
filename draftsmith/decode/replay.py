"""Run the real engine and drafters against a stored answer, with no target. For greedy answers it is exact."""

import torch
from torch import Tensor

from draftsmith.decode.engine import Engine
from draftsmith.decode.generation import Round
from draftsmith.decode.proposer import TreeProposer
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.decode.sequence import Sequence
from draftsmith.target.backends.base import Output
from draftsmith.target.session import Feed, Session, SessionPool


def replay(proposer: TreeProposer, tokens: list[int], answer: range, features: Tensor) -> list[Round]:
    """The verification rounds that write the positions `answer` of `tokens`. `features` hold the drafters' taps."""
    engine = Engine(_Recording(tokens, features, proposer.taps), proposer)
    sequence = Sequence(tokens[: answer.start], Sampler(), Stop(max_length=answer.stop))
    _, *rounds = (round_ for _, round_ in engine.run([sequence]))
    return rounds


class _RecordedSession(Session):
    """It has no cache."""

    def rewind(self, length: int) -> None:
        del self.tokens[length:]


class _Recording(SessionPool):
    """Answers each position of one sequence with the stored next token and features.

    For a node off the stored text that answer is wrong, but the engine never reaches such a node.
    """

    def __init__(self, text: list[int], features: Tensor, taps: tuple[int, ...]) -> None:
        super().__init__(taps)
        self.text = text
        self.features = features

    def _new_session(self) -> Session:
        return _RecordedSession(self)

    def run(self, feeds: list[Feed]) -> Output:
        ((session, tokens, logit_rows, parents),) = feeds
        start = len(session.tokens)
        if parents is None:
            positions = list(range(start, start + len(tokens)))
            session.tokens += tokens
        else:
            positions = []
            for parent in parents:
                positions.append(start if parent < 0 else positions[parent] + 1)
            session.pending = tokens

        next_tokens = [self.text[position + 1] for position in positions[len(positions) - logit_rows :]]
        # One-hot, and only as wide as these tokens need.
        logits = torch.zeros(logit_rows, max(next_tokens, default=0) + 1)
        logits[range(logit_rows), next_tokens] = 1
        return Output(logits, self.features[positions])

    def keep(self, paths: list[tuple[Session, list[int]]]) -> None:
        for session, path in paths:
            session.tokens += [session.pending[node] for node in path]
