"""What a head's rows may attend to. Training and decoding differ only in the context that they pass."""

import torch
from torch import Tensor

from draftsmith.heads import flex
from draftsmith.heads.attention import Pack, SlotMask, attend, attend_by_document, attend_in_pieces

#: A head's KV cache: for each layer, keys and values as `[2, key heads, positions, head size]`.
Memory = dict[int, Tensor]

# A cache that is too short grows by half and this many positions, so that it seldom moves.
SPARE_POSITIONS = 256


def reserve(memory: Memory, length: int) -> bool:
    """Make room for `length` positions. Returns whether that moved anything."""
    too_short = {layer: old for layer, old in memory.items() if old.shape[2] < length}
    for layer, old in too_short.items():
        _, kv_heads, old_length, size = old.shape
        memory[layer] = old.new_zeros((2, kv_heads, length * 3 // 2 + SPARE_POSITIONS, size))
        memory[layer][:, :, :old_length] = old
    return bool(too_short)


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
            return flex.attend_pack(flex.compiled_kernel(), queries, memory, pack, own)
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
        reserve(self.memory, self.length)
        start = self.length - len(keys_values)
        self.memory[layer][:, :, start : self.length] = newest

    def attend(self, layer: int, queries: Tensor, own: Tensor | None, mask: SlotMask | None = None) -> Tensor:
        memory = self.memory[layer][:, :, : self.length]
        if self.causal or mask:
            return torch.cat(attend_in_pieces(queries, memory, self.positions, own, mask))
        return attend(queries, memory, positions=None, own=own)


class StaticContext(Context):
    """For CUDA graphs, in which no shape may depend on a document's length. It reads `span` reserved positions."""

    def __init__(self, memory: Memory, positions: Tensor, span: int) -> None:
        super().__init__(memory, positions)
        self.span = span

    def store(self, layer: int, keys_values: Tensor) -> None:
        self.memory[layer].index_copy_(2, self.positions, _as_memory(keys_values))

    def attend(self, layer: int, queries: Tensor, own: Tensor | None, mask: SlotMask | None = None) -> Tensor:
        return attend(queries, self.memory[layer][:, :, : self.span], self.positions, own, mask)
