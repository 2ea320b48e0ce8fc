"""The tokens that a step's softmax covers, when it does not cover the whole draft vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftsmith.data.store import TokenStats

LIKELY = 0.05  # a candidate with this chance at any position is always covered


class Softmax(NamedTuple):
    """`rows` of the output matrix. The first `certain` were bound to be chosen, and only they can be taught.

    The others are a sample. `offsets` raise their logits by what they stand for, which keeps the sum unbiased.
    """

    rows: Tensor
    offsets: Tensor
    certain: int


class SoftmaxSampler:
    """Covers the `size` most frequent tokens, those that a batch needs, and about half of `size` more."""

    def __init__(self, vocabulary: Tensor, ranked: Tensor, size: int) -> None:
        self.device, self.vocabulary, self.size, self.total = vocabulary.device, vocabulary.cpu(), size, len(ranked)
        self.ranks = ranked.cpu().argsort()[self.vocabulary].argsort().argsort()

    def draw(self, documents: list[TokenStats], step: int) -> Softmax:
        """`documents` are those of all processes, so that the way a batch is split changes nothing."""
        needed = torch.zeros(self.total, dtype=torch.bool)
        for document in documents:
            needed[document.tokens] = needed[document.candidates[document.chances > LIKELY]] = True
        certain = needed[self.vocabulary] | (self.ranks < self.size)
        chances = ~certain / (self.ranks + 1)
        chances = (chances * (self.size / 2 / chances.sum().clamp_min(1e-9))).clamp_max(1)
        drawn = torch.rand(len(chances), generator=torch.Generator().manual_seed(step)) < chances
        rows = torch.cat([certain.nonzero()[:, 0], drawn.nonzero()[:, 0]])
        offsets = -chances.masked_fill(certain, 1)[rows].log()
        return Softmax(rows.to(self.device), offsets.to(self.device), int(certain.sum()))
