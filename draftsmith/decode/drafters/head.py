"""What all ways of drafting with a trained head share. `HeadRuntime` picks one of them:

- `head_cpu.KernelDrafter` runs each level in one call of the CPU kernel.
- `head_torch.TorchDrafter` runs each level in torch. It takes any head, device and shape of tree.
- `head_beam.BeamDrafter` runs all levels at once on an accelerator.
"""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from draftsmith.decode.tree import BatchedDrafter, Guesses
from draftsmith.heads.base import Head
from draftsmith.target.cache import index_for
from draftsmith.target.signals import topk_logprobs


class HeadDrafter(BatchedDrafter):
    """Collects the target's features until the head next drafts, so that a paused head costs nothing."""

    name = "head"

    def __init__(self, head: Head) -> None:
        """`head` comes from `HeadRuntime`."""
        self.head = head
        self.depth = head.depth
        self.device = head.vocabulary.device
        self.vocabulary: list[int] = head.vocabulary.tolist()
        # The target gives each layer once, in rising order. A head may want them in another.
        self.taps = tuple(sorted(set(head.taps)))
        self.tap_order = None if head.taps == self.taps else [self.taps.index(tap) for tap in head.taps]
        self.tokens: list[int] = []
        self.length = 0  # the positions in the head's KV cache
        self.unread: list[Tensor] = []  # features of the positions after those

    def observe(self, tokens: list[int], features: Tensor) -> None:
        self.tokens = tokens
        self.unread.append(features)

    def fork(self, length: int) -> Self:
        fork = copy.copy(self)
        fork.tokens = []
        fork.length = min(length, self.length)
        fork.unread = []
        missing = length - fork.length
        for features in self.unread:
            if missing > 0:
                fork.unread.append(features[:missing])
                missing -= len(features)
        fork._inherit_cache(self)
        return fork

    @abstractmethod
    def cache(self) -> list[Tensor]:
        """The tensors of the head's KV cache."""

    @abstractmethod
    def _inherit_cache(self, source: Self) -> None:
        """Give a new fork a KV cache of its own, with the first `length` positions of the source's."""

    def _take_unread(self) -> tuple[Tensor, int]:
        """The waiting features, `[positions, taps, width]`, and the position of the first. They count as cached."""
        features = self.unread[0] if len(self.unread) == 1 else torch.cat(self.unread)
        features = features.to(self.head.dtype)
        if self.tap_order is not None:
            features = features[:, index_for(features, self.tap_order)]
        start = self.length
        self.length += len(features)
        self.unread = []
        return features, start

    def _roots(self, start: int) -> list[int]:
        """The token after each position from `start` to `length`, which the head reads with its features."""
        return self.tokens[start + 1 : self.length + 1]

    def _as_guesses(self, rows: Iterable[Sequence[Sequence[float]]]) -> list[Guesses]:
        """Each row holds draft ids, which index `vocabulary`, and their probabilities. One below 0 marks a gap."""
        vocabulary = self.vocabulary
        guesses = []
        for draft_ids, probabilities in rows:
            pairs = zip(draft_ids, probabilities, strict=True)
            guesses.append([(vocabulary[int(id_)], probability) for id_, probability in pairs if probability >= 0])
        return guesses


def top_guesses(head: Head, state: Tensor, depth: int, count: int) -> Tensor:
    """`[rows, 2, count]`: the best draft ids, which float32 holds exactly, and their probabilities."""
    logprobs, draft_ids = topk_logprobs(head.logits(state, depth), count)
    probabilities = logprobs.exp()  # [rows, count]
    confidence = head.confidence(state)
    if confidence is not None:
        # Where the head is less confident than its first guess says, take the geometric mean of the two.
        ratio = confidence.sigmoid()[:, None] / probabilities[:, :1]  # [rows, 1]
        probabilities = probabilities * ratio.clamp(max=1).sqrt()
    return torch.stack([draft_ids.float(), probabilities], dim=1)
