"""A training document, and what the target knows about it."""

import itertools
from dataclasses import dataclass, replace

from draftsmith.target.signals import TargetSignals

MIN_ANSWER_TOKENS = 2  # a root and a label


@dataclass
class Document:
    """A prompt with its answers, as tokens."""

    row: int
    """The number of the source row that it came from. One row may give several documents."""
    tokens: list[int]
    loss_mask: list[bool]
    """For each token, whether it is supervised: it is in an answer, or sampled for a synthetic prompt."""
    signals: TargetSignals | None = None
    """The target's features and likeliest next tokens, for all positions but the last."""
    cut: bool = False
    """Whether a deadline ended the answer."""
    digest: int | None = None
    """A hash of its row, for finding duplicates."""

    @staticmethod
    def of(row: int, prompt: list[int], answer: list[int]) -> "Document":
        return Document(row, prompt + answer, [False] * len(prompt) + [True] * len(answer))

    def add(self, tokens: list[int], supervised: bool) -> None:
        self.tokens += tokens
        self.loss_mask += [supervised] * len(tokens)

    @property
    def supervised_tokens(self) -> int:
        """How many labels the first depth trains on.

        A draft at position t starts from token t + 1, its root, and predicts token t + 2, its label.
        Both must be supervised.
        """
        return sum(root and label for root, label in itertools.pairwise(self.loss_mask[1:]))

    @property
    def answers(self) -> list[range]:
        """The positions of each run of supervised tokens. A synthetic prompt has runs of its own before its answer."""
        neighbours = itertools.pairwise([False, *self.loss_mask, False])
        edges = [position for position, (before, now) in enumerate(neighbours) if before != now]
        return list(map(range, edges[::2], edges[1::2]))

    @property
    def last_answer(self) -> range:
        return self.answers[-1]

    @property
    def last_turn(self) -> tuple[list[int], list[int]]:
        """The tokens before its last answer, and those from there on. A server may have written none."""
        start = self.last_answer.start if any(self.loss_mask) else len(self.tokens)
        return self.tokens[:start], self.tokens[start:]


def add_turn(documents: list[Document], turn: Document) -> None:
    """A turn that goes on from the very tokens of the last document shares that, whose answers stay supervised."""
    if documents and starts_with(turn.tokens, documents[-1].tokens):
        earlier = documents.pop()
        turn = replace(turn, loss_mask=earlier.loss_mask + turn.loss_mask[len(earlier.tokens) :])
        if earlier.signals and turn.signals:
            turn.signals = TargetSignals.join([earlier.signals, turn.signals.rows(len(earlier.tokens) - 1)])
    documents.append(turn)


def starts_with(tokens: list[int], prefix: list[int]) -> bool:
    return tokens[: len(prefix)] == prefix


def stop_length(tokens: list[int], stops: set[int]) -> int:
    """The length up to and with the first stop token, or 0 if there is none."""
    return next((length for length, token in enumerate(tokens, 1) if token in stops), 0)
