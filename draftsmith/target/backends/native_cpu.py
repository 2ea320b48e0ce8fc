"""The native runtime in the CPU kernel."""

import ctypes

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from draftsmith.kernel import binding
from draftsmith.kernel.binding import Storage
from draftsmith.kernel.linear import PanelLinear
from draftsmith.kernel.stack import KernelStack, Sizes
from draftsmith.ops.attention import capped
from draftsmith.ops.batch import ForwardBatch, Output
from draftsmith.ops.cpu_cache import CpuCache, describe_states, integers
from draftsmith.ops.kv_cache import Cache, CacheSize
from draftsmith.ops.recurrent_state import StateShape
from draftsmith.target.backends.base import Backend, Caches
from draftsmith.target.backends.families import FAMILIES
from draftsmith.target.backends.parts import Rotary, gate_of
from draftsmith.transfers import CPU

#: What a runtime is called after, the coarsest first.
ROUNDINGS = {Storage.GROUPED4: "int4", Storage.GROUPED8: "int8", Storage.INT16: "16-bit"}


def sizes_of(config: PreTrainedConfig) -> Sizes:
    """Of one of `KERNEL_FAMILIES`."""
    config = config.get_text_config(decoder=True)
    family = FAMILIES[config.model_type]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    state = None
    if shape := StateShape.of(config, torch.float32):
        key_heads = config.linear_num_key_heads
        state = binding.StateShape(shape.heads, key_heads, shape.key_size, shape.value_size, shape.taps)
    return Sizes(
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        mlp_width=config.intermediate_size,
        epsilon=config.rms_norm_eps,
        rotary_dim=int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1)),
        score_divisor=getattr(config, "query_pre_attn_scalar", None),
        score_cap=config.attn_logit_softcapping if family.capped_scores else None,
        gated_attention=family.gated_attention,
        gelu=gate_of(config) == "geglu",
        offset_norms=family.offset_norms,
        state=state,
    )


class CpuBackend(Backend):
    """Runs all the layers in one call of the kernel, on a packed copy of the weights."""

    device = CPU

    def __init__(self, model: PreTrainedModel, stack: KernelStack, unembed: PanelLinear) -> None:
        """Of `model`, only the embedding and the rotary tables are used."""
        rounding = next((name for storage, name in ROUNDINGS.items() if storage in stack.storages), None)
        self.name = f"native (CPU kernel, {rounding})" if rounding else "native (CPU kernel)"
        self.quantised = rounding in ("int4", "int8")
        config = model.config.get_text_config(decoder=True)
        self.state_shape = StateShape.of(config, torch.float32)
        self.rotary = Rotary(model)
        self.logit_cap = getattr(config, "final_logit_softcapping", None)
        self.body = model.get_decoder()
        self.stack = stack
        self.unembed = unembed

    @property
    def windows(self) -> list[int | None]:
        return [layer.window or None for layer in self.stack.layers]

    @windows.setter
    def windows(self, windows: list[int | None]) -> None:
        for layer, window in zip(self.stack.layers, windows, strict=True):
            layer.window = window or 0

    def _rotary(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = zip(*self.rotary.tables(positions, like=positions.float()), strict=True)
        return torch.cat(cos), torch.cat(sin)

    def new_cache(self, size: CacheSize) -> Cache:
        return CpuCache(self.stack, self._rotary, size)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.body.embed_tokens(tokens).float()

    def forward(self, batch: ForwardBatch, caches: Caches, layers: tuple[int, ...]) -> Output:
        assert isinstance(caches.kv, CpuCache)
        # The kernel turns these into the normed final states, in place.
        hidden = self.embed(batch.tokens) if batch.embeddings is None else batch.embeddings.to(torch.float32, copy=True)
        features = hidden.new_empty((len(hidden), len(layers), hidden.shape[1]))
        forward_pass = caches.kv.describe(batch, hidden)
        forward_pass.taps = integers(np.array(layers))
        forward_pass.tap_count = len(layers)
        forward_pass.features = features.data_ptr()
        if caches.states:
            forward_pass.states = describe_states(caches.states, batch.layout)
        model = ctypes.byref(self.stack.model)
        self.stack.kernel.draftsmith_forward(model, ctypes.byref(forward_pass), torch.get_num_threads())

        if batch.layout.logit_counts.sum() < len(hidden):
            hidden = hidden.index_select(0, torch.from_numpy(batch.layout.logit_rows))
        return Output(capped(self.unembed(hidden), self.logit_cap), features)
