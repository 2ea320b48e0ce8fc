"""The tuned runtime for the Llama family, in the CPU kernel."""

import ctypes

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from draftsmith.kernel import binding
from draftsmith.kernel.binding import Storage
from draftsmith.kernel.linear import PanelLinear, fuse
from draftsmith.kernel.stack import KernelStack, LayerParts, Sizes
from draftsmith.target.backends.base import Output, Segment, layer_windows, rows_with_logits
from draftsmith.target.backends.kernel_cache import KernelCache, run_stack
from draftsmith.target.cache import KVCache

#: What a runtime is called after, the coarsest first.
ROUNDINGS = {Storage.GROUPED4: "int4", Storage.GROUPED8: "int8", Storage.INT16: "16-bit"}


def sizes_of(config: PreTrainedConfig) -> Sizes:
    return Sizes(
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        mlp_width=config.intermediate_size,
        epsilon=config.rms_norm_eps,
    )


def layer_parts(model: PreTrainedModel) -> list[LayerParts]:
    return [
        LayerParts(layer.self_attn, layer.mlp, layer.input_layernorm, layer.post_attention_layernorm, window=window)
        for layer, window in zip(model.model.layers, layer_windows(model.config), strict=True)
    ]


def float_bits(kernel: ctypes.CDLL, dtype: torch.dtype) -> int | None:
    """A model in half precision is multiplied in 16-bit integers, which are both faster and more precise."""
    return 16 if dtype != torch.float32 and kernel.draftsmith_fast_integers() else None


class LlamaCpuBackend:
    """Runs all the layers in one call of the kernel, on a packed copy of the weights."""

    pads_trees = False

    def __init__(self, model: PreTrainedModel, stack: KernelStack, unembed: PanelLinear) -> None:
        """Of `model`, only the embedding and the rotary tables are used."""
        rounding = next((name for storage, name in ROUNDINGS.items() if storage in stack.storages), None)
        self.name = f"tuned (CPU kernel, {rounding})" if rounding else "tuned (CPU kernel)"
        self.quantised = rounding in ("int4", "int8")
        self.body = model.model
        self.stack = stack
        self.unembed = unembed

    @classmethod
    def for_model(cls, model: PreTrainedModel) -> "LlamaCpuBackend | None":
        """The runtime on a copy of a loaded model, or None if there is no kernel or the model does not suit it."""
        kernel = binding.library() if model.device.type == "cpu" else None
        sizes = sizes_of(model.config)
        if kernel is None or not sizes.fit(kernel):
            return None
        bits = float_bits(kernel, model.dtype)
        stack = KernelStack(kernel, layer_parts(model), model.model.norm, sizes, bits)
        return cls(model, stack, PanelLinear(kernel, *fuse(model.lm_head), bits))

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
