"""The KV cache in the CPU kernel's layout, and a batch as the kernel takes it. Targets and heads both use them."""

import numpy as np
import torch
from torch import Tensor

from draftsmith.kernel import binding
from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.kernel.stack import KernelStack, Rotary
from draftsmith.ops.batch import Flags, ForwardBatch, Layout
from draftsmith.ops.kv_cache import Cache, CacheSize, lazy_zeros
from draftsmith.ops.recurrent_state import StateCache
from draftsmith.transfers import CPU

#: The RoPE tables grow in steps of this many positions.
ROPE_STEP = 1024


class CpuCache(Cache):
    """Keys and values, and the RoPE tables for their positions.

    A block's keys lie side by side and transposed, so that scoring them is the same product as any other. So here a
    commit does move the few accepted keys that lie behind a rejected node.
    """

    def __init__(self, stack: KernelStack, rotary: Rotary, size: CacheSize) -> None:
        self.stack = stack
        self.rotary = rotary
        sizes = stack.sizes
        leading = (stack.attention_layers, size.blocks, sizes.kv_heads)
        dtype = torch.float16 if stack.model.half_cache else torch.float32
        self.keys = lazy_zeros((*leading, sizes.head_dim, BLOCK_SIZE), dtype, CPU).numpy()
        self.values = lazy_zeros((*leading, BLOCK_SIZE, sizes.head_dim), dtype, CPU).numpy()
        self._empty_pass = binding.Pass(
            keys=self.keys.ctypes.data, values=self.values.ctypes.data, block_count=size.blocks
        )

    def commit(self, layout: Layout, kept: Flags) -> None:
        destinations, sources = layout.reordering(kept)
        addresses = layout.addresses
        # A row only moves towards the start, so in this order none is overwritten before it has moved.
        moves = np.stack([addresses[sources], addresses[destinations]], axis=1)[kept[sources]]
        for (from_block, to_block), (from_slot, to_slot) in zip(*np.divmod(moves, BLOCK_SIZE), strict=True):
            self.keys[:, to_block, :, :, to_slot] = self.keys[:, from_block, :, :, from_slot]
            self.values[:, to_block, :, to_slot] = self.values[:, from_block, :, from_slot]

    def copy_block(self, source: int, destination: int) -> None:
        self.keys[:, destination] = self.keys[:, source]
        self.values[:, destination] = self.values[:, source]

    def describe(self, batch: ForwardBatch, hidden: Tensor) -> binding.Pass:
        """A pass over `hidden` `[rows, width]`. The kernel checks no bounds, so this does."""
        layout = batch.layout
        longest = int(layout.ends.max())
        if longest > layout.block_tables.shape[1] * BLOCK_SIZE or layout.block_tables.max() >= self.keys.shape[1]:
            raise IndexError("A sequence does not fit in its blocks.")
        shape = (len(batch.tokens), self.stack.sizes.width)
        if hidden.dtype != torch.float32 or not hidden.is_cpu or hidden.shape != shape or not hidden.is_contiguous():
            raise TypeError(
                "The kernel needs float32 states on the CPU. Load the decoder again after changing its model."
            )
        positions = batch.positions
        forward_pass = self.describe_cache(longest if positions is None else int(positions.max()) + 1)
        forward_pass.segments = integers(
            np.array([layout.first_rows, layout.counts, layout.starts, layout.tree_sizes]).T
        )
        forward_pass.block_tables = integers(layout.block_tables)
        forward_pass.segment_count, forward_pass.table_blocks = layout.block_tables.shape
        if batch.parents is not None:
            forward_pass.parents = integers(batch.parents.numpy())
            forward_pass.tree_nodes = batch.parents.shape[1]
        if positions is not None and positions.ndim == 2:
            # No table has the angles of M-RoPE, so this pass gets one with a line for each row.
            self._own_rope = [table.float().contiguous() for table in self.rotary(positions)]
            forward_pass.cos, forward_pass.sin = (table.data_ptr() for table in self._own_rope)
            positions = torch.arange(len(positions))
        if positions is not None:
            forward_pass.positions = integers(positions.numpy())
        if batch.sees_ahead is not None:
            forward_pass.sees_ahead = integers(batch.sees_ahead.numpy())
        forward_pass.rows = shape[0]
        forward_pass.hidden = hidden.data_ptr()
        return forward_pass

    def describe_cache(self, positions: int) -> binding.Pass:
        """A pass with no rows yet, whose RoPE tables cover so many positions."""
        if positions > self._empty_pass.rope_positions:
            count = positions + positions // 2
            count += -count % ROPE_STEP
            shape = (-1, count, self.stack.model.rotary_dim)  # [tables, positions, rotated size]
            self._rope = [table.reshape(shape).float().contiguous() for table in self.rotary(torch.arange(count))]
            self._empty_pass.cos, self._empty_pass.sin = (table.data_ptr() for table in self._rope)
            self._empty_pass.rope_positions = count
        return binding.Pass.from_buffer_copy(self._empty_pass)


def integers(values: np.ndarray) -> bytes:
    """A copy as a C array, which a structure that points to it keeps alive."""
    return values.astype(np.int64, copy=False).tobytes()


def describe_states(states: StateCache, layout: Layout) -> binding.States:
    table = states.table(layout)
    if table.max() >= states.inputs.shape[1]:
        raise IndexError("A pass has more rows than the recurrent state has room for.")
    return binding.States(
        sequences=integers(np.stack([states.folded[layout.indices], layout.indices], axis=1)),
        table=integers(table),
        table_width=table.shape[1],
        matrices=states.matrices.data_ptr(),
        updates=states.updates.data_ptr(),
        inputs=states.inputs.data_ptr(),
        layers=states.shape.layers,
        slots=states.inputs.shape[1],
    )
