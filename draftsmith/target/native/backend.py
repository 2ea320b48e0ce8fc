"""The tuned runtime in the CPU kernel: a whole pass in one call."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from draftsmith.target.backend import KVCache, Output, Step, layer_windows
from draftsmith.target.linear import PanelLinear, address, kernel_for
from draftsmith.target.native import binding
from draftsmith.target.tuned import fuse


class NativeBackend:
    name = "tuned (CPU kernel)"

    @classmethod
    def for_model(cls, model: Any) -> "NativeBackend | None":
        kernel, config = kernel_for(model.lm_head.weight), model.config
        sizes = (config.hidden_size, config.intermediate_size, model.model.layers[0].self_attn.head_dim)
        if kernel is None or any(size % (2 * kernel.draftsmith_lanes()) for size in sizes):
            return None
        return cls(model, kernel)

    def __init__(self, model: Any, kernel: ctypes.CDLL) -> None:
        self.kernel, self.body, config = kernel, model.model, model.config
        self.owned: list[Any] = []  # all that the kernel holds pointers to
        layers = [self._layer(*pair) for pair in zip(self.body.layers, layer_windows(config), strict=True)]
        self.layers = (binding.Layer * len(layers))(*layers)
        self.model = binding.Model(
            ctypes.addressof(self.layers),
            self._norm(self.body.norm),
            len(layers),
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            self.body.layers[0].self_attn.head_dim,
            config.rms_norm_eps,
        )
        self.widest = max(config.hidden_size, config.intermediate_size, layers[0].qkv.outputs)
        self.unembed = PanelLinear(kernel, *fuse(model.lm_head))

    def _matrix(self, weight: Tensor, bias: Tensor | None) -> binding.Matrix:
        self.owned.append(PanelLinear(self.kernel, weight, bias))
        return self.owned[-1].matrix

    def _norm(self, norm: Any) -> int | None:
        self.owned.append(None if norm is None else norm.weight.detach().clone())
        return address(self.owned[-1])

    def _interleave(self, fused: Tensor) -> Tensor:
        """Put each run of gate rows beside its up rows."""
        return fused.unflatten(0, (2, -1, self.kernel.draftsmith_lanes())).transpose(0, 1).reshape(fused.shape)

    def _layer(self, layer: Any, window: int | None) -> binding.Layer:
        attention, mlp = layer.self_attn, layer.mlp
        gate_up, bias = fuse(mlp.gate_proj, mlp.up_proj)
        return binding.Layer(
            self._matrix(*fuse(attention.q_proj, attention.k_proj, attention.v_proj)),
            self._matrix(*fuse(attention.o_proj)),
            self._matrix(self._interleave(gate_up), None if bias is None else self._interleave(bias)),
            self._matrix(*fuse(mlp.down_proj)),
            self._norm(layer.input_layernorm),
            self._norm(layer.post_attention_layernorm),
            self._norm(getattr(attention, "q_norm", None)),
            self._norm(getattr(attention, "k_norm", None)),
            window or 0,
        )

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        # Room to read a whole last panel, at an odd number of cache lines so that key rows do not share cache sets.
        capacity += -capacity % 32 + 16
        shape, size = (self.model.depth, slots, self.model.kv_heads), self.model.head_dim
        keys = torch.zeros(*shape, size, capacity, dtype=torch.float32).transpose(-1, -2)
        return KVCache(slots, capacity - 16, [keys, torch.zeros(*shape, capacity, size, dtype=torch.float32)])

    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        sequences, rows = step.tokens.shape
        if step.end > cache.capacity or step.first_slot + sequences > cache.slots:
            raise IndexError("The step does not fit in the cache.")
        hidden = self.body.embed_tokens(step.tokens)
        cos, sin = self.body.rotary_emb(hidden, step.positions)
        features = hidden.new_empty((sequences * rows, len(layers), self.model.width))
        inputs = [cos, sin, step.starts, step.positions, step.ancestors, step.pending_positions]
        packed = [None if tensor is None else tensor.contiguous() for tensor in inputs]
        taps = torch.tensor(layers, dtype=torch.long)
        pointers = map(address, [hidden, *packed[:2], *cache.blocks, *packed[2:], taps, features])
        pending = 0 if step.ancestors is None else step.ancestors.shape[1]
        stride = cache.blocks[0].shape[-2]
        described = binding.Pass(*pointers, sequences, rows, step.first_slot, cache.slots, stride, pending, len(layers))
        work = hidden.new_empty(3 * sequences * rows * self.widest)
        self.kernel.draftsmith_forward(
            ctypes.byref(self.model), ctypes.byref(described), work.data_ptr(), self.widest, torch.get_num_threads()
        )
        return Output(self.unembed(hidden[:, -step.logit_rows :].flatten(0, 1)), features)
