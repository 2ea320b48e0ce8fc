"""The tuned runtime in the CPU kernel."""

from typing import Any

import torch

from draftsmith.kernel import binding
from draftsmith.kernel.linear import PanelLinear
from draftsmith.kernel.stack import KernelCache, KernelStack, Sizes
from draftsmith.target.backends.base import KVCache, Output, Step, layer_windows
from draftsmith.target.backends.llama_torch import fuse


class LlamaCpuBackend:
    @classmethod
    def for_model(cls, model: Any, rounded: bool = False) -> "LlamaCpuBackend | None":
        """Products are in 16-bit integers for a model in half precision, and with `rounded` for any."""
        kernel, config, body = binding.library() if model.device.type == "cpu" else None, model.config, model.model
        heads = config.num_attention_heads, config.num_key_value_heads, body.layers[0].self_attn.head_dim
        sizes = Sizes(config.hidden_size, *heads, config.intermediate_size, config.rms_norm_eps)
        if kernel is None or not sizes.fit(kernel):
            return None
        bits = 16 if (rounded or model.dtype != torch.float32) and kernel.draftsmith_fast_integers() else None
        return cls(model, KernelStack(kernel, body.layers, layer_windows(config), body.norm, sizes, bits))

    def __init__(self, model: Any, stack: KernelStack) -> None:
        self.name = "tuned (CPU kernel, 16-bit)" if stack.bits else "tuned (CPU kernel)"
        self.body, self.stack = model.model, stack
        self.unembed = PanelLinear(stack.kernel, *fuse(model.lm_head), stack.bits)

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        return self.stack.new_cache(slots, capacity, lambda places: self.body.rotary_emb(places.float(), places[None]))

    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        assert isinstance(cache, KernelCache)
        hidden = self.body.embed_tokens(step.tokens).float()
        features = self.stack.run(hidden, step, cache, layers)
        return Output(self.unembed(hidden[:, -step.logit_rows :].flatten(0, 1)), features)
