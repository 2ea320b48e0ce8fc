"""The ragged batch of one forward pass.

A row is one token of the batch. A column is a place in a sequence's cache: the committed tokens come first, each at
its position, and the nodes of a draft tree follow them. Column c lies in block `block_table[c // BLOCK_SIZE]`.
Its address counts through all blocks, as in vLLM's `slot_mapping`. Its slot is where torch's cache really holds its
keys: accepting a node swaps slots, and so moves no key.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftsmith.kernel.binding import BLOCK_SIZE

#: Prompts are prefilled in chunks of this many tokens, which bounds the memory of masks and activations.
PREFILL_ROWS = 512
#: A chunk of up to this many tokens, as a draft model reads after a round, runs together with those that decode.
SHORT_CHUNK = 16
#: Longer chunks are padded to one length while that makes at most this many rows of each.
MAX_PADDING = 1.5

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


def blocks_for(columns: int) -> int:
    return -(-columns // BLOCK_SIZE)


def addresses_of(block_tables: Integers, sequences: Integers, columns: Integers) -> Integers:
    """Where these columns of these sequences lie, counted through all blocks."""
    blocks, offsets = np.divmod(columns, BLOCK_SIZE)
    return block_tables[sequences, blocks] * BLOCK_SIZE + offsets


@dataclass
class Layout:
    """Where a batch's rows belong. The host knows this without waiting for the device. Arrays are `[sequences]`."""

    #: Each sequence's own number among those that run, under which its recurrent state and the like are kept.
    indices: Integers
    block_tables: Integers  # [sequences, blocks]
    #: The column of its first row, and how many rows it has.
    starts: Integers
    counts: Integers
    #: Logits are wanted for this many of its last rows.
    logit_counts: Integers
    #: This many of its last columns are the nodes of a tree. With 0, attention is causal.
    tree_sizes: Integers

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, chosen: slice | Integers | Flags) -> "Layout":
        """Only these sequences."""
        arrays = (self.indices, self.block_tables, self.starts, self.counts, self.logit_counts, self.tree_sizes)
        return Layout(*(array[chosen] for array in arrays))

    @functools.cached_property
    def ends(self) -> Integers:
        return self.starts + self.counts

    @functools.cached_property
    def first_rows(self) -> Integers:
        return self.counts.cumsum() - self.counts

    @functools.cached_property
    def row_sequences(self) -> Integers:
        """`[rows]`: the sequence of each row."""
        return np.arange(len(self)).repeat(self.counts)

    @functools.cached_property
    def columns(self) -> Integers:
        """`[rows]`"""
        return np.arange(len(self.row_sequences)) + (self.starts - self.first_rows).repeat(self.counts)

    @functools.cached_property
    def addresses(self) -> Integers:
        """`[rows]`"""
        return addresses_of(self.block_tables, self.row_sequences, self.columns)

    @functools.cached_property
    def logit_rows(self) -> Integers:
        return np.flatnonzero(self.columns >= (self.ends - self.logit_counts).repeat(self.counts))

    def reordering(self, kept: Flags) -> tuple[Integers, Integers]:
        """The rows that change places when each sequence's `kept` rows go first: where to, and from where."""
        order = np.argsort(2 * self.row_sequences + ~kept, kind="stable")
        destinations = np.flatnonzero(order != np.arange(len(order)))
        return destinations, order[destinations]


def prefill_chunks(
    whole: Layout, rows: int = PREFILL_ROWS, extend: Callable[[Integers], Integers] | None = None
) -> Iterator[Layout]:
    """Cut a causal layout into passes of `rows`. Their rows, one pass after another, are those of `whole`.

    `extend` may move the ends of a pass's chunks further on.
    """
    starts = whole.starts
    while (left := whole.ends - starts).any():
        counts = np.minimum(left, (rows - left.cumsum() + left).clip(min=0))
        if extend:
            counts = np.minimum(left, extend(starts + counts) - starts)
        logit_counts = np.minimum(counts, (whole.logit_counts - left + counts).clip(min=0))
        chunk = Layout(whole.indices, whole.block_tables, starts, counts, logit_counts, whole.tree_sizes)
        yield chunk if counts.all() else chunk.select(counts > 0)
        starts = starts + counts


@dataclass
class ForwardBatch:
    """What a model computes in one pass. The tensors may lie on the host or on the model's device."""

    layout: Layout
    tokens: Tensor  # [rows]
    #: `[sequences, nodes]`: each node's parent, which comes before it. A node with -1 follows the committed tokens.
    parents: Tensor | None = None
    #: `[rows, width]`, in place of the embeddings of `tokens`. Further widths are added after the first layers.
    embeddings: Tensor | None = None
    #: `[rows]` or with M-RoPE `[rows, 3]`, for the rotary embedding, in place of the positions in the text.
    positions: Tensor | None = None
    #: `[rows]`, on the host: how many of the following rows each one sees.
    sees_ahead: Tensor | None = None

    def groups(self) -> Iterator["ForwardBatch"]:
        """The batch in runs of sequences that are worth padding to one length: trees, or prompts of like size."""
        layout = self.layout
        is_prefill = (layout.tree_sizes == 0) & (layout.counts > SHORT_CHUNK)
        if not is_prefill.any():
            yield self
            return
        bounds = [0]
        for sequence in range(1, len(layout)):
            counts = layout.counts[bounds[-1] : sequence + 1]
            too_uneven = is_prefill[sequence] and counts.max() * len(counts) > MAX_PADDING * counts.sum()
            if too_uneven or is_prefill[sequence] != is_prefill[sequence - 1]:
                bounds.append(sequence)
        for first, end in itertools.pairwise([*bounds, len(layout)]):
            group = layout.select(slice(first, end))
            rows = slice(layout.first_rows[first], layout.first_rows[first] + group.counts.sum())
            sees_ahead = None if self.sees_ahead is None else self.sees_ahead[rows]
            yield ForwardBatch(
                group,
                self.tokens[rows],
                self.parents[first:end] if self.parents is not None and group.tree_sizes.any() else None,
                None if self.embeddings is None else self.embeddings[rows],
                None if self.positions is None else self.positions[rows],
                sees_ahead if sees_ahead is not None and sees_ahead.any() else None,
            )


class Output(NamedTuple):
    """Logits `[rows with logits, vocabulary]` and hidden states `[rows, layers, width]`."""

    logits: Tensor
    features: Tensor

    @staticmethod
    def join(outputs: list["Output"]) -> "Output":
        """The rows of all the outputs, in order."""
        if len(outputs) == 1:
            return outputs[0]
        return Output(*(torch.cat(parts) for parts in zip(*outputs, strict=True)))


def ancestors_of(parents: Tensor) -> Tensor:
    """`[sequences, nodes, nodes]`: for each node, itself and those on its path. It is the tree attention mask."""
    sequences, size = parents.shape
    nodes = torch.arange(size, device=parents.device)
    ancestors = (nodes[:, None] == nodes).expand(sequences, -1, -1)
    # Pointer jumping: each turn doubles how far up a node has looked.
    above = torch.where(parents < 0, nodes, parents)
    for _ in range((size - 1).bit_length()):
        ancestors = ancestors | ancestors.gather(1, above[..., None].expand(-1, -1, size))
        above = above.gather(1, above)
    return ancestors
