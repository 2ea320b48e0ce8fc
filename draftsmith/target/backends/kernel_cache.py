"""A paged cache in the CPU kernel's layout, and the description of a pass over it. Targets and heads both use it."""

import ctypes
import functools

import torch
from torch import Tensor

from draftsmith.kernel import binding
from draftsmith.kernel.stack import KernelStack, Rotary, integers
from draftsmith.target.backends.base import Segment
from draftsmith.target.cache import PAGE_ROWS, KVCache, lazy_zeros

CPU = torch.device("cpu")
#: The RoPE tables grow in steps of this many positions.
ROPE_STEP = 1024


def _new_block(stack: KernelStack, transposed: bool, pages: int) -> Tensor:
    """`[layers, kv heads, pages, PAGE_ROWS, head size]`"""
    sizes = stack.sizes
    leading = (stack.attention_layers, sizes.kv_heads, pages)
    if transposed:
        return lazy_zeros((*leading, sizes.head_dim, PAGE_ROWS), torch.float32, CPU).mT
    return lazy_zeros((*leading, PAGE_ROWS, sizes.head_dim), torch.float32, CPU)


class KernelCache(KVCache):
    """Keys and values in float32, and the RoPE tables for their positions."""

    clears_pages = False  # The kernel never multiplies by a stale row.

    def __init__(self, stack: KernelStack, rotary: Rotary) -> None:
        super().__init__(CPU)
        self.sizes = stack.sizes
        self.rotary = rotary
        self.rotary_dim = stack.model.rotary_dim
        # A page's keys lie transposed in memory, so that scoring them is the same product as any other.
        self.add_block("keys", functools.partial(_new_block, stack, True))
        self.add_block("values", functools.partial(_new_block, stack, False))
        self.cos = self.sin = torch.empty(0, 0, 0)  # [tables, positions, rotated size]

    def describe(self, segments: list[Segment], hidden: Tensor) -> binding.Pass:
        """A pass over `hidden` `[rows, width]`. The kernel checks no bounds, so this does."""
        described: list[int] = []  # the fields of `Segment` in csrc/structures.h
        pages: list[int] = []
        parents: list[int] = []
        rows = 0
        longest = 0
        for segment in segments:
            if segment.end > len(segment.pages) * PAGE_ROWS:
                raise IndexError("A segment does not fit in its pages.")
            described += (rows, len(segment.tokens), segment.start, len(pages), len(parents), len(segment.parents))
            pages += segment.pages
            parents += segment.parents
            rows += len(segment.tokens)
            longest = max(longest, segment.end)
        if hidden.dtype != torch.float32 or not hidden.is_cpu or hidden.shape != (rows, self.sizes.width):
            raise TypeError(
                "The kernel needs float32 states on the CPU. Load the decoder again after changing its model."
            )
        if longest > self.cos.shape[1]:
            self._extend_rope(longest)

        # The structure keeps the arrays alive, but not the tensors.
        return binding.Pass(
            segments=integers(described),
            pages=integers(pages),
            parents=integers(parents),
            segment_count=len(segments),
            rows=rows,
            hidden=hidden.data_ptr(),
            cos=self.cos.data_ptr(),
            sin=self.sin.data_ptr(),
            rope_positions=self.cos.shape[1],
            keys=self.blocks["keys"].data_ptr(),
            values=self.blocks["values"].data_ptr(),
            page_count=self.pages,
        )

    def _extend_rope(self, positions: int) -> None:
        count = positions + positions // 2
        count += -count % ROPE_STEP
        tables = self.rotary(torch.arange(count))
        self.cos, self.sin = (table.reshape(-1, count, self.rotary_dim).float().contiguous() for table in tables)


def _describe_states(segments: list[Segment]) -> binding.States:
    sequences: list[int] = []  # the fields of `SequenceState` in csrc/structures.h
    pages: list[int] = []
    for segment in segments:
        state = segment.state
        if state is None or segment.end - state.folded > len(state.records.pages) * binding.RECORD_PAGE_ROWS:
            raise IndexError("A segment does not fit in its records.")
        sequences += (state.folded, state.page, len(pages))
        pages += state.records.pages
        matrices, records = state.cache.matrices, state.cache.records  # which all sequences share
    return binding.States(
        sequences=integers(sequences),
        pages=integers(pages),
        matrices=matrices.blocks["matrices"].data_ptr(),
        updates=records.blocks["updates"].data_ptr(),
        inputs=records.blocks["inputs"].data_ptr(),
        matrix_pages=matrices.pages,
        record_pages=records.pages,
    )


def run_stack(
    stack: KernelStack, cache: KernelCache, segments: list[Segment], hidden: Tensor, taps: tuple[int, ...]
) -> Tensor:
    """Replace `hidden` `[rows, width]` with the normed final states, and return the features `[rows, taps, width]`.

    Tap `i` is the input of layer `i`, and the tap after the last layer is the final state.
    """
    forward_pass = cache.describe(segments, hidden)
    if stack.sizes.state:
        forward_pass.states = _describe_states(segments)
    features = hidden.new_empty((len(hidden), len(taps), stack.sizes.width))
    forward_pass.taps = integers(taps)
    forward_pass.tap_count = len(taps)
    forward_pass.features = features.data_ptr()
    stack.kernel.draftsmith_forward(ctypes.byref(stack.model), ctypes.byref(forward_pass), torch.get_num_threads())
    return features
