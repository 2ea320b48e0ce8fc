"""The native runtime on Triton's kernels, in which a node's logits have the bits of a plain step's."""

from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from draftsmith.ops.attention import AttentionMetadata, PagedAttention
from draftsmith.ops.batch import Output
from draftsmith.ops.graphs import bucket
from draftsmith.ops.kv_cache import Cache, CacheSize, KVCache
from draftsmith.ops.triton.attention import TritonAttention
from draftsmith.ops.triton.operators import TritonOperators
from draftsmith.target.backends.base import Caches
from draftsmith.target.backends.fused import Operators
from draftsmith.target.backends.native_torch import TorchBackend
from draftsmith.target.spec import comes_quantised, is_wrapped
from draftsmith.transfers import to_device


class TritonCache(KVCache):
    """It also holds a pass's block tables, so that no graph depends on how long they are."""

    def __init__(self, size: CacheSize, device: torch.device) -> None:
        super().__init__(size, device)
        self.block_tables = torch.zeros(bucket(size.sequences), size.blocks, dtype=torch.long, device=device)


class TritonBackend(TorchBackend):
    """The layers are `TorchBackend`'s. Attention and the small operators are kernels of our own."""

    name = "native (Triton)"
    operators = cast(Operators, TritonOperators())
    #: cuBLAS picks its kernel, and so its rounding, by the number of rows. While memory is the limit, these are free.
    least_rows = 64
    most_captured_rows = 1024
    attention = TritonAttention

    def __init__(self, model: PreTrainedModel, graphs: bool = False) -> None:
        super().__init__(model, graphs=graphs)
        if any(map(is_wrapped, model.parameters())) or comes_quantised(model.config):
            self.least_rows = 1  # Other libraries' kernels pay for each row.

    def _compute(self, *inputs: Any) -> Output:
        with torch.accelerator.device_index(self.device.index):  # Triton launches on the current device.
            return super()._compute(*inputs)

    def new_cache(self, size: CacheSize) -> Cache:
        return TritonCache(size, self.device)

    def _metadata_inputs(self, caches: Caches, metadata: AttentionMetadata) -> list[Tensor | None]:
        assert isinstance(caches.kv, TritonCache)
        sequences, blocks = metadata.block_tables.shape
        caches.kv.block_tables[:sequences, :blocks] = to_device(metadata.block_tables, self.device)
        return [None, *metadata[1:]]

    def _attention(self, cache: KVCache, metadata: AttentionMetadata, span: int | None) -> PagedAttention:
        assert isinstance(cache, TritonCache)
        if metadata.block_tables is None:
            metadata = metadata._replace(block_tables=cache.block_tables[: len(metadata.columns)])
        # The kernel is causal, so torch attends within Gemma's images.
        kind = TritonAttention if metadata.sees_ahead is None else PagedAttention
        return kind(cache, metadata, span)
