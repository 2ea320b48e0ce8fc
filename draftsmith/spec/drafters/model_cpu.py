"""A draft model in the CPU kernel, which runs it while it grows the trees."""

import ctypes

import numpy as np

from draftsmith.kernel import binding
from draftsmith.ops.cpu_cache import CpuCache, integers
from draftsmith.spec.drafters.head import NEW_POSITIONS
from draftsmith.spec.drafters.model import SHARPNESS, ModelDrafter
from draftsmith.target.backends.native_cpu import CpuBackend
from draftsmith.target.target import Target


class KernelModel(ModelDrafter):
    """Its pass takes nodes of any depths, so other drafters can guess ahead in the rows that it has to spare."""

    @staticmethod
    def can_run(model: Target) -> bool:
        backend = model.backend
        return isinstance(backend, CpuBackend) and not backend.state_shape and not backend.logit_cap

    def __init__(self, model: Target, vocab_size: int) -> None:
        super().__init__(model, vocab_size)
        backend = model.backend
        assert isinstance(backend, CpuBackend)
        embedding = backend.body.embed_tokens
        self.draft = binding.Draft(
            model=ctypes.addressof(backend.stack.model),
            output=ctypes.addressof(backend.unembed.matrix),
            embedding=binding.describe_embedding(embedding.weight, float(getattr(embedding, "embed_scale", 1))),
            vocabulary=min(vocab_size, backend.unembed.out_features),
            sharpness=SHARPNESS,
        )

    def describe(self, network: binding.Network) -> None:
        """Tell the kernel what it needs to run the model in this round, which commits the root."""
        batch = self._batch
        if ((batch.lengths - self.lengths[batch.indices]) * self._fits).max() > NEW_POSITIONS:
            self.catch_up(batch)
        new = (batch.lengths + 1 - np.minimum(self.lengths[batch.indices], batch.lengths)) * self._fits
        self.lengths[batch.indices[self._fits]] = batch.lengths[self._fits] + 1
        assert isinstance(self.runner.cache, CpuCache)
        network.draft = ctypes.addressof(self.draft)
        network.cache = bytes(self.runner.cache.describe_cache(int(batch.lengths.max()) + 1 + self.depth))
        network.new_positions = integers(new)
