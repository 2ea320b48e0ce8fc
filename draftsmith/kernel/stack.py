"""Llama-style layers packed for the CPU kernel, which runs them all in one call."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftsmith.kernel import binding
from draftsmith.kernel.linear import PanelLinear, address
from draftsmith.target.backends.base import KVCache, Step
from draftsmith.target.backends.llama_torch import fuse


class Sizes(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    epsilon: float

    def fit(self, kernel: ctypes.CDLL) -> bool:
        return not any(size % (2 * kernel.draftsmith_lanes()) for size in (self.width, self.head_dim, self.mlp_width))


class KernelCache(KVCache):
    tables: list[Tensor]  # cosines and sines, by position
    pointers: list[int]  # to the tables, keys and values
    stride: int


def integers(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)


class KernelStack:
    def __init__(
        self, kernel: ctypes.CDLL, layers: Any, windows: list[int | None], norm: Any, sizes: Sizes, bits: int | None
    ) -> None:
        self.kernel, self.bits = kernel, bits
        self.owned: list[Any] = []  # all that the kernel holds pointers to
        packed = [self._layer(*pair) for pair in zip(layers, windows, strict=True)]
        self.layers = (binding.Layer * len(packed))(*packed)
        self.model = binding.Model(
            ctypes.addressof(self.layers), self._norm(norm), len(packed), *sizes[:4], sizes.epsilon
        )

    def _matrix(self, weight: Tensor, bias: Tensor | None) -> binding.Matrix:
        self.owned.append(PanelLinear(self.kernel, weight, bias, self.bits))
        return self.owned[-1].matrix

    def _norm(self, norm: Any) -> int | None:
        self.owned.append(norm.weight.detach().to(torch.float32, copy=True) if hasattr(norm, "weight") else None)
        return address(self.owned[-1])

    def _interleave(self, fused: Tensor) -> Tensor:
        """Put each run of gate rows beside its up rows."""
        return fused.unflatten(0, (2, -1, self.kernel.draftsmith_lanes())).transpose(0, 1).reshape(fused.shape)

    def _layer(self, layer: Any, window: int | None) -> binding.Layer:
        attention, mlp = layer.self_attn, layer.mlp
        gate_up, bias = fuse(mlp.gate_proj, mlp.up_proj)
        # In EAGLE-3's first layer, the usual input norm is the token's, and the state has another.
        state_norm, side_norm = (
            (layer.hidden_norm, layer.input_layernorm)
            if hasattr(layer, "hidden_norm")
            else (layer.input_layernorm, None)
        )
        return binding.Layer(
            self._matrix(*fuse(attention.q_proj, attention.k_proj, attention.v_proj)),
            self._matrix(*fuse(attention.o_proj)),
            self._matrix(self._interleave(gate_up), None if bias is None else self._interleave(bias)),
            self._matrix(*fuse(mlp.down_proj)),
            self._norm(state_norm),
            self._norm(layer.post_attention_layernorm),
            self._norm(getattr(attention, "q_norm", None)),
            self._norm(getattr(attention, "k_norm", None)),
            self._norm(side_norm),
            window or 0,
        )

    def new_cache(self, slots: int, capacity: int, rotary: Callable[[Tensor], tuple[Tensor, Tensor]]) -> KernelCache:
        """`rotary` gives the cosines and sines of positions."""
        # Room to read a whole last panel, at an odd number of cache lines so that key rows do not share cache sets.
        stride = capacity + -capacity % 32 + 16
        shape, size = (self.model.depth, slots, self.model.kv_heads), self.model.head_dim
        keys = torch.zeros(*shape, size, stride, dtype=torch.float32).transpose(-1, -2)
        cache = KernelCache(slots, stride - 16, [keys, torch.zeros(*shape, stride, size, dtype=torch.float32)])
        cache.tables = [part.reshape(stride, size).float().contiguous() for part in rotary(torch.arange(stride))]
        cache.stride, cache.pointers = stride, [part.data_ptr() for part in (*cache.tables, *cache.blocks)]
        return cache

    def run(self, hidden: Tensor, step: Step, cache: KernelCache, taps: tuple[int, ...]) -> Tensor:
        """Replaces `hidden` with the normed final states, and returns the features."""
        sequences, rows = step.tokens.shape
        if step.end > cache.capacity or step.first_slot + sequences > cache.slots:
            raise IndexError("The step does not fit in the cache.")
        if hidden.dtype != torch.float32 or not hidden.is_cpu or hidden.numel() != sequences * rows * self.model.width:
            raise TypeError(
                "The kernel needs float32 states on the CPU. Load the decoder again after changing its model."
            )
        features, tapped = hidden.new_empty((sequences * rows, len(taps), self.model.width)), integers(taps)
        inputs = [step.starts, step.positions, step.ancestors, step.pending_positions]
        packed = [None if tensor is None else tensor.contiguous() for tensor in inputs]
        pointers = [hidden.data_ptr(), None, *cache.pointers, *map(address, packed), ctypes.addressof(tapped)]
        pending = 0 if step.ancestors is None else step.ancestors.shape[1]
        sizes = sequences, rows, step.first_slot, cache.slots, cache.stride, pending, len(taps)
        described = binding.Pass(*pointers, features.data_ptr(), *sizes)
        self.kernel.draftsmith_forward(ctypes.byref(self.model), ctypes.byref(described), torch.get_num_threads())
        return features
