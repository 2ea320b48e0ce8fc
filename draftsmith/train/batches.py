"""Choose the documents of each step, and pack them end to end.

A draft starts at position t from the target's features there and from token t + 1, its root. At depth d, counted
from 0, it reads token t + 1 + d and predicts token t + 2 + d, its label.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.data.document import Document
from draftsmith.data.shards import Entry
from draftsmith.target.signals import TargetSignals
from draftsmith.transfers import pinned_for, to_device

#: For each process, its documents in one step.
Shares = list[list[Entry]]
#: A fixed shape has room for this share of the batches.
FITTING_SHARE = 0.97


@dataclass
class Level:
    """The drafts that are trained at one depth."""

    rows: Tensor
    """`[drafts]`: the row of the batch at which each started."""
    kept: Tensor
    """`[drafts]`: the index of each in the level before, or at depth 0 in the batch."""
    counts: list[int]
    """How many lie in each document."""
    weights: Tensor
    """`[drafts]`: the factor on each one's loss. It is 0 for padding, which repeats the last draft."""


@dataclass
class Batch:
    """Documents end to end, with one row for each position but a document's last. Padding is one more document."""

    lengths: list[int]
    """The rows of each document."""
    positions: Tensor
    """`[rows]`: each row's position in its document."""
    starts: Tensor
    """`[rows]`: the row at which its document starts."""
    roots: Tensor
    """`[rows]`: the token after that position, which the teacher there predicts."""
    features: Tensor
    """`[rows, taps, width]`: the head's input."""
    final: Tensor
    """`[rows, width]`: the target's final hidden state, without noise."""
    teacher_ids: Tensor
    """`[rows, top_k]`: the target's likeliest next tokens, best first."""
    teacher_logprobs: Tensor
    """`[rows, top_k]`: their log-probabilities."""
    levels: list[Level]
    """One for each trained depth."""


def global_batches(entries: list[Entry], tokens: int, seed: int, start: int) -> Iterator[list[Entry]]:
    """Batches of about `tokens` supervised tokens, from document number `start` of an endless shuffled stream.

    The stream depends on the seed alone, so all processes see the same batches and a resumed run goes on exactly.
    """
    tokens = min(tokens, sum(entry.supervised_tokens for entry in entries))
    epoch, offset = divmod(start, len(entries))
    batch: list[Entry] = []
    supervised_tokens = 0
    while True:
        shuffled = random.Random(f"{seed}/{epoch}").sample(entries, len(entries))
        for entry in shuffled[offset:]:
            batch.append(entry)
            supervised_tokens += entry.supervised_tokens
            if supervised_tokens >= tokens:
                yield batch
                batch = []
                supervised_tokens = 0
        epoch += 1
        offset = 0


def supervised_depths(loss_mask: list[bool], max_depth: int) -> list[int]:
    """For each position but the last, how many depths are supervised: the root and all labels lie in one answer."""
    depths = []
    answer_left = 0  # the tokens from the root to the end of its answer
    for root_in_answer in reversed(loss_mask[1:]):
        answer_left = answer_left + 1 if root_in_answer else 0
        labels = max(0, answer_left - 1)
        depths.append(min(max_depth, labels))
    return depths[::-1]


@dataclass
class Collator:
    """Turns documents that have their signals into a `Batch`, and draws how deep each position's draft is trained.

    A draft is trained at depth d with probability `anchor_share * depth_keep**d`, if its labels so far are supervised.
    One that is trained at some depth is trained at all depths before it.
    """

    taps: list[int]
    """The indices of the head's layers among those in the documents' features."""
    depth: int
    """How many depths are trained."""
    device: torch.device
    anchor_share: float = 1.0
    """The share of supervised positions at which a draft starts."""
    depth_keep: float = 1.0
    """The share of drafts that go one depth further, which makes deep training cheap."""
    noise: float = 0.0
    """Uniform noise of up to this size is added to the head's input."""
    final_column: int = -1
    """The index of the final state in the documents' features."""
    multiple: int = 1
    """The rows, and each level's drafts, are padded to a multiple of this."""
    shape: list[int] | None = None
    """The rows and each level's drafts of every batch that fits in so many."""

    def fix_shape(self, packs: list[list[Entry]]) -> None:
        """Choose the `shape` that nearly all packs like these fit in."""
        sizes = [[sum(one.length - 1 for one in pack), sum(one.supervised_tokens for one in pack)] for pack in packs]
        rows, tokens = torch.tensor(sizes).double().quantile(FITTING_SHARE, dim=0).tolist()
        chances = [self.anchor_share * self.depth_keep**depth for depth in range(self.depth)]
        # Each draft is drawn by itself, so a level's size is binomial. It gets two standard deviations of room.
        drafts = [tokens * chance + 2 * math.sqrt(tokens * chance * max(0, 1 - chance)) for chance in chances]
        self.shape = [self._rounded(size) for size in (rows, *drafts)]

    def pack(self, documents: list[Document], seed: str = "", weight: float = 1.0) -> Batch:
        """A document's random draws depend on `seed` and on itself, not on the process or pack it falls in.

        `weight` scales the loss of the whole pack. A process that has no documents of its own packs one at weight 0.
        """
        taps = self._send(torch.tensor(self.taps))
        signals = []
        depths = []
        inputs = []
        for document in documents:
            assert document.signals is not None, "A document's hidden states are extracted before it is packed."
            rng = _document_rng(seed, document)
            # Signals move in 16 bits, and are cut and widened on the device.
            on_device = TargetSignals(*(to_device(part, self.device) for part in document.signals))
            signals.append(on_device)
            depths.append(self._draw_depths(document, rng))
            inputs.append(self._add_noise(on_device.features.index_select(1, taps), rng))

        row_depths = torch.cat(depths)
        needed = [len(row_depths), *(int((row_depths > depth).sum()) for depth in range(self.depth))]
        rows, *drafts = self._padded_sizes(needed)
        padding = rows - len(row_depths)
        lengths = [len(document.tokens) - 1 for document in documents]
        positions = F.pad(torch.cat([torch.arange(length) for length in lengths]), (0, padding))
        lengths.append(padding)
        document_of_row = torch.repeat_interleave(torch.tensor(lengths))
        roots = torch.tensor([token for document in documents for token in document.tokens[1:]])

        def joined(parts: list[Tensor]) -> Tensor:
            return torch.cat([*parts, parts[0].new_zeros(padding, *parts[0].shape[1:])])

        return Batch(
            lengths=lengths,
            positions=self._send(positions),
            starts=self._send(torch.tensor([0, *lengths]).cumsum(0)[document_of_row]),
            roots=self._send(joined([roots])),
            features=joined(inputs),
            final=joined([one.features[:, self.final_column] for one in signals]),
            teacher_ids=joined([one.teacher_ids for one in signals]).long(),
            teacher_logprobs=joined([one.teacher_logprobs for one in signals]).float(),
            levels=list(self._levels(row_depths, drafts, document_of_row, len(lengths), weight)),
        )

    def _padded_sizes(self, needed: list[int]) -> list[int]:
        if self.shape and all(size <= room for size, room in zip(needed, self.shape, strict=True)):
            return self.shape
        return [self._rounded(size) for size in needed]

    def _rounded(self, size: float) -> int:
        """No level is empty, which keeps every process running the same layers."""
        return max(1, math.ceil(size / self.multiple)) * self.multiple

    def _send(self, tensor: Tensor) -> Tensor:
        return to_device(pinned_for(tensor, self.device), self.device)

    def _draw_depths(self, document: Document, rng: torch.Generator) -> Tensor:
        """For each row of the document, how many depths of its draft are trained."""
        supervised = torch.tensor(supervised_depths(document.loss_mask, self.depth))  # [rows]
        probabilities = self.anchor_share * self.depth_keep ** torch.arange(self.depth)  # [depth]
        draws = torch.rand(len(supervised), 1, generator=rng)  # [rows, 1]
        drawn = (draws < probabilities).sum(1)
        return torch.minimum(supervised, drawn)

    def _add_noise(self, features: Tensor, rng: torch.Generator) -> Tensor:
        if not self.noise:
            return features
        uniform = 2 * torch.rand(features.shape, generator=rng) - 1
        return features + self._send(uniform) * self.noise

    def _levels(
        self, depths: Tensor, sizes: list[int], document_of_row: Tensor, documents: int, weight: float
    ) -> Iterator[Level]:
        """Thin out the drafts depth by depth. `depths` says how many each row of the batch is trained for."""
        rows = torch.arange(len(depths))
        count = len(rows)
        for depth, size in enumerate(sizes):
            kept = (depths[rows[:count]] > depth).nonzero()[:, 0]
            count = len(kept)
            kept = F.pad(kept, (0, size - count), value=int(kept[-1]) if count else 0)
            rows = rows[kept]
            counts = document_of_row[rows].bincount(minlength=documents).tolist()
            weights = weight * (torch.arange(size) < count).float()
            yield Level(self._send(rows), self._send(kept), counts, self._send(weights))


def _document_rng(seed: str, document: Document) -> torch.Generator:
    """The length tells apart the documents of one sample."""
    name = f"{seed}/{document.row}/{len(document.tokens)}"
    return torch.Generator().manual_seed(random.Random(name).getrandbits(63))
