"""Attention over the paged KV cache, for targets and heads alike.

`PagedAttention` is made once for a pass, and serves all its layers. It computes only on tensors of fixed shapes, so a
CUDA graph can hold it. On a CPU, `cpu_cache.py` hands the same batch to the C++ kernel, and on CUDA
`triton/attention.py` reads the keys where they lie.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.batch import Layout, ancestors_of, blocks_for
from draftsmith.ops.kv_cache import KVCache


class AttentionMetadata(NamedTuple):
    """A batch's layout as tensors. Every sequence is padded to the same number of queries by repeating its last."""

    block_tables: Tensor  # [sequences, blocks]
    columns: Tensor  # [sequences, queries]
    #: `[sequences, queries]` and `[rows]`: each query's row, and each row's query. None if they are the same.
    query_rows: Tensor | None = None
    row_queries: Tensor | None = None
    #: `[sequences, 1]`: the column of each tree's first node.
    tree_starts: Tensor | None = None
    parents: Tensor | None = None  # [sequences, nodes]
    sees_ahead: Tensor | None = None  # [rows], as in `ForwardBatch`


class PaddedShape(NamedTuple):
    """The sizes that a batch is padded to. Further sequences and rows repeat the last."""

    sequences: int
    queries: int
    rows: int
    columns: int

    @classmethod
    def around(cls, layout: Layout) -> "PaddedShape":
        """The smallest that holds the batch."""
        return cls(len(layout), int(layout.counts.max()), len(layout.columns), int(layout.ends.max()))


def repeat_last(length: int, size: int) -> np.ndarray:
    """The index that pads `length` entries to `size`."""
    return np.arange(size).clip(max=length - 1)


def attention_metadata(layout: Layout, parents: Tensor | None, shape: PaddedShape) -> AttentionMetadata:
    """On the host, but for `parents`, which must have `shape.sequences` already."""
    sequences = repeat_last(len(layout), shape.sequences)
    blocks = repeat_last(layout.block_tables.shape[1], blocks_for(shape.columns))
    offsets = np.minimum(np.arange(shape.queries), layout.counts[sequences, None] - 1)  # [sequences, queries]
    row_queries = layout.row_sequences * shape.queries + layout.columns - layout.starts[layout.row_sequences]
    return AttentionMetadata(
        block_tables=torch.from_numpy(layout.block_tables[np.ix_(sequences, blocks)]),
        columns=torch.from_numpy(layout.starts[sequences, None] + offsets),
        query_rows=torch.from_numpy(layout.first_rows[sequences, None] + offsets),
        row_queries=torch.from_numpy(row_queries[repeat_last(len(row_queries), shape.rows)]),
        tree_starts=None if parents is None else torch.from_numpy((layout.ends - layout.tree_sizes)[sequences, None]),
        parents=parents,
    )


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where a key is `visible`, and elsewhere a score that the softmax ignores."""
    mask = torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype)
    return mask.masked_fill_(visible, 0)


def capped(values: Tensor, cap: float | None) -> Tensor:
    """Gemma's soft cap on logits and on attention's scores."""
    return (values / cap).tanh() * cap if cap else values


class AttentionOptions(NamedTuple):
    """How one layer's attention differs from Llama's."""

    scale: float | None = None
    #: A query sees only keys that are fewer than this many positions back.
    window: int | None = None
    #: A row's query q stands this many positions after the row, plus q. A head drafts ahead of its cache.
    offset: int = 0
    cap: float | None = None
    #: `[heads]`: gpt-oss's scores for attending to nothing.
    sinks: Tensor | None = None
    #: Whether a row's query q sees its own keys only up to key q.
    causal: bool = False


class PagedAttention:
    """A row sees its sequence's columns up to its own, and of a tree only its own path."""

    #: Whether it copies a layer's keys, padded to the longest sequence. Its shapes then depend on the context.
    gathers = True

    def __init__(self, cache: KVCache, metadata: AttentionMetadata, span: int | None = None) -> None:
        """`span` is how many columns are read. By default it is all of the block tables."""
        self.cache = cache
        self.metadata = metadata
        self.span = span
        block_tables, columns, *_, parents, _ = metadata
        self.slots = self.as_rows(cache.slots[block_tables.gather(1, columns // BLOCK_SIZE), columns % BLOCK_SIZE])
        #: `[sequences, queries, nodes]`: the nodes that lead to each query, itself included. None without trees.
        self.on_path: Tensor | None = None
        if parents is not None:
            ancestors = ancestors_of(parents)
            self.depths = ancestors.sum(2) - 1
            self.on_path = ancestors.take_along_dim(self._nodes_at(columns)[..., None], dim=1)
        self.query_positions = self._positions_of(columns)  # [sequences, queries]
        self._masks: dict[Hashable, Tensor] = {}

    def _nodes_at(self, columns: Tensor) -> Tensor:
        assert self.metadata.tree_starts is not None
        return (columns - self.metadata.tree_starts).clamp(0, self.depths.shape[1] - 1)

    def _positions_of(self, columns: Tensor) -> Tensor:
        starts = self.metadata.tree_starts
        if starts is None:
            return columns
        return torch.where(columns < starts, columns, starts + self.depths.gather(1, self._nodes_at(columns)))

    def sees_columns(self, columns: Tensor) -> Tensor:
        """`[sequences, queries, count]`, for `columns` `[sequences, count]`."""
        ahead = self.metadata.sees_ahead
        last_seen = self.metadata.columns if ahead is None else self.metadata.columns + self.as_padded(ahead)
        visible = columns[:, None] <= last_seen[..., None]
        if self.on_path is None or self.metadata.tree_starts is None:
            return visible
        committed = columns < self.metadata.tree_starts
        return visible & (committed[:, None] | self.on_path.take_along_dim(self._nodes_at(columns)[:, None], dim=2))

    @functools.cached_property
    def positions(self) -> Tensor:
        """`[rows]`: each row's position in its text."""
        return self.as_rows(self.query_positions)

    @functools.cached_property
    def _key_columns(self) -> Tensor:
        """`[sequences, span]`"""
        sequences, blocks = self.metadata.block_tables.shape
        return torch.arange(self.span or blocks * BLOCK_SIZE, device=self.slots.device).expand(sequences, -1)

    @functools.cached_property
    def table(self) -> Tensor:
        """`[sequences, span]`: the slot of each key."""
        table = self.cache.table(self.metadata.block_tables)[:, : self._key_columns.shape[1]]
        # A mask multiplies a stale value by 0, which does not hide a NaN. So padding reads the sequence's own start.
        return torch.where(self._key_columns <= self.metadata.columns[:, -1:], table, table[:, :1])

    @functools.cached_property
    def visible(self) -> Tensor:
        """`[sequences, queries, span]`"""
        return self.sees_columns(self._key_columns)

    @functools.cached_property
    def key_positions(self) -> Tensor:
        return self._positions_of(self._key_columns)

    def as_padded(self, rows: Tensor) -> Tensor:
        """From `[rows, ...]` to `[sequences, queries, ...]`."""
        if self.metadata.query_rows is not None:
            rows = rows.index_select(0, self.metadata.query_rows.flatten().to(rows.device))
        return rows.unflatten(0, self.metadata.columns.shape)

    def as_rows(self, padded: Tensor) -> Tensor:
        """From `[sequences, queries, ...]` to `[rows, ...]`."""
        rows = padded.flatten(0, 1)
        queries = self.metadata.row_queries
        return rows if queries is None else rows.index_select(0, queries.to(rows.device))

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Cache the rows' keys and values, each `[rows, kv heads, size]`."""
        self.cache.buffer.write((layer, "keys"), self.slots, keys)
        self.cache.buffer.write((layer, "values"), self.slots, values)

    def cached(self, layer: int) -> tuple[Tensor, Tensor]:
        """Copies of a layer's keys and values, each `[sequences, kv heads, span, size]`."""
        keys, values = (self.cache.buffer.read((layer, name), self.table) for name in ("keys", "values"))
        return keys.transpose(1, 2), values.transpose(1, 2)

    def sees(self, window: int | None, offset: int = 0, per_row: int = 1) -> Tensor:
        """`[sequences, queries, per_row, span]`. A sliding window counts positions, and not columns."""
        visible = self.visible[:, :, None].expand(-1, -1, per_row, -1)
        if not window:
            return visible
        positions = self.query_positions[..., None] + torch.arange(offset, offset + per_row, device=visible.device)
        return visible & (self.key_positions[:, None, None] > positions[..., None] - window)

    def attend(self, layer: int, queries: Tensor, options: AttentionOptions, own: Tensor | None = None) -> Tensor:
        """From `queries` `[rows, per row, heads, size]` to `[rows, per row, heads * size]`.

        `own` `[rows, 2, keys, kv heads, size]` are further keys and values, which only their row sees.
        """
        keys, values = self.cached(layer)
        _, per_row, heads, size = queries.shape
        sequences, kv_heads, span, _ = keys.shape
        group = heads // kv_heads
        scale = options.scale or size**-0.5

        # All queries that share a key head form one matrix, so keys and values are never repeated.
        grouped = self.as_padded(queries).unflatten(3, (kv_heads, group)).movedim(3, 1)
        shape = grouped.shape[:-1]  # [sequences, kv heads, queries, per row, group]
        grouped = grouped.flatten(2, 4)
        mask_name = (options.window, options.offset, per_row, group)
        if mask_name not in self._masks:
            visible = self.sees(options.window, options.offset, per_row)[..., None, :].expand(-1, -1, -1, group, -1)
            self._masks[mask_name] = additive_mask(visible.reshape(sequences, 1, -1, span), queries.dtype)
        mask = self._masks[mask_name]

        if own is None and options.cap is None and options.sinks is None:
            mixed = F.scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
        else:
            scores = [capped((grouped @ keys.mT).float() * scale, options.cap) + mask]
            if own is not None:
                # Each becomes [sequences, kv heads, queries, keys, size].
                own_keys, own_values = self.as_padded(own).permute(2, 0, 4, 1, 3, 5)
                own_scores = (grouped.unflatten(2, (shape[2], -1)) @ own_keys.mT).float().view(*shape, -1) * scale
                if options.causal:
                    is_later = own.new_ones((per_row, own.shape[2]), dtype=torch.bool).triu(1)
                    own_scores = own_scores.masked_fill(is_later[:, None], -torch.inf)
                scores.append(own_scores.flatten(2, 4))
            if options.sinks is not None:
                scores.append(options.sinks.float().view(kv_heads, 1, 1, group).expand(shape).flatten(2)[..., None])
            weights = torch.cat(scores, dim=-1).softmax(-1).to(values.dtype)
            mixed = weights[..., :span] @ values
            if own is not None:
                own_weights = weights[..., span : span + own.shape[2]].unflatten(2, (shape[2], -1))
                mixed = mixed + (own_weights @ own_values).flatten(2, 3)
        return self.as_rows(mixed.unflatten(2, shape[2:]).movedim(1, 3).flatten(3))
