"""Choose the documents of each step, and pack them end to end."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from draftsmith.data.document import Document
from draftsmith.data.store import Entry
from draftsmith.target.signals import TargetSignals


@dataclass
class Level:
    """The drafts that reach one depth."""

    rows: Tensor  # where each started, in the pack
    kept: Tensor  # its place in the level before
    counts: list[int]  # how many lie in each document
    weight: float  # 0 for a stand-in, which keeps every process running the same layers


@dataclass
class Batch:
    """One row for each position. `roots[t]` is the token after position t, which the teacher at t predicts."""

    lengths: list[int]
    positions: Tensor
    roots: Tensor
    features: Tensor
    final: Tensor
    teacher_ids: Tensor
    teacher_logprobs: Tensor
    levels: list[Level]


def reach(written: list[bool], depth: int) -> list[int]:
    """For each position, how many steps are supervised: the root and all labels must lie in one answer."""
    run, reaches = 0, []
    for flag in reversed(written[1:]):
        run = run + 1 if flag else 0
        reaches.append(min(depth, max(0, run - 1)))
    return reaches[::-1]


def global_batches(entries: list[Entry], tokens: int, seed: int, start: int) -> Iterator[list[Entry]]:
    """Batches of about `tokens` supervised tokens, from document number `start` of an endless shuffled stream."""
    batch, pairs, tokens = [], 0, min(tokens, sum(entry.supervised_tokens for entry in entries))
    epoch, offset = divmod(start, len(entries))
    while True:
        for entry in random.Random(f"{seed}/{epoch}").sample(entries, len(entries))[offset:]:
            batch.append(entry)
            pairs += entry.supervised_tokens
            if pairs >= tokens:
                yield batch
                batch, pairs = [], 0
        epoch, offset = epoch + 1, 0


@dataclass
class Packer:
    """`depth_keep` is the share of drafts that go one step further, which makes deep training cheap."""

    taps: list[int]  # the places of the head's layers among the stored ones, whose last is the final state
    depth: int
    device: torch.device
    anchor_share: float = 1.0
    depth_keep: float = 1.0
    noise: float = 0.0

    def _levels(self, reaches: list[Tensor], weight: float) -> list[Level]:
        levels, rows, reached = [], torch.arange(sum(map(len, reaches))), torch.cat(reaches)
        owner = torch.repeat_interleave(torch.tensor([len(part) for part in reaches]))
        for depth in range(self.depth):
            kept = (reached[rows] > depth).nonzero()[:, 0]
            real = len(kept) > 0
            kept = kept if real else torch.zeros(1, dtype=torch.long)
            rows = rows[kept]
            counts = owner[rows].bincount(minlength=len(reaches)).tolist()
            levels.append(Level(rows.to(self.device), kept.to(self.device), counts, weight * real))
        return levels

    def pack(self, documents: list[Document], seed: str = "", weight: float = 1.0) -> Batch:
        """A document's random draws depend on `seed` and on itself, not on the process or pack it falls in."""
        reaches, inputs, annotations = [], [], []
        for document in documents:
            assert document.signals is not None
            annotations.append(document.signals)
            own_seed = random.Random(f"{seed}/{document.row}/{len(document.tokens)}").getrandbits(63)
            chance, features = torch.Generator().manual_seed(own_seed), document.signals.features[:, self.taps]
            bars = self.anchor_share * self.depth_keep ** torch.arange(self.depth)
            drawn = (torch.rand(len(features), 1, generator=chance) < bars).sum(1)
            reaches.append(torch.tensor(reach(document.loss_mask, self.depth)).minimum(drawn))
            if self.noise:
                features = features + (2 * torch.rand(features.shape, generator=chance) - 1) * self.noise
            inputs.append(features)
        whole, lengths = TargetSignals.join(annotations), [len(part) for part in reaches]
        tensors = [
            torch.cat([torch.arange(length) for length in lengths]),
            torch.tensor([token for document in documents for token in document.tokens[1:]]),
            torch.cat(inputs),
            whole.features[:, -1],
            whole.teacher_ids.long(),
            whole.teacher_logprobs,
        ]
        positions, roots, features, final, ids, logprobs = (tensor.to(self.device) for tensor in tensors)
        return Batch(
            lengths, positions, roots, features.float(), final, ids, logprobs.float(), self._levels(reaches, weight)
        )
