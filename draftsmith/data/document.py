"""A training document, and what the target knows about it."""

import itertools
from dataclasses import dataclass

from draftsmith.target.signals import TargetSignals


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

    @property
    def supervised_tokens(self) -> int:
        """How many labels the first depth trains on.

        A draft at position t starts from token t + 1, its root, and predicts token t + 2, its label.
        Both must be supervised.
        """
        roots = self.loss_mask[1:]
        labels = self.loss_mask[2:]
        return sum(root and label for root, label in zip(roots, labels, strict=False))

    @property
    def answers(self) -> list[range]:
        """The positions of each run of supervised tokens. A synthetic prompt has runs of its own before its answer."""
        neighbours = itertools.pairwise([False, *self.loss_mask, False])
        edges = [position for position, (before, now) in enumerate(neighbours) if before != now]
        return list(map(range, edges[::2], edges[1::2]))

    @property
    def last_answer(self) -> range:
        return self.answers[-1]
