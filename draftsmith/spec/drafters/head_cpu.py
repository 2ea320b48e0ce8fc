"""A head in the CPU kernel, which runs it while it grows the trees. `kernel/csrc/draft.h` is the other side.

In torch, a step of a small head is dozens of operators, whose overhead exceeds their arithmetic.
"""

import ctypes
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from draftsmith.heads.base import Head, KernelLayers
from draftsmith.kernel import binding
from draftsmith.kernel.linear import PanelLinear
from draftsmith.kernel.stack import KernelStack
from draftsmith.ops.batch import ForwardBatch, Layout, addresses_of
from draftsmith.ops.cpu_cache import CpuCache, integers
from draftsmith.ops.kv_cache import CacheSize
from draftsmith.spec.drafters.base import DraftBatch, History
from draftsmith.spec.drafters.head import NEW_POSITIONS, HeadDrafter


class KernelHead(HeadDrafter):
    """The root is read at the last committed position, and the nodes below it in the columns that follow."""

    caches_nodes = True

    def __init__(self, head: Head, layers: KernelLayers, stack: KernelStack, embedding: Tensor) -> None:
        """`stack` is `layers`, packed. `embedding` is the head's, in float32 or bfloat16."""
        super().__init__(head)
        self.layers = layers
        self.stack = stack
        self.embedding = embedding
        output = layers.output()
        assert isinstance(output, PanelLinear)
        # As a tap: the number of layers is the state after the final norm, and one more is the state before it.
        fed_back = len(layers.layers) + (not layers.feeds_back_normed)
        self.draft = binding.Draft(
            model=ctypes.addressof(stack.model),
            output=ctypes.addressof(output.matrix),
            embedding=binding.describe_embedding(embedding),
            token_ids=head.vocabulary.data_ptr(),
            vocabulary=len(head.vocabulary),
            sharpness=1.0,
            fed_back=fed_back,
        )

    def allocate(self, size: CacheSize, history: History) -> None:
        super().allocate(size, history)
        self.cache = CpuCache(self.stack, self.layers.rotary, size)

    def copy_block(self, source: int, destination: int) -> None:
        self.cache.copy_block(source, destination)

    def catch_up(self, batch: DraftBatch) -> None:
        for layout in self.claim_missing(batch, batch.lengths - 1):
            following = addresses_of(layout.block_tables, layout.row_sequences, layout.columns + 1)
            tokens = self.history.read("tokens", torch.from_numpy(following))
            states = self._fused(layout)
            forward_pass = ctypes.byref(self.cache.describe(ForwardBatch(layout, tokens), states))
            threads = torch.get_num_threads()
            self.stack.kernel.draftsmith_remember(ctypes.byref(self.draft), forward_pass, tokens.data_ptr(), threads)

    def prepare(self, batch: DraftBatch) -> Hashable:
        starts = np.minimum(self.lengths[batch.indices], batch.lengths - 1)
        if (batch.lengths - starts).max() > NEW_POSITIONS:
            self.catch_up(batch)
            starts = batch.lengths - 1
        self.lengths[batch.indices] = batch.lengths
        self._new = batch.layout(starts, batch.lengths)
        self._states = self._fused(self._new)
        return None

    def describe(self, network: binding.Network) -> None:
        """Tell the kernel what it needs to run the head in this round."""
        network.draft = ctypes.addressof(self.draft)
        network.cache = bytes(self.cache.describe_cache(int(self._new.ends.max()) + self.depth))
        network.new_positions = integers(self._new.counts)
        network.states = self._states.data_ptr()

    def _fused(self, layout: Layout) -> Tensor:
        """`[rows, width]`: the first layer's input."""
        return self.layers.fuse(self.features(torch.from_numpy(layout.addresses))).contiguous()
