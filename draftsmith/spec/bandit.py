"""Which tree a round's graph holds: a multi-armed bandit, whose arms are shapes and whose reward is tokens a second.

A graph's shape is fixed before it drafts, so the `Controller`, which cuts trees by their scores, cannot serve it.
"""

from collections import defaultdict

import numpy as np

#: Running sums shrink by this factor in each round, so a shape that has lost is tried again after a few dozen.
DECAY = 0.97
#: Each shape counts as if it had had its whole depth accepted in so many rounds.
OPTIMISM = 0.1


class ShapeBandit:
    """Tokens are counted for all sizes of batch together, and seconds are measured for each."""

    def __init__(self, depths: list[int]) -> None:
        self.most_tokens = np.array(depths) + 1.0
        self.tokens = np.zeros(len(depths))
        self.rounds = np.zeros(len(depths))
        self.seconds: dict[int, np.ndarray] = defaultdict(lambda: np.full(len(depths), np.inf))

    def add(self, sequences: int, shape: int, seconds: float) -> None:
        """Offer a shape to batches of this size."""
        self.seconds[sequences][shape] = seconds

    def choose(self, sequences: int) -> int:
        expected = (self.tokens + OPTIMISM * self.most_tokens) / (self.rounds + OPTIMISM)
        return int((expected / self.seconds[sequences]).argmax())

    def record(self, shape: int, tokens: float) -> None:
        """A round gave each sequence so many `tokens` on average."""
        self.tokens *= DECAY
        self.rounds *= DECAY
        self.tokens[shape] += tokens
        self.rounds[shape] += 1
