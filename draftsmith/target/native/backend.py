"""The tuned runtime in the CPU kernel."""

from typing import Any

from draftsmith.target.backend import KVCache, Output, Step, layer_windows
from draftsmith.target.linear import PanelLinear, kernel_for
from draftsmith.target.native.stack import KernelStack, Sizes
from draftsmith.target.tuned import fuse


class NativeBackend:
    name = "tuned (CPU kernel)"

    @classmethod
    def for_model(cls, model: Any) -> "NativeBackend | None":
        kernel, config, body = kernel_for(model.lm_head.weight), model.config, model.model
        heads = config.num_attention_heads, config.num_key_value_heads, body.layers[0].self_attn.head_dim
        sizes = Sizes(config.hidden_size, *heads, config.intermediate_size, config.rms_norm_eps)
        if kernel is None or not sizes.fit(kernel):
            return None
        return cls(model, KernelStack(kernel, body.layers, layer_windows(config), body.norm, sizes))

    def __init__(self, model: Any, stack: KernelStack) -> None:
        self.body, self.stack, self.unembed = model.model, stack, PanelLinear(stack.kernel, *fuse(model.lm_head))

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        return self.stack.new_cache(slots, capacity)

    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        hidden = self.body.embed_tokens(step.tokens)
        features = self.stack.run(hidden, self.body.rotary_emb(hidden, step.positions), step, cache, layers)
        return Output(self.unembed(hidden[:, -step.logit_rows :].flatten(0, 1)), features)
