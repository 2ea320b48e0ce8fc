"""The runtime for models that cannot verify a tree: those with Mamba or convolution layers, or with ALiBi."""

from dataclasses import dataclass

import numpy as np
from transformers import DynamicCache

from draftsmith.errors import UserError
from draftsmith.ops.batch import ForwardBatch, Output
from draftsmith.ops.kv_cache import Cache, CacheSize
from draftsmith.target.backends.base import Caches
from draftsmith.target.backends.generic import GenericBackend


@dataclass
class _OwnCache:
    """One sequence's cache, as the model makes it."""

    cache: DynamicCache
    length: int = 0
    #: Whether it keeps the state after each token, so that it can return to one.
    recording: bool = False


class ChainCache(Cache):
    """A commit has nothing to do: the next pass starts where the accepted tokens end, and crops the rest."""

    shares_blocks = False

    def __init__(self) -> None:
        self.sequences: dict[int, _OwnCache] = {}


class ChainBackend(GenericBackend):
    """Runs one sequence after another, through the model's own cache and masks."""

    name = "generic (chains)"
    verifies_trees = False
    pads_trees = False

    def new_cache(self, size: CacheSize) -> Cache:
        return ChainCache()

    def forward(self, batch: ForwardBatch, caches: Caches, layers: tuple[int, ...]) -> Output:
        assert isinstance(caches.kv, ChainCache)
        if batch.sees_ahead is not None:
            raise UserError(f"The {self.name} runtime cannot let an image's tokens see each other. Leave images out.")
        layout = batch.layout
        table = np.stack([layout.indices, layout.first_rows, layout.starts, layout.counts, layout.logit_counts], axis=1)
        inputs = self._inputs(batch)
        outputs = []
        for (index, first, start, count, logit_count), nodes in zip(table.tolist(), layout.tree_sizes, strict=True):
            if start == 0:
                caches.kv.sequences[index] = _OwnCache(DynamicCache(config=self.model.config))
            own = caches.kv.sequences[index]
            if own.recording:
                own.cache.crop(start - own.length)  # With 0, this only drops the recorded states.
            if nodes:
                # An older transformers keeps no recurrent states, so a model that has such fails its self-check there.
                keeps_states = hasattr(own.cache, "get_recurrent_states_to_keep")
                own.cache.activate_past_recording(**{"recurrent_states_to_keep": count} if keeps_states else {})
                own.recording = True
            own.length = start + count
            own_inputs = {name: rows[None, first : first + count] for name, rows in inputs.items()}
            outputs.append(self._call_model(own_inputs, own.cache, layers, logit_count))
        return Output.join(outputs)
