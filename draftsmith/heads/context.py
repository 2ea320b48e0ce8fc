"""What a head's rows may attend to. Training and decoding differ only in the context that they pass."""

import functools

import torch
from torch import Tensor

from draftsmith.heads import flex
from draftsmith.heads.attention import Pack, SlotMask, attend, attend_by_document, attend_in_pieces
from draftsmith.target.cache import PAGE_ROWS, KVCache, read_pages, write_rows

#: A head's KV cache: for each layer, keys and values as `[2, key heads, positions, head size]`.
Memory = dict[int, Tensor]

# A cache that is too short grows by half and this many positions, so that it seldom moves.
SPARE_POSITIONS = 256


def _reserve(memory: Memory, length: int) -> None:
    """Make room for `length` positions."""
    too_short = {layer: old for layer, old in memory.items() if old.shape[2] < length}
    for layer, old in too_short.items():
        _, kv_heads, old_length, size = old.shape
        memory[layer] = old.new_zeros((2, kv_heads, length * 3 // 2 + SPARE_POSITIONS, size))
        memory[layer][:, :, :old_length] = old


def _as_memory(keys_values: Tensor) -> Tensor:
    # [rows, 2, 1, key heads, head size] -> [2, key heads, rows, head size]
    return keys_values[:, :, 0].permute(1, 2, 0, 3)


class Context:
    """Row r stands at `positions[r]` of its document, and sees that document's memory up to there."""

    def __init__(self, memory: Memory, positions: Tensor) -> None:
        self.memory = memory
        self.positions = positions

    def store(self, layer: int, keys_values: Tensor) -> None:
        """Remember each row's key and value, given as `[rows, 2, 1, key heads, head size]`."""
        raise NotImplementedError

    def attend(self, layer: int, queries: Tensor, own: Tensor | None, mask: SlotMask | None = None) -> Tensor:
        """Attend to memory, and to keys and values that are a row's `own`.

        `queries` are `[rows, slots, heads, head size]`, and `own` is `[rows, 2, keys, key heads, head size]`.
        The result is `[rows, slots, heads * head size]`.
        """
        raise NotImplementedError


class PackedContext(Context):
    """For training. Documents of `lengths` positions lie end to end in memory, and `rows` of the rows are in each."""

    def __init__(self, memory: Memory, positions: Tensor, lengths: list[int], rows: list[int]) -> None:
        super().__init__(memory, positions)
        self.lengths = lengths
        self.rows = rows

    def store(self, layer: int, keys_values: Tensor) -> None:
        self.memory[layer] = _as_memory(keys_values)

    def attend(self, layer: int, queries: Tensor, own: Tensor | None, mask: SlotMask | None = None) -> Tensor:
        memory = self.memory[layer]
        pack = Pack(self.positions, self.lengths, self.rows)
        if mask is None and flex.suits(queries, memory):
            fused = functools.partial(flex.attend_pack, flex.compiled_kernel())
            return flex.FLEX.guard(fused, attend_by_document)(queries, memory, pack, own)
        return attend_by_document(queries, memory, pack, own, mask)


class CachedContext(Context):
    """For decoding one growing document of `length` positions.

    If `causal`, the rows are its newest positions. Otherwise they all stand at its end, and need no mask.
    """

    def __init__(self, memory: Memory, positions: Tensor, length: int, causal: bool) -> None:
        super().__init__(memory, positions)
        self.length = length
        self.causal = causal

    def store(self, layer: int, keys_values: Tensor) -> None:
        newest = _as_memory(keys_values)
        self.memory.setdefault(layer, newest[:, :, :0])
        _reserve(self.memory, self.length)
        start = self.length - len(keys_values)
        self.memory[layer][:, :, start : self.length] = newest

    def attend(self, layer: int, queries: Tensor, own: Tensor | None, mask: SlotMask | None = None) -> Tensor:
        memory = self.memory[layer][:, :, : self.length]
        if self.causal or mask:
            return torch.cat(attend_in_pieces(queries, memory, self.positions, own, mask))
        return attend(queries, memory, positions=None, own=own)


class JoinedContext(Context):
    """For decoding several documents at once. The rows are those of each one's context, in turn."""

    def __init__(self, contexts: list[CachedContext]) -> None:
        super().__init__({}, torch.cat([context.positions for context in contexts]))
        self.contexts = contexts
        self.rows = [len(context.positions) for context in contexts]

    def store(self, layer: int, keys_values: Tensor) -> None:
        for context, its_rows in zip(self.contexts, keys_values.split(self.rows), strict=True):
            context.store(layer, its_rows)

    def attend(self, layer: int, queries: Tensor, own: Tensor | None, mask: SlotMask | None = None) -> Tensor:
        owns = [None] * len(self.rows) if own is None else own.split(self.rows)
        documents = zip(self.contexts, queries.split(self.rows), owns, strict=True)
        return torch.cat([context.attend(layer, rows, its_own, mask) for context, rows, its_own in documents])


class PagedContext(Context):
    """For CUDA graphs, in which no shape may depend on a document's length. Each document has equally many rows.

    `pages` `[documents, pages]` lie in `cache`, and new rows are stored at `cache_rows`.
    """

    def __init__(self, cache: KVCache, pages: Tensor, positions: Tensor, cache_rows: Tensor | None = None) -> None:
        super().__init__({}, positions)
        self.cache = cache
        self.pages = pages
        self.cache_rows = cache_rows

    def store(self, layer: int, keys_values: Tensor) -> None:
        assert self.cache_rows is not None
        newest = _as_memory(keys_values)
        write_rows(self.cache.block_like(layer, newest), self.cache_rows, newest)

    def attend(self, layer: int, queries: Tensor, own: Tensor | None, mask: SlotMask | None = None) -> Tensor:
        documents, pages = self.pages.shape
        memory = read_pages(self.cache.blocks[layer], self.pages, pages * PAGE_ROWS)
        memory = memory.movedim(2, 0)  # [documents, 2, key heads, positions, head size]
        if documents == 1:
            return torch.cat(attend_in_pieces(queries, memory[0], self.positions, own, mask))

        def by_document(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (documents, -1))

        attend_each = torch.vmap(attend, in_dims=(0, 0, 0, None if own is None else 0))
        owns = None if own is None else by_document(own)
        return attend_each(by_document(queries), memory, by_document(self.positions), owns, mask=mask).flatten(0, 1)
