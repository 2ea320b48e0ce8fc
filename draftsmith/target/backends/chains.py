"""The runtime for models that cannot verify a tree: those with Mamba or convolution layers, or with ALiBi."""

from dataclasses import dataclass

import numpy as np
from transformers import DynamicCache, PreTrainedModel

from draftsmith.errors import UserError
from draftsmith.ops.batch import ForwardBatch, Output
from draftsmith.ops.kv_cache import Cache, CacheSize
from draftsmith.target.backends.base import Backend, Caches
from draftsmith.target.backends.generic import call_model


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


class ChainBackend(Backend):
    """Runs one sequence after another, through the model's own cache and masks."""

    name = "generic (chains)"
    verifies_trees = False

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = model.device
        self.embedding = model.get_input_embeddings()
        self.windows = []

    def new_cache(self, size: CacheSize) -> Cache:
        return ChainCache()

    def forward(self, batch: ForwardBatch, caches: Caches, layers: tuple[int, ...]) -> Output:
        assert isinstance(caches.kv, ChainCache)
        if batch.sees_ahead is not None:
            raise UserError(f"The {self.name} runtime cannot let an image's tokens see each other. Leave images out.")
        layout = batch.layout
        table = np.stack([layout.indices, layout.first_rows, layout.starts, layout.counts, layout.logit_counts], axis=1)
        outputs = []
        for (index, first, start, count, logit_count), nodes in zip(table.tolist(), layout.tree_sizes, strict=True):
            if start == 0:
                caches.kv.sequences[index] = _OwnCache(DynamicCache(config=self.model.config))
            own = caches.kv.sequences[index]
            if own.recording:
                own.cache.crop(start - own.length)  # With 0, this only drops the recorded states.
            if nodes:
                _record_past(own.cache, count)
                own.recording = True
            own.length = start + count
            inputs = (batch.tokens, batch.embeddings, batch.positions)
            rows = (None if tensor is None else tensor[None, first : first + count] for tensor in inputs)
            outputs.append(call_model(self.model, own.cache, layers, logit_count, *rows))
        return Output.join(outputs)


def _record_past(cache: DynamicCache, tokens: int) -> None:
    """Older versions of transformers keep no recurrent states, so a model that has such fails its self-check there."""
    keeps_states = hasattr(cache, "get_recurrent_states_to_keep")
    cache.activate_past_recording(**{"recurrent_states_to_keep": tokens} if keeps_states else {})
