"""What a head's rows may attend to. Training and decoding differ only in the context that they pass."""

from torch import Tensor

from draftsmith.heads import flex
from draftsmith.heads.attention import Pack, SlotMask, attend_by_document
from draftsmith.ops.attention import AttentionOptions, PagedAttention

#: What training remembers: for each layer, keys and values as `[2, key heads, positions, head size]`.
Memory = dict[int, Tensor]


class Context:
    """Row r stands at `positions[r]` of its document, and sees that document's memory up to there."""

    positions: Tensor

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
    """For training. Documents of `lengths` positions lie end to end in memory, and `rows` of the rows are in each.

    `starts` says the same as a tensor, for the fused kernel: where in memory each row's document starts.
    The head sees each row `skips` positions further on, which changes no mask.
    """

    def __init__(
        self,
        memory: Memory,
        positions: Tensor,
        lengths: list[int],
        rows: list[int],
        starts: Tensor | None = None,
        skips: Tensor | int = 0,
    ) -> None:
        self.starts = starts
        self.memory = memory
        self.positions = positions + skips
        self.pack = Pack(positions, lengths, rows)

    def store(self, layer: int, keys_values: Tensor) -> None:
        self.memory[layer] = keys_values[:, :, 0].permute(1, 2, 0, 3)  # [2, key heads, rows, head size]

    def attend(self, layer: int, queries: Tensor, own: Tensor | None, mask: SlotMask | None = None) -> Tensor:
        memory = self.memory[layer]
        if self.starts is not None and (kernel := flex.kernel_for(queries, memory)):
            return flex.attend_pack(kernel, queries, memory, self.starts, self.pack.positions, own, mask)
        return attend_by_document(queries, memory, self.pack, own, mask)


class PagedContext(Context):
    """For decoding. Memory is a paged KV cache, read by the attention that the target uses too."""

    def __init__(self, attention: PagedAttention) -> None:
        self.attention = attention
        self.positions = attention.positions

    def store(self, layer: int, keys_values: Tensor) -> None:
        self.attention.store(layer, *keys_values[:, :, 0].unbind(1))

    def attend(self, layer: int, queries: Tensor, own: Tensor | None, mask: SlotMask | None = None) -> Tensor:
        window, causal = mask or (None, False)
        return self.attention.attend(layer, queries, AttentionOptions(window=window, offset=1, causal=causal), own)
