"""The interface of a drafter. It serves a whole batch, one depth of the trees at a time."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.attention import PagedAttention
from draftsmith.ops.batch import Integers, Layout, prefill_chunks
from draftsmith.ops.kv_cache import CacheSize, PagedBuffer
from draftsmith.transfers import send


class History(PagedBuffer):
    """What is known of each committed position: its `tokens`, and the `features` that are the target's `layers`."""

    def __init__(self, blocks: int, layers: tuple[int, ...]) -> None:
        super().__init__(blocks)
        self.layers = layers


class DraftBatch(NamedTuple):
    """The sequences that want trees, as the host knows them. Arrays are `[sequences]`."""

    indices: Integers
    block_tables: Integers  # [sequences, blocks]
    #: How many positions the target has computed. The root is the token after those.
    lengths: Integers

    def layout(self, starts: Integers, ends: Integers, logits: int = 0) -> Layout:
        """The causal rows of these columns, with `logits` for so many last ones."""
        none = np.zeros_like(starts)
        return Layout(self.indices, self.block_tables, starts, ends - starts, none + logits, none)


class DraftInputs(NamedTuple):
    """The same on the device."""

    indices: Tensor  # [sequences, 1]
    block_tables: Tensor  # [sequences, blocks]
    lengths: Tensor  # [sequences, 1]
    history: History

    @classmethod
    def of(cls, batch: DraftBatch, history: History, device: torch.device) -> "DraftInputs":
        indices, block_tables, lengths = (send(array, device) for array in batch)
        return cls(indices[:, None], block_tables, lengths[:, None], history)

    def addresses(self, columns: Tensor) -> Tensor:
        """Of `columns` `[sequences, count]`."""
        return self.block_tables.gather(1, columns // BLOCK_SIZE) * BLOCK_SIZE + columns % BLOCK_SIZE

    def tokens_at(self, columns: Tensor) -> Tensor:
        """Those after the root are stale."""
        return self.history.read("tokens", self.addresses(columns))

    def last_columns(self, count: int) -> Tensor:
        """`[sequences, count]`: those before the root. A short text repeats its first."""
        return (self.lengths + torch.arange(-count, 0, device=self.lengths.device)).clamp(min=0)


class Frontier(NamedTuple):
    """The nodes of one depth whose children are wanted."""

    depth: int
    tokens: Tensor  # [sequences, width]
    #: Each node's parent, as its column in the last frontier.
    parents: Tensor
    #: `[sequences]`: so many first nodes of each tree matter. A drafter may skip the others.
    counts: Integers


class Candidates(NamedTuple):
    """What may follow each node of a frontier. A token may come twice, and a probability of 0 is no candidate."""

    tokens: Tensor  # [sequences, width, count]
    probabilities: Tensor  # the same
    #: `[sequences, width]`: how closely what was looked up matches each node, such as the length of an n-gram.
    match: Tensor | float = 1.0


class Drafter:
    """In each round, `prepare` and `begin` come first, and then `expand` for each depth from the root down."""

    #: One of `SOURCES`.
    name: str
    #: How many tokens below the root it can draft.
    depth: int
    #: The target's hidden states that it needs as features, in rising order.
    taps: tuple[int, ...] = ()
    #: Whether drafting costs next to nothing.
    free = False
    #: Whether `begin` and `expand` use only their tensors, so that a CUDA graph can hold them.
    capturable = False
    #: Whether one does, so that the shapes of its passes must not change.
    captured = False
    #: Whether the nodes that it expands take columns of its cache.
    caches_nodes = False

    def allocate(self, size: CacheSize, history: History) -> None:
        """Start anew, for an engine with these caches."""

    def prepare(self, batch: DraftBatch) -> Hashable:
        """The host's part of a round. What it returns is part of a graph's key."""
        return None

    def begin(self, inputs: DraftInputs) -> None:
        """Start a tree for each sequence."""

    def expand(self, frontier: Frontier, count: int) -> Candidates:
        """The `count` likeliest children of each node. A drafter that the CPU kernel runs needs none."""
        raise NotImplementedError


class CachedDrafter(Drafter, ABC):
    """A network with a KV cache of its own, in the target's blocks. It may lag, so that a paused one costs nothing."""

    attention = PagedAttention

    def allocate(self, size: CacheSize, history: History) -> None:
        self.history = history
        #: How many positions it has cached, of each running sequence and of each block in the prefix cache.
        self.lengths = np.zeros(size.sequences, dtype=np.int64)
        self.filled = np.zeros(size.blocks, dtype=np.int64)

    def admit(self, index: int, blocks: list[int], length: int) -> None:
        """A sequence starts with `length` positions of the prefix cache, which come from these blocks."""
        filled = np.append(self.filled[blocks], 0)
        whole = int((filled < BLOCK_SIZE).argmax())
        self.lengths[index] = min(length, whole * BLOCK_SIZE + filled[whole])

    def publish(self, index: int, blocks: Integers, length: int) -> None:
        """A sequence's first `length` positions enter the prefix cache."""
        cached = min(length, self.lengths[index])
        self.filled[blocks] = (cached - BLOCK_SIZE * np.arange(len(blocks))).clip(0, BLOCK_SIZE)

    def claim_missing(self, batch: DraftBatch, ends: Integers, logits: int = 0) -> Iterator[Layout]:
        """The passes that bring its cache up to `ends`, which the caller must run."""
        starts = np.minimum(self.lengths[batch.indices], ends)
        self.lengths[batch.indices] = np.maximum(self.lengths[batch.indices], ends)
        return prefill_chunks(batch.layout(starts, ends, logits))

    @abstractmethod
    def catch_up(self, batch: DraftBatch) -> None:
        """Cache all but the last of the positions that the target has computed."""

    @abstractmethod
    def copy_block(self, source: int, destination: int) -> None: ...
