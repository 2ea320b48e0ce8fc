"""Several of transformers' own caches as one batch, and that batch as one cache for each sequence again.

Recurrent states have one size, and are stacked. Keys and values are padded on the left, as `generate` pads prompts.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

#: A recurrent layer's dictionaries of tensors, which have a row for each sequence.
STATES = ("conv_states", "recurrent_states")
#: Other kinds of layer hold further tensors, which a short check might not reach.
STACKABLE = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)


def _twin(layer: Any) -> Any:
    """The same layer, whose dictionaries and counters can be changed without changing the original's."""
    twin = copy.copy(layer)
    for name, value in vars(layer).items():
        if isinstance(value, dict):
            setattr(twin, name, dict(value))
        elif isinstance(value, Tensor) and value.ndim == 0:
            setattr(twin, name, value.clone())
    return twin


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _stack_padded(tensors: list[Tensor]) -> Tensor:
    """`[sequences, heads, longest, head size]`"""
    longest = max(tensor.shape[2] for tensor in tensors)
    return torch.cat([F.pad(tensor, (0, 0, longest - tensor.shape[2], 0)) for tensor in tensors])


def stack_caches(caches: list[DynamicCache], lengths: list[int]) -> DynamicCache:
    """One cache with a row for each of these, which hold `lengths` tokens. None may be empty."""
    longest = lengths.index(max(lengths))
    stacked = copy.copy(caches[longest])
    stacked.layers = []
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        layer = _twin(layers[longest])
        if type(layer).__name__ not in STACKABLE:
            raise NotImplementedError(f"its cache has a {type(layer).__name__}")
        if _has_keys(layer):
            layer.keys = _stack_padded([one.keys for one in layers])
            layer.values = _stack_padded([one.values for one in layers])
        for name in STATES:
            for index, state in getattr(layer, name, {}).items():
                if state is not None:
                    getattr(layer, name)[index] = torch.cat([getattr(one, name)[index] for one in layers])
        stacked.layers.append(layer)
    return stacked


def unstack_cache(stacked: DynamicCache, row: int, original: DynamicCache, added: int) -> None:
    """Bring `original` up to date with its `row` of a stacked cache, which has recorded `added` more tokens."""
    own = slice(row, row + 1)
    for position, (layer, before) in enumerate(zip(stacked.layers, list(original.layers), strict=True)):
        after = _twin(layer)
        if _has_keys(layer):
            length = before.keys.shape[2] + added
            after.keys = layer.keys[own, :, -length:]
            after.values = layer.values[own, :, -length:]
        for name in ("cumulative_length", "cumulative_length_linear"):
            if hasattr(before, name):
                setattr(after, name, getattr(before, name) + added)
        for name in STATES:
            for index, state in getattr(layer, name, {}).items():
                if state is not None:
                    getattr(after, name)[index] = state[own]
        for index, history in getattr(layer, "recurrent_states_history", {}).items():
            after.recurrent_states_history[index] = [state[own] for state in history]
        original.layers[position] = after
