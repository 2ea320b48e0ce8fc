"""The tuned runtime for the Llama family, in torch: fused projections, a static cache and static shapes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.target.backend import KVCache, Output, Step, layer_windows, stack_features
from draftsmith.target.linear import FrozenLinear

FAMILY = ("llama", "mistral", "qwen2", "qwen3")
# Attention reads the cache in multiples of this, so that a compiled or captured pass meets few shapes.
SPAN_STEP = 128


def why_not_tuned(model: Any) -> str | None:
    config = model.config
    if config.model_type not in FAMILY:
        return f"{config.model_type} is not in the Llama family"
    if config.hidden_act != "silu" or config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "its activation or rotary scaling is unusual"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is spread over several devices"
    if any(type(module) is not nn.Linear for name, module in model.named_modules() if name.endswith("_proj")):
        return "its projections are quantised or wrapped"
    return None


def fuse(*linears: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of several projections of one input, as one."""
    if len(linears) == 1:
        return linears[0].weight.data, linears[0].bias
    weight = torch.cat([linear.weight.data for linear in linears])
    return weight, None if linears[0].bias is None else torch.cat([linear.bias.data for linear in linears])


def _fuse_in_place(*linears: Any) -> FrozenLinear:
    weight, bias = fuse(*linears)
    # The model keeps views of the fused matrix, so a large target is not held twice.
    for linear, part in zip(linears, weight.split([linear.out_features for linear in linears]), strict=True):
        linear.weight.data = part
    return FrozenLinear(weight, bias)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class TunedLayer(nn.Module):
    """A decoder layer as a function of tensors alone, which torch.compile and CUDA graphs can take whole."""

    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.qkv = _fuse_in_place(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = _fuse_in_place(attention.o_proj)
        self.gate_up = _fuse_in_place(mlp.gate_proj, mlp.up_proj)
        self.down = _fuse_in_place(mlp.down_proj)
        self.attention_norm, self.mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.query_norm, self.key_norm = getattr(attention, "q_norm", None), getattr(attention, "k_norm", None)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, places: Tensor, mask: Tensor) -> Tensor:
        """`cache` is `[2, sequences, key heads, capacity, head size]`; `mask` repeats for a group's query heads."""
        sequences, rows, _ = x.shape
        heads = self.qkv(self.attention_norm(x)).view(sequences, rows, self.heads + 2 * self.kv_heads, -1)
        turned, values = heads.transpose(1, 2).split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if self.query_norm is not None and self.key_norm is not None:
            turned = torch.cat([self.query_norm(turned[:, : self.heads]), self.key_norm(turned[:, self.heads :])], 1)
        queries, keys = rotate(turned, cos, sin).split([self.heads, self.kv_heads], dim=1)
        fresh = torch.stack([keys, values])
        cache.scatter_(3, places[None, :, None, :, None].expand_as(fresh), fresh)
        # Folding each group of query heads into the rows spares a copy of the cache for every head.
        folded = queries.reshape(sequences, self.kv_heads, -1, queries.shape[-1])
        seen = cache[:, :, :, : mask.shape[-1]]
        mixed = F.scaled_dot_product_attention(folded, seen[0], seen[1], attn_mask=mask)
        x = x + self.out(mixed.reshape(sequences, self.heads, rows, -1).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class TunedBackend:
    name = "tuned"

    def __init__(self, model: Any) -> None:
        self.body, self.config, self.windows = model.model, model.config, layer_windows(model.config)
        self.layers: list[Any] = [TunedLayer(layer, model.config) for layer in self.body.layers]
        self.unembed = FrozenLinear(*fuse(model.lm_head))

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        capacity += -capacity % SPAN_STEP
        size = self.body.layers[0].self_attn.head_dim
        shape = (len(self.layers), 2, slots, self.config.num_key_value_heads, capacity, size)
        return KVCache(slots, capacity, [self.unembed.weight.new_zeros(shape)])

    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        device, group = self.unembed.weight.device, self.config.num_attention_heads // self.config.num_key_value_heads
        x = self.body.embed_tokens(step.tokens.to(device))
        cos, sin = (part[:, None] for part in self.body.rotary_emb(x, step.positions.to(device)))
        span, places = step.end + -step.end % SPAN_STEP, step.places(device)
        masks = {
            window: step.mask(span, window, x.dtype, device).repeat(1, 1, group, 1) for window in set(self.windows)
        }
        block = cache.blocks[0][:, :, step.first_slot : step.first_slot + len(x)]
        states = {}
        for index, (layer, window) in enumerate(zip(self.layers, self.windows, strict=True)):
            if index in layers:
                states[index] = x
            x = layer(x, cos, sin, block[index], places, masks[window])
        states[len(self.layers)] = x = self.body.norm(x)
        logits = self.unembed(x[:, -step.logit_rows :].flatten(0, 1))
        return Output(logits, stack_features([states[index] for index in layers], logits, step.tokens.numel()))
