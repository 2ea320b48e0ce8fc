"""What a runtime has to provide: one forward pass over a ragged batch."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from draftsmith.ops.attention import PagedAttention
from draftsmith.ops.batch import ForwardBatch, Output
from draftsmith.ops.graphs import Graphs
from draftsmith.ops.kv_cache import Cache, CacheSize
from draftsmith.ops.recurrent_state import StateCache, StateShape

if TYPE_CHECKING:
    from draftsmith.target.vision.tower import VisionTower


class Caches(NamedTuple):
    """All that a backend keeps between passes."""

    kv: Cache
    #: Of a hybrid.
    states: StateCache | None
    #: Those that point into the caches. None runs every pass eagerly.
    graphs: Graphs | None


class Backend(ABC):
    """Computes a model. It holds weights, and no sequences."""

    #: Users see it.
    name: str
    device: torch.device
    embedding: torch.nn.Module
    #: Each layer's sliding window. The self-check narrows them for a while.
    windows: list[int | None]
    #: Otherwise it verifies only chains.
    verifies_trees = True
    #: Whether every tree in a batch costs as much as the largest.
    pads_trees = False
    #: Whether it replays CUDA graphs.
    captures = False
    #: What it, and a head beside it, compute attention with in torch.
    attention = PagedAttention
    #: Of a hybrid's recurrent layers.
    state_shape: StateShape | None = None
    #: Of a model that reads images.
    vision_tower: "VisionTower | None" = None

    def embed(self, tokens: Tensor) -> Tensor:
        """What the first layer gets for these tokens, `[rows, width]`."""
        return self.embedding(tokens.to(self.device))

    @abstractmethod
    def new_cache(self, size: CacheSize) -> Cache: ...

    @abstractmethod
    def forward(self, batch: ForwardBatch, caches: Caches, layers: tuple[int, ...]) -> Output:
        """Run the batch, with the hidden states `layers` as features."""


def stack_features(states: list[Tensor], logits: Tensor, rows: int) -> Tensor:
    """Hidden states as `[rows, layers, width]`, on the device of the logits, as a model may span several."""
    if not states:
        return logits.new_empty((rows, 0, 0))
    return torch.stack([state.reshape(rows, -1).to(logits.device) for state in states], dim=1)
