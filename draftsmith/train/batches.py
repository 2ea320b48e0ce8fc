"""Choose the documents of each step, and pack them end to end.

A draft starts at position t from the target's features there and from token t + 1, its root. At depth d, counted
from 0, it reads token t + 1 + d and predicts token t + 2 + d, its label.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator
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
#: This share of the documents skips positions. Once or twice so many tokens, the question, stay beside the answer.
SKIPPING_SHARE = 0.75
QUESTION_TOKENS = 40


@dataclass
class Level:
    """The drafts that are trained at one depth."""

    rows: Tensor  # [drafts]: the row of the batch at which each started
    kept: Tensor  # [drafts]: the index of each in the level before, or at depth 0 in the batch
    counts: list[int]  # [documents]: how many lie in each
    weights: Tensor  # [drafts]: the factor on each one's loss. It is 0 for padding, which repeats the last draft


@dataclass
class Batch:
    """Documents end to end, with one row for each position but a document's last. Padding is one more document."""

    lengths: list[int]  # [documents]: the rows of each
    positions: Tensor  # [rows]: each row's position in its document
    skips: Tensor  # [rows]: how much further on the head sees it
    starts: Tensor  # [rows]: the row at which its document starts
    roots: Tensor  # [rows]: the token after that position, which the teacher there predicts
    features: Tensor  # [rows, taps, width]: the head's input
    final: Tensor  # [rows, width]: the target's final hidden state, without noise
    teacher_ids: Tensor  # [rows, top_k]: the target's likeliest next tokens, best first
    teacher_logprobs: Tensor  # [rows, top_k]
    levels: list[Level]  # [trained depths]


def grouped(entries: Iterable[Entry], size_of: Callable[[Entry], int], least: float) -> Iterator[list[Entry]]:
    """Consecutive entries, in groups whose sizes add up to at least `least`. The last may be smaller."""
    group: list[Entry] = []
    size = 0
    for entry in entries:
        group.append(entry)
        size += size_of(entry)
        if size >= least:
            yield group
            group, size = [], 0
    if group:
        yield group


def global_batches(entries: list[Entry], tokens: int, seed: int, start: int) -> Iterator[list[Entry]]:
    """Batches of about `tokens` supervised tokens, from document number `start` of an endless shuffled stream.

    The stream depends on the seed alone, so all processes see the same batches and a resumed run goes on exactly.
    """
    tokens = min(tokens, sum(entry.supervised_tokens for entry in entries))
    first, offset = divmod(start, len(entries))
    epochs = (random.Random(f"{seed}/{epoch}").sample(entries, len(entries)) for epoch in itertools.count(first))
    stream = itertools.islice(itertools.chain.from_iterable(epochs), offset, None)
    return grouped(stream, lambda entry: entry.supervised_tokens, tokens)


def supervised_depths(loss_mask: list[bool]) -> list[int]:
    """For each position but the last, how many depths are supervised: the root and all labels lie in one answer."""
    depths = []
    answer_left = 0  # the tokens from the root to the end of its answer
    for root_in_answer in reversed(loss_mask[1:]):
        answer_left = answer_left + 1 if root_in_answer else 0
        depths.append(max(0, answer_left - 1))
    return depths[::-1]


def draft_chances(anchor_share: float, depth_keep: float, depth: int) -> Tensor:
    """`[depth]`: the probability that a draft is trained there, if its labels so far are supervised."""
    return (anchor_share * depth_keep ** torch.arange(depth)).clamp_max(1)


@dataclass
class Collator:
    """Turns documents that have their signals into a `Batch`, and draws how deep each position's draft is trained.

    A draft that is trained at some depth is trained at all depths before it.
    """

    taps: list[int]  # the indices of the head's layers among those in the documents' features
    depth: int  # how many depths are trained
    device: torch.device
    anchor_share: float = 1.0  # of the supervised positions start a draft
    depth_keep: float = 1.0  # of the drafts go one depth further, which makes deep training cheap
    noise: float = 0.0  # the size of the uniform noise on the head's input
    final_column: int = -1  # the index of the final state in the documents' features
    position_skip: int = 0  # the most positions that a document skips
    multiple: int = 1  # the rows, and each level's drafts, are padded to a multiple of this
    shape: list[int] | None = None  # the rows and each level's drafts of every batch that fits in so many

    @property
    def _chances(self) -> Tensor:
        return draft_chances(self.anchor_share, self.depth_keep, self.depth)

    def fix_shape(self, packs: list[list[Entry]]) -> None:
        """Choose the `shape` that nearly all packs like these fit in."""
        sizes = [[sum(one.length - 1 for one in pack), sum(one.supervised_tokens for one in pack)] for pack in packs]
        rows, tokens = torch.tensor(sizes).double().quantile(FITTING_SHARE, dim=0).tolist()
        # Each draft is drawn by itself, so a level's size is binomial. It gets two standard deviations of room.
        expected = tokens * self._chances
        drafts = expected + 2 * (expected * (1 - self._chances)).sqrt()
        self.shape = [self._rounded(size) for size in (rows, *drafts.tolist())]

    def pack(self, documents: list[Document], seed: str = "", weight: float = 1.0) -> Batch:
        """A document's random draws depend on `seed` and on itself, not on the process or pack it falls in.

        `weight` scales the loss of the whole pack. A process that has no documents of its own packs one at weight 0.
        """
        rngs = [_document_rng(seed, document) for document in documents]
        depths = torch.cat(list(map(self._draw_depths, documents, rngs)))  # [rows]
        needed = [len(depths), *(int((depths > depth).sum()) for depth in range(self.depth))]
        rows, *drafts = self._padded_sizes(needed)
        lengths = [len(document.tokens) - 1 for document in documents]
        padding = rows - sum(lengths)

        def joined(parts: Iterable[Tensor]) -> Tensor:
            first, *others = (to_device(part, self.device) for part in parts)
            return torch.cat([first, *others, first.new_zeros(padding, *first.shape[1:])])

        # Signals move in 16 bits, and are cut and widened on the device.
        layers, teacher_ids, teacher_logprobs = map(joined, zip(*map(signals_of, documents), strict=True))
        features = layers.index_select(1, self._send(torch.tensor(self.taps)))
        if self.noise:
            draws = (torch.rand(n, *features.shape[1:], generator=rng) for n, rng in zip(lengths, rngs, strict=True))
            features = features + self.noise * joined(pinned_for(2 * draw - 1, self.device) for draw in draws)

        positions = torch.cat([torch.arange(length) for length in lengths])
        skips = torch.cat(list(map(self._draw_skips, documents, rngs)))
        roots = torch.tensor([token for document in documents for token in document.tokens[1:]])
        lengths.append(padding)
        document_of_row = torch.repeat_interleave(torch.tensor(lengths))
        return Batch(
            lengths=lengths,
            positions=self._send(F.pad(positions, (0, padding))),
            skips=self._send(F.pad(skips, (0, padding))),
            starts=self._send(torch.tensor([0, *lengths]).cumsum(0)[document_of_row]),
            roots=self._send(F.pad(roots, (0, padding))),
            features=features,
            final=layers[:, self.final_column],
            teacher_ids=teacher_ids.long(),
            teacher_logprobs=teacher_logprobs.float(),
            levels=list(self._levels(depths, drafts, document_of_row, len(lengths), weight)),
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
        supervised = torch.tensor(supervised_depths(document.loss_mask))  # [rows]
        draws = torch.rand(len(supervised), 1, generator=rng)  # [rows, 1]
        return torch.minimum(supervised, (draws < self._chances).sum(1))

    def _draw_skips(self, document: Document, rng: torch.Generator) -> Tensor:
        """`[rows]`: a gap before the last question, so that short prompts teach long distances, as in PoSE."""
        chance, size, place = torch.rand(3, generator=rng).tolist()
        gap = int(size * self.position_skip) if chance < SKIPPING_SHARE else 0
        prompt, _ = document.last_turn
        first_moved = len(prompt) - int(QUESTION_TOKENS * (1 + place))
        return gap * (torch.arange(len(document.tokens) - 1) >= first_moved)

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


def signals_of(document: Document) -> TargetSignals:
    assert document.signals is not None, "A `FeatureSource` gives documents with their signals."
    return document.signals


def _document_rng(seed: str, document: Document) -> torch.Generator:
    """The length tells apart the documents of one sample."""
    name = f"{seed}/{document.row}/{len(document.tokens)}"
    return torch.Generator().manual_seed(random.Random(name).getrandbits(63))
