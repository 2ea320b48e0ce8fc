"""Sampled softmax (Jean et al., arXiv 1412.2007): each step makes logits for a part of the draft vocabulary."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.data.store import TokenStats
from draftsmith.transfers import pinned_for, to_device

LIKELY_PROBABILITY = 0.05  # a teacher's candidate that is likelier than this at any position is always covered
#: The rows are padded to a multiple of this, as matmuls are compiled for each shape or need aligned ones.
MULTIPLE = 64


class Softmax(NamedTuple):
    """The tokens that one step's softmax covers."""

    #: Their rows in the output matrix.
    rows: Tensor
    #: Added to their logits: -log of the chance of being chosen, which keeps the denominator unbiased. -inf pads.
    offsets: Tensor
    #: The first so many were bound to be chosen, and only they can be taught. The others are a sample.
    certain: int


class SoftmaxSampler:
    """Covers the `size` most frequent tokens, those that a batch needs, and about half of `size` more.

    `vocabulary` holds the target's token for each row of the output matrix.
    `ranked` holds all of the target's tokens, the most frequent first.
    """

    def __init__(self, vocabulary: Tensor, ranked: Tensor, size: int) -> None:
        self.device = vocabulary.device
        self.vocabulary = vocabulary.cpu()
        self.size = size
        self.target_vocab_size = len(ranked)
        # argsort inverts a permutation, and twice over it turns any numbers into their ranks.
        rank_in_target = ranked.cpu().argsort()[self.vocabulary]
        self.ranks = rank_in_target.argsort().argsort()  # [draft vocabulary], 0 for the most frequent

    def draw(self, documents: list[TokenStats], step: int) -> Softmax:
        """`documents` are those of all processes, so that the way a batch is split changes nothing."""
        certain = self._needed_by(documents) | (self.ranks < self.size)  # [draft vocabulary]

        # The rest are sampled by Zipf's law, in proportion to 1 / rank.
        zipf = ~certain / (self.ranks + 1)
        scale = self.size / 2 / zipf.sum().clamp_min(1e-9)
        probabilities = (zipf * scale).clamp_max(1)
        rng = torch.Generator().manual_seed(step)
        sampled = torch.rand(len(probabilities), generator=rng) < probabilities

        rows = torch.cat([certain.nonzero()[:, 0], sampled.nonzero()[:, 0]])
        offsets = -probabilities.masked_fill(certain, 1)[rows].log()
        padding = (0, -len(rows) % MULTIPLE)
        padded = F.pad(rows, padding), F.pad(offsets, padding, value=-torch.inf)
        rows, offsets = (to_device(pinned_for(part, self.device), self.device) for part in padded)
        return Softmax(rows, offsets, int(certain.sum()))

    def _needed_by(self, documents: list[TokenStats]) -> Tensor:
        """For each token of the draft vocabulary, whether it is in the documents or is a likely candidate there."""
        needed = torch.zeros(self.target_vocab_size, dtype=torch.bool)
        for document in documents:
            likely = document.candidates[document.chances > LIKELY_PROBABILITY]
            needed[document.tokens] = True
            needed[likely] = True
        return needed[self.vocabulary]
