"""Paged attention for trees, with split keys, no mask in memory and no copy of the cache.

Keys are cut into tiles by their *position*, and the tiles are dealt out in turn to a fixed number of splits. A tile
of committed tokens is read once for several rows. One that reaches into the tree is read for each row, whose ancestors
then lie in the very lanes that they would in plain decoding. So a row adds the same numbers in the same order in any
tree, and the grid does not depend on the context's length.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from draftsmith.kernel import binding
from draftsmith.ops.attention import AttentionMetadata, AttentionOptions, PagedAttention
from draftsmith.ops.batch import SHORT_CHUNK
from draftsmith.ops.kv_cache import KVCache
from draftsmith.ops.triton.operators import dot, line_blocks, line_tile

BLOCK_SIZE = tl.constexpr(binding.BLOCK_SIZE)
#: Beyond any position.
FAR = tl.constexpr(2**30)
#: Below any score. It is finite, so that a row that has seen no key yet stays free of NaN.
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
#: Of a tile of keys. Two each of keys and values, and the queries, must fit in a consumer card's 99 KB.
TILE_BYTES = 16384
#: A matrix unit takes no fewer rows or columns.
LEAST_TILE = 16


class Tiling(NamedTuple):
    """It follows from the layer alone, so that a plain step and a tree run the same compiled kernel."""

    #: A lane is one head of one row. A tile has those that share a key head.
    lanes: int
    keys: int
    channels: int
    splits: int

    @classmethod
    def of(cls, group: int, size: int, itemsize: int, is_prefill: bool) -> "Tiling":
        """A prompt has rows enough to fill the card without splits."""
        channels = max(LEAST_TILE, triton.next_power_of_2(size))
        keys = min(64, max(LEAST_TILE, TILE_BYTES // (channels * itemsize)))
        lanes = max(triton.next_power_of_2(group), keys if is_prefill else min(32, keys))
        return cls(lanes, keys, channels, 1 if is_prefill else 16)


@triton.jit(do_not_specialize=["lines"])
def _store(
    keys, values, slots, cached_keys, cached_values, lines,
    KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    row, channel, exists = line_tile(lines, WIDTH, PADDED, LINES)
    at = tl.load(slots + row, row < lines, 0) * WIDTH + channel
    tl.store(cached_keys + at, tl.load(keys + row * KEY_STRIDE + channel, exists), exists)
    tl.store(cached_values + at, tl.load(values + row * VALUE_STRIDE + channel, exists), exists)


@triton.jit
def _tiles_before(position, split, KEYS: tl.constexpr, SPLITS: tl.constexpr):
    """How many of a split's tiles begin before `position`."""
    return (tl.maximum(position - split * KEYS, 0) + SPLITS * KEYS - 1) // (SPLITS * KEYS)


@triton.jit(do_not_specialize=["queries", "path_stride", "table_stride", "window"])
def _attend(
    rows, keys, values, slots, block_tables, positions, spans, paths, partial_mixed, partial_sums,
    queries, path_stride, table_stride, window, scale,
    ROW_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, CAP: tl.constexpr,
    PER_ROW: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """One split of one key head, for a few queries of one sequence."""
    TOGETHER: tl.constexpr = LANES // GROUP
    query_tiles = (queries + TOGETHER - 1) // TOGETHER
    sequence = tl.program_id(0) // query_tiles
    first_query = tl.program_id(0) % query_tiles * TOGETHER
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    first_row = tl.load(spans + 3 * sequence)
    count = tl.minimum(tl.load(spans + 3 * sequence + 1).to(tl.int32) - first_query, TOGETHER)
    tree_start = tl.load(spans + 3 * sequence + 2).to(tl.int32)

    lane = tl.arange(0, LANES)
    query = first_query + lane // GROUP
    is_live = lane // GROUP < count
    position = tl.load(positions + sequence * queries + query, is_live, -1).to(tl.int32)
    last = tl.max(position)
    if split * KEYS <= last:
        head = kv_head * GROUP + lane % GROUP
        channel = tl.arange(0, CHANNELS)[None, :]
        has_value = is_live[:, None] & (channel < SIZE)
        q = tl.load(rows + ((first_row + query) * ROW_STRIDE + head * SIZE)[:, None] + channel, has_value, 0.0)
        best = tl.full([LANES], LOWEST, tl.float32)
        total = tl.zeros([LANES], tl.float32)
        mixed = tl.zeros([LANES, CHANNELS], tl.float32)

        tiles = _tiles_before(last + 1, split, KEYS, SPLITS)
        shared = tl.minimum(tiles, _tiles_before(tree_start - KEYS + 1, split, KEYS, SPLITS))
        oldest = tl.min(tl.where(is_live, position, FAR)) - window + 1
        skipped = tl.minimum(shared, _tiles_before(oldest - KEYS + 1, split, KEYS, SPLITS))
        # One loop takes both kinds of tile, as two might be compiled to round differently.
        for step in range(skipped, shared + (tiles - shared) * count):
            beyond = tl.maximum(step - shared, 0)
            key = ((tl.minimum(step, shared) + beyond // count) * SPLITS + split) * KEYS + tl.arange(0, KEYS)
            reader = first_query + beyond % count
            reads = (step < shared) | (query == reader)
            exists = key <= tl.max(tl.where(reads, position, -1))

            in_tree = key >= tree_start
            path = paths + (sequence * queries + reader) * path_stride
            column = tl.where(in_tree, tree_start + tl.load(path + key - tree_start, exists & in_tree, 0), key)
            block = tl.load(block_tables + sequence * table_stride + column // BLOCK_SIZE, exists, 0)
            slot = tl.load(slots + block * BLOCK_SIZE + column % BLOCK_SIZE, exists, 0)
            at = ((slot * KV_HEADS + kv_head) * SIZE)[:, None] + channel
            is_cached = exists[:, None] & (channel < SIZE)

            scores = dot(q, tl.trans(tl.load(keys + at, is_cached, 0.0))) * scale
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
            age = position[:, None] - key[None, :]
            sees = reads[:, None] & (age >= 0) & (age < (window - query % PER_ROW)[:, None])
            scores = tl.where(sees, scores * LOG2_E, float("-inf"))
            # A lane that sees none of these keys is multiplied by 1, and gains 0.
            new_best = tl.maximum(best, tl.max(scores, 1))
            fade = tl.where(new_best == best, 1.0, tl.exp2(best - new_best))
            weights = tl.exp2(scores - new_best[:, None])
            its_values = tl.load(values + at, is_cached, 0.0)
            mixed = dot(weights.to(q.dtype), its_values, mixed * fade[:, None])
            total = total * fade + tl.sum(weights, 1)
            best = new_best

        part = ((first_row + query) * KV_HEADS * GROUP + head) * SPLITS + split
        tl.store(partial_mixed + part[:, None] * SIZE + channel, mixed, has_value)
        tl.store(partial_sums + 2 * part, best, is_live)
        tl.store(partial_sums + 2 * part + 1, total, is_live)


@triton.jit
def _join(best, total, mixed, its_best, its_total, its_mixed):
    """The softmax over two sets of keys, from that over each."""
    new_best = tl.maximum(best, its_best)
    fade = tl.where(new_best == best, 1.0, tl.exp2(best - new_best))
    weight = tl.exp2(its_best - new_best)
    return new_best, total * fade + weight * its_total, mixed * fade + weight * its_mixed


@triton.jit(do_not_specialize=["lines", "own_keys"])
def _merge(
    partial_mixed, partial_sums, source_rows, positions, sinks, rows, own, attended, lines, own_keys, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PER_ROW: tl.constexpr,
    SINKS: tl.constexpr, OWN: tl.constexpr, CAUSAL: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """Joins the splits in their order, and then the row's own keys. A line is one head of one query of one row."""
    line, channel, exists = line_tile(lines, WIDTH, PADDED, LINES)
    row = line // (PER_ROW * HEADS)
    position = tl.load(positions + row, line < lines, -1)
    # A row of padding repeats its source.
    first_part = (tl.load(source_rows + row, line < lines, 0) * PER_ROW * HEADS + line % (PER_ROW * HEADS)) * SPLITS
    best = tl.full([LINES, 1], LOWEST, tl.float32)
    total = tl.zeros([LINES, 1], tl.float32)
    if SINKS:
        best = tl.load(sinks + line % HEADS).to(tl.float32) * LOG2_E
        total += 1
    mixed = tl.zeros([LINES, PADDED], tl.float32)
    for split in range(tl.minimum(SPLITS, tl.max(position).to(tl.int32) // KEYS + 1)):
        has_part = split * KEYS <= position
        part = first_part + split
        its_best = tl.load(partial_sums + 2 * part, has_part, LOWEST)
        its_total = tl.load(partial_sums + 2 * part + 1, has_part, 0.0)
        its_mixed = tl.load(partial_mixed + part * WIDTH + channel, has_part & exists, 0.0)
        best, total, mixed = _join(best, total, mixed, its_best, its_total, its_mixed)
    if OWN:
        q = tl.load(rows + line * WIDTH + channel, exists, 0.0).to(tl.float32)
        KEY_STRIDE: tl.constexpr = HEADS // GROUP * WIDTH
        for key in range(own_keys):
            at = own + (2 * row * own_keys + key) * KEY_STRIDE + line % HEADS // GROUP * WIDTH + channel
            score = tl.sum(q * tl.load(at, exists, 0.0).to(tl.float32), 1, keep_dims=True) * scale * LOG2_E
            if CAUSAL:
                score = tl.where(key <= line // HEADS % PER_ROW, score, float("-inf"))
            value = tl.load(at + own_keys * KEY_STRIDE, exists, 0.0).to(tl.float32)
            best, total, mixed = _join(best, total, mixed, score, 1.0, value)
    tl.store(attended + line * WIDTH + channel, mixed / tl.where(total > 0, total, 1.0), exists)


class TritonAttention(PagedAttention):
    """It reads only the columns that exist, so its block tables may be of any length."""

    gathers = False

    def __init__(self, cache: KVCache, metadata: AttentionMetadata, span: int | None = None) -> None:
        super().__init__(cache, metadata, span)
        _, columns, query_rows, _, tree_starts, *_ = metadata
        if query_rows is None:
            query_rows = torch.arange(columns.numel(), device=columns.device).view_as(columns)
        self.is_prefill = tree_starts is None and columns.shape[1] > SHORT_CHUNK
        if tree_starts is None:
            tree_starts = torch.full_like(columns[:, :1], FAR.value)
        #: `[sequences, 3]`: each one's first row, its number of rows, and its tree's first column.
        self.spans = torch.cat([query_rows[:, :1], query_rows[:, -1:] - query_rows[:, :1] + 1, tree_starts], dim=1)
        self.source_rows = self.as_rows(query_rows)

    @functools.cached_property
    def paths(self) -> Tensor:
        """`[sequences, queries, nodes + 1]`: the node at each depth on the way to a query."""
        if self.on_path is None:
            return torch.zeros_like(self.metadata.columns[..., None])
        sequences, queries, count = self.on_path.shape
        depths = self.depths[:, None].where(self.on_path, count)  # Other nodes land in the spare last place.
        nodes = torch.arange(count, device=depths.device).expand_as(depths)
        return depths.new_zeros(sequences, queries, count + 1).scatter_(2, depths, nodes)

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        cached = [self.cache.buffer.tensor((layer, name), like=keys) for name in ("keys", "values")]
        grid, tile = line_blocks(len(keys), keys[0].numel())
        with torch.accelerator.device_index(keys.device.index):  # Triton launches on the current device.
            _store[grid](keys, values, self.slots, *cached, len(keys), keys.stride(0), values.stride(0), **tile)

    def attend(self, layer: int, queries: Tensor, options: AttentionOptions, own: Tensor | None = None) -> Tensor:
        is_plain = not (options.window or options.cap) and options.sinks is None and own is None
        is_one_prompt = self.is_prefill and self.span and len(self.spans) == queries.shape[1] == 1
        if is_one_prompt and is_plain and queries.itemsize == 2:
            return self._flash_attention(layer, queries, options.scale)
        with torch.accelerator.device_index(queries.device.index):
            return self._launch(layer, queries, options, own)

    def _flash_attention(self, layer: int, queries: Tensor, scale: float | None) -> Tensor:
        """torch's, for a chunk of one prompt. Its many queries repay a copy of the keys."""
        keys, values = self.cached(layer)
        causal = causal_lower_right(len(queries), keys.shape[2])
        by_head = queries.permute(1, 2, 0, 3)  # [1, heads, rows, size]
        mixed = F.scaled_dot_product_attention(by_head, keys, values, causal, scale=scale, enable_gqa=True)
        return mixed.permute(2, 0, 1, 3).flatten(2)

    def _launch(self, layer: int, queries: Tensor, options: AttentionOptions, own: Tensor | None) -> Tensor:
        rows, per_row, heads, size = queries.shape
        keys, values = (self.cache.buffer.tensors[layer, name] for name in ("keys", "values"))
        kv_heads = keys.shape[1]
        group = heads // kv_heads
        scale = options.scale or size**-0.5
        tiling = Tiling.of(group, size, queries.itemsize, self.is_prefill)
        if own is not None or per_row > 1 or queries.stride()[2:] != (size, 1):
            queries = queries.contiguous()  # A target's stay among its keys and values.
        queries = queries.flatten(0, 1)
        partials = [
            queries.new_empty(rows * per_row, heads, tiling.splits, width, dtype=torch.float32) for width in (size, 2)
        ]

        # To the first kernel, each query is a row.
        positions = self.query_positions[..., None].expand(-1, -1, per_row).flatten(1).contiguous()
        spans = self.spans if per_row == 1 else torch.cat([self.spans[:, :2] * per_row, self.spans[:, 2:]], dim=1)
        tables = self.metadata.block_tables
        sequences, most_queries = positions.shape
        window = options.window - options.offset if options.window else FAR.value
        grid = (sequences * triton.cdiv(most_queries, tiling.lanes // group), kv_heads, tiling.splits)
        _attend[grid](
            *(queries, keys, values, self.cache.slots, tables, positions, spans, self.paths, *partials),
            *(most_queries, self.paths.shape[2], tables.stride(0), window, scale),
            *(queries.stride(0), kv_heads, group, size, options.cap or 0.0, per_row, *tiling),
            num_stages=2,
        )

        attended = queries.new_empty(rows, per_row, heads * size)
        lines, tile = line_blocks(rows * per_row * heads, size)
        sinks = attended if options.sinks is None else options.sinks
        _merge[lines](
            *(*partials, self.source_rows, self.positions.contiguous(), sinks, queries),
            *(attended if own is None else own.contiguous(), attended),
            *(rows * per_row * heads, 0 if own is None else own.shape[2], scale, heads, group, per_row),
            *(options.sinks is not None, own is not None, options.causal, tiling.keys, tiling.splits),
            **tile,
            num_warps=8,
        )
        return attended
