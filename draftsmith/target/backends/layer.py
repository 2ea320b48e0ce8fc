"""A decoder layer of the native runtime in torch, with all that its families add to Llama's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from draftsmith.kernel.stack import LayerParts
from draftsmith.ops.attention import AttentionOptions, PagedAttention
from draftsmith.target.backends.delta_net import GatedDeltaNet, Recurrence
from draftsmith.target.backends.families import FAMILIES
from draftsmith.target.backends.fused import Operators, fuse_in_place, rms_norm
from draftsmith.target.backends.parts import gate_of


@dataclass
class ForwardContext:
    """What the layers of one pass share."""

    attention: PagedAttention
    #: For each `rope_table`, `[rows, 2, rotated size]`.
    cos_sin: list[Tensor]
    #: For each layer.
    windows: list[int | None]
    recurrence: Recurrence | None = None
    #: Gemma 4's embeddings for each layer, `[rows, layers, size]`.
    layer_inputs: Tensor | None = None


class Attention:
    """Grouped-query attention over the paged cache."""

    def __init__(
        self, parts: LayerParts, earlier: Sequence[object], config: PreTrainedConfig, operators: Operators
    ) -> None:
        """`earlier` are the mixers of the layers before it."""
        module: Any = parts.attention
        self.family = family = FAMILIES[config.model_type]
        self.rotate = operators.rotate
        self.epsilon = config.rms_norm_eps
        self.rope_table = parts.rope_table
        self.head_dim: int = module.head_dim
        self.heads: int = config.num_attention_heads
        kv_heads = self.heads // module.num_key_value_groups
        self.options = AttentionOptions(
            scale=module.scaling,
            cap=config.attn_logit_softcapping if family.capped_scores else None,
            sinks=module.sinks.data if hasattr(module, "sinks") else None,
        )
        self.out = fuse_in_place(module.o_proj)

        #: Gemma 4's last layers have only queries, and read the cache of the last layer of their type.
        self.writes: bool = hasattr(module, "k_proj")
        self.cached_as: int = len(earlier)
        if not self.writes:
            alike = [mixer for mixer in earlier if isinstance(mixer, Attention) and mixer.rope_table == self.rope_table]
            self.cached_as = alike[-1].cached_as

        projections = [getattr(module, name, None) for name in ("q_proj", "k_proj", "v_proj")]
        self.qkv = fuse_in_place(*filter(None, projections))
        self.keys_are_values = self.writes and module.v_proj is None
        self.norms_values = hasattr(module, "v_norm")
        self.rotated_heads = self.heads + kv_heads * self.writes
        self.qk_norms = None
        if hasattr(module, "q_norm"):
            gains = [family.gain(module.q_norm).expand(self.heads, -1)]
            if self.writes:
                gains.append(family.gain(module.k_norm).expand(kv_heads, -1))
            self.qk_norms = torch.cat(gains)  # [rotated heads, head size]

    def __call__(self, normed: Tensor, context: ForwardContext, window: int | None) -> Tensor:
        heads = self.qkv(normed).unflatten(1, (-1, self.head_dim))  # [rows, query + key + value heads, head size]
        gates = None
        if self.family.gated_attention:
            queries, gates = heads[:, : 2 * self.heads].unflatten(1, (self.heads, 2)).unbind(2)
            heads = torch.cat([queries, heads[:, 2 * self.heads :]], dim=1)
        if self.keys_are_values:
            heads = torch.cat([heads, heads[:, self.heads :]], dim=1)
        heads = self.rotate(heads, context.cos_sin[self.rope_table], self.rotated_heads, self.qk_norms, self.epsilon)

        if self.writes:
            keys, values = heads[:, self.heads :].chunk(2, dim=1)
            if self.norms_values:
                values = rms_norm(values, None, self.epsilon)
            context.attention.store(self.cached_as, keys, values)
        options = self.options._replace(window=window)
        attended = context.attention.attend(self.cached_as, heads[:, None, : self.heads], options)[:, 0]
        if gates is not None:
            attended = attended * gates.sigmoid().flatten(1)
        return self.out(attended)


class Layer:
    """It runs from after its first norm to before its last residual addition: one operator between layers does both."""

    def __init__(
        self, module: Any, parts: LayerParts, earlier: Sequence["Layer"], config: PreTrainedConfig, operators: Operators
    ) -> None:
        self.module = module
        self.operators = operators
        self.epsilon = config.rms_norm_eps
        self.index = len(earlier)
        mixers = [layer.mixer for layer in earlier]
        self.mixer: Attention | GatedDeltaNet
        if parts.is_recurrent:
            self.mixer = GatedDeltaNet(parts.attention, mixers, self.epsilon)
        else:
            self.mixer = Attention(parts, mixers, config, operators)

        gain = FAMILIES[config.model_type].gain
        self.mixer_norm = gain(parts.attention_norm)
        self.mlp_norm = gain(parts.mlp_norm)
        self.output_norms = [gain(norm) for norm in parts.output_norms or ()]

        self.mlp_is_experts = hasattr(module.mlp, "experts")
        #: Gemma 4's are beside a dense MLP.
        self.has_experts = self.mlp_is_experts or hasattr(module, "experts")
        if not self.mlp_is_experts:
            self.gate_up = fuse_in_place(module.mlp.gate_proj, module.mlp.up_proj)
            self.down = fuse_in_place(module.mlp.down_proj)
            self.gate = getattr(operators, gate_of(config))

    def __call__(self, state: Tensor, normed: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Two terms `[rows, width]`, whose sum is the layer's output."""
        if isinstance(self.mixer, Attention):
            update = self.mixer(normed, context, context.windows[self.index])
        else:
            assert context.recurrence
            update = self.mixer(normed, context.recurrence)
        if self.output_norms:
            update = self.operators.norm(update, self.output_norms[0], self.epsilon)
        state, normed = self.operators.add_and_norm(state, update, self.mlp_norm, self.epsilon)
        update = self._feed_forward(state, normed)
        if self.output_norms:
            update = self.operators.norm(update, self.output_norms[1], self.epsilon)
        if hasattr(self.module, "layer_scalar"):
            return self._finish_gemma_4(state + update, context), torch.zeros_like(update)
        return state, update

    def _feed_forward(self, state: Tensor, normed: Tensor) -> Tensor:
        """The model's own module of experts sorts the rows by expert, and multiplies them in groups."""
        module = self.module
        if self.mlp_is_experts:
            output = module.mlp(normed[None])
            mixed = output[0] if isinstance(output, tuple) else output  # gpt-oss returns its routing too
            return mixed[0]
        dense = self.down(self.gate(self.gate_up(normed)))
        if not self.has_experts:
            return dense
        _, weights, chosen = module.router(state)
        mixed = module.experts(module.pre_feedforward_layernorm_2(state), chosen, weights)
        return module.post_feedforward_layernorm_1(dense) + module.post_feedforward_layernorm_2(mixed)

    def _finish_gemma_4(self, state: Tensor, context: ForwardContext) -> Tensor:
        """Add the token's embedding for this layer, where the model has such, and scale the whole state."""
        module = self.module
        if context.layer_inputs is not None:
            gated = module.act_fn(module.per_layer_input_gate(state)) * context.layer_inputs[:, self.index]
            state = state + module.post_per_layer_input_norm(module.per_layer_projection(gated))
        return state * module.layer_scalar
