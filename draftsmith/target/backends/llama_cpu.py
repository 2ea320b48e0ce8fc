"""The tuned runtime for the Llama family, in the CPU kernel."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from draftsmith.kernel import binding
from draftsmith.kernel.linear import PanelLinear, fuse
from draftsmith.kernel.stack import KernelStack, LayerParts, Sizes
from draftsmith.target.backends.base import Output, Segment, layer_windows, rows_with_logits
from draftsmith.target.backends.kernel_cache import KernelCache, run_stack
from draftsmith.target.cache import KVCache


class LlamaCpuBackend:
    """Runs all the layers in one call of the kernel, on a packed copy of the weights."""

    pads_trees = False

    def __init__(self, model: PreTrainedModel, stack: KernelStack) -> None:
        self.name = "tuned (CPU kernel, 16-bit)" if stack.bits else "tuned (CPU kernel)"
        self.body = model.model
        self.stack = stack
        self.unembed = PanelLinear(stack.kernel, *fuse(model.lm_head), stack.bits)

    @classmethod
    def for_model(cls, model: PreTrainedModel, int16: bool = False) -> "LlamaCpuBackend | None":
        """The runtime, or None if there is no kernel or the model does not suit it.

        Products are in 16-bit integers for a model in half precision, and with `int16` for any.
        """
        kernel = binding.library() if model.device.type == "cpu" else None
        config = model.config
        body = model.model
        sizes = Sizes(
            width=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=body.layers[0].self_attn.head_dim,
            mlp_width=config.intermediate_size,
            epsilon=config.rms_norm_eps,
        )
        if kernel is None or not sizes.fit(kernel):
            return None
        may_round = int16 or model.dtype != torch.float32
        bits = 16 if may_round and kernel.draftsmith_fast_integers() else None
        layers = [
            LayerParts(layer.self_attn, layer.mlp, layer.input_layernorm, layer.post_attention_layernorm, window=window)
            for layer, window in zip(body.layers, layer_windows(config), strict=True)
        ]
        return cls(model, KernelStack(kernel, layers, body.norm, sizes, bits))

    def _rotary(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        # The first argument gives only the dtype and the device of the tables.
        return self.body.rotary_emb(positions.float(), positions[None])

    def new_cache(self) -> KVCache:
        return KernelCache(self.stack, self._rotary)

    def forward(self, segments: list[Segment], cache: KVCache, layers: tuple[int, ...]) -> Output:
        assert isinstance(cache, KernelCache)
        tokens = torch.tensor([token for segment in segments for token in segment.tokens])
        hidden = self.body.embed_tokens(tokens).float()  # [rows, width]
        features = run_stack(self.stack, cache, segments, hidden, layers)
        wanted = rows_with_logits(segments)
        final_states = hidden if len(wanted) == len(hidden) else hidden[wanted]
        return Output(self.unembed(final_states), features)
