"""Layers that heads share. Their tensors carry the names that serving engines expect."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding

from draftsmith.errors import UserError, require_choice
from draftsmith.heads.attention import SlotMask
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import Context
from draftsmith.target.spec import TargetSpec

#: The cosines and sines of rotary positions (RoPE), as `Rotary` gives them.
CosSin = tuple[Tensor, Tensor]

# The standard deviation that a new head's logits start with.
STARTING_LOGIT_SIZE = 1.5


@dataclass
class LayerShape:
    """The sizes of a draft layer."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    norm_eps: float
    rope_theta: float
    rope_scaling: dict[str, Any] | None = None

    @classmethod
    def like(cls, target: TargetSpec, changes: dict[str, Any] | None, width: int | None = None) -> "LayerShape":
        """The target's sizes, but for `changes`. Only an imported head has a `width` of its own."""
        changes = changes or {}
        changeable = [field.name for field in fields(cls) if field.name != "hidden_size"]
        for name in changes:
            require_choice("head.shape: the key", name, changeable)
        sizes: dict[str, Any] = {field.name: getattr(target, field.name, None) for field in fields(cls)}
        sizes["hidden_size"] = width or target.hidden_size
        shape = cls(**sizes | changes)
        if min(shape.num_heads, shape.num_kv_heads, shape.head_dim, shape.intermediate_size) < 1:
            raise UserError(f"The sizes in head.shape must be at least 1, not {changes}.")
        if shape.num_heads % shape.num_kv_heads or shape.head_dim % 2:
            raise UserError("head.shape needs an even head_dim, and num_heads a multiple of num_kv_heads.")
        return shape

    @property
    def group(self) -> int:
        """How many query heads share each key head."""
        return self.num_heads // self.num_kv_heads

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """The rotary settings as transformers' configs hold them."""
        return {"rope_type": "default", **(self.rope_scaling or {}), "rope_theta": self.rope_theta}

    def rotary(self, context: int) -> "Rotary":
        config = LlamaConfig(
            rope_parameters=self.rope_parameters, head_dim=self.head_dim, max_position_embeddings=context
        )
        with torch.device("cpu"):
            return Rotary(LlamaRotaryEmbedding(config))

    def norm(self) -> nn.RMSNorm:
        """A new norm over a state."""
        return nn.RMSNorm(self.hidden_size, self.norm_eps)


class Rotary:
    """Rotary positions (RoPE). Not a module, so that casting a head to half precision leaves the frequencies exact."""

    def __init__(self, rotary: Any) -> None:
        """`rotary` is one of transformers' rotary embeddings."""
        # Negating the first half's frequencies negates its sines, which spares `_rotate` transformers' `rotate_half`.
        self.frequencies = torch.cat([-rotary.inv_freq, rotary.inv_freq])
        self.scale = rotary.attention_scaling

    def __call__(self, positions: Tensor) -> CosSin:
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[..., None, None] * self.frequencies  # [*positions, 1 for all heads, head size]
        if self.scale == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * self.scale, angles.sin() * self.scale

    def __eq__(self, other: object) -> bool:
        if type(other) is not Rotary or type(self) is not Rotary:
            return self is other
        return self.scale == other.scale and torch.equal(self.frequencies.cpu(), other.frequencies.cpu())

    def tables(self, positions: Tensor) -> CosSin:
        """Cosines and sines `[positions, head size]` with transformers' signs."""
        cos, sin = self(positions)
        negated, plain = sin[:, 0].chunk(2, dim=-1)
        return cos[:, 0], torch.cat([-negated, plain], dim=-1)


def _rotate(x: Tensor, cos_sin: CosSin) -> Tensor:
    cos, sin = cos_sin
    # Channel i pairs with channel i + head size / 2, so rolling by half a head puts each beside its partner.
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


class AttentionProjections(nn.Module):
    """The projections of grouped-query attention. A `Context` does the attending."""

    def __init__(self, shape: LayerShape, inputs: int, head_norms: bool) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        query_width = shape.num_heads * shape.head_dim
        key_width = shape.num_kv_heads * shape.head_dim
        self.q_proj = nn.Linear(inputs, query_width, bias=False)
        self.k_proj = nn.Linear(inputs, key_width, bias=False)
        self.v_proj = nn.Linear(inputs, key_width, bias=False)
        self.o_proj = nn.Linear(query_width, shape.hidden_size, bias=False)
        self.q_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps) if head_norms else nn.Identity()
        self.k_norm = nn.RMSNorm(shape.head_dim, shape.norm_eps) if head_norms else nn.Identity()

    def queries(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        queries = self.q_proj(x).unflatten(-1, (-1, self.head_dim))  # [rows, slots, heads, head size]
        return _rotate(self.q_norm(queries), cos_sin)

    def keys_values(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        keys = self.k_proj(x).unflatten(-1, (-1, self.head_dim))  # [rows, slots, key heads, head size]
        values = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        keys = _rotate(self.k_norm(keys), cos_sin).to(values.dtype)
        return torch.stack([keys, values], dim=1)  # [rows, 2, slots, key heads, head size]


class DecoderLayer(nn.Module):
    """A Llama layer on states `[rows, slots, width]`. `head_norms` makes it a Qwen3 layer.

    `index` is its place in memory, and attention reads `inputs` states side by side.
    """

    def __init__(
        self,
        shape: LayerShape,
        index: int,
        input_norm: bool = True,
        head_norms: bool = False,
        inputs: int = 1,
        mask: SlotMask | None = None,
    ) -> None:
        super().__init__()
        self.index = index
        self.mask = mask
        self.input_layernorm = shape.norm() if input_norm else nn.Identity()
        self.self_attn = AttentionProjections(shape, inputs * shape.hidden_size, head_norms)
        self.post_attention_layernorm = shape.norm()
        sizes = {"hidden_size": shape.hidden_size, "intermediate_size": shape.intermediate_size}
        self.mlp = LlamaMLP(LlamaConfig(**sizes, num_attention_heads=1, head_dim=shape.head_dim))

    def split(self, state: Tensor, embedding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What attention reads, and the residual."""
        return self.input_layernorm(state), state

    def forward(
        self, x: Tensor, residual: Tensor, cos_sin: CosSin, context: Context, own: Tensor | None = None, ahead: int = 0
    ) -> Tensor:
        """The first slot stands `ahead` positions after its row's, and `own` are the keys up to the last slot's."""
        mixed = self.attend(self.self_attn.queries(x, cos_sin), context, own, ahead)
        state = residual + self.self_attn.o_proj(mixed)
        return state + self.mlp(self.post_attention_layernorm(state))

    def attend(self, queries: Tensor, context: Context, own: Tensor | None, ahead: int) -> Tensor:
        mask = self.mask
        if mask and mask.window:
            own = None if own is None else own[:, :, -mask.window :]
            # A mask takes the first slot to stand one position ahead. With a window of 1 it hides all of memory.
            mask = mask._replace(window=max(1, mask.window + 1 - ahead))
        return context.attend(self.index, queries, own, mask)

    def run_block(self, state: Tensor, cos_sin: CosSin, context: Context) -> Tensor:
        """For slots that attend to memory and to each other."""
        x, residual = self.split(state)
        return self(x, residual, cos_sin, context, own=self.self_attn.keys_values(x, cos_sin), ahead=1)


def layer_list(layers: Sequence[DecoderLayer]) -> Sequence[DecoderLayer]:
    """An `nn.ModuleList`, whose own type does not say what it holds."""
    return cast(Sequence[DecoderLayer], nn.ModuleList(layers))


class DecoderHead(Head):
    """A head whose `fc` fuses its inputs for decoder layers, as in EAGLE and DFlash."""

    fc: nn.Linear
    layers: Sequence[DecoderLayer]
    #: Brings each input of `fc` to unit size, as layers and channels differ by orders of magnitude.
    #: Exports fold it into `fc`.
    input_scale: Tensor

    def _set_shape(self, shape: LayerShape, fc_inputs: int, own_embedding: bool, fc_bias: bool = False) -> None:
        self.shape = shape
        self.rotary = shape.rotary(self.target.context)
        self.fc = nn.Linear(fc_inputs, shape.hidden_size, bias=fc_bias)
        self.register_buffer("input_scale", torch.ones(fc_inputs))
        if own_embedding:
            self.own_embedding = torch.zeros(self.target.vocab_size, shape.hidden_size)

    def _remember_layers(self, state: Tensor, embedding: Tensor | None, context: Context) -> Tensor:
        """Store causal layers' keys and values. Returns the last layer's input, which only drafting rows run."""
        cos_sin = self.rotary(context.positions[:, None])
        for layer in self.layers:
            x, residual = layer.split(state, embedding)
            context.store(layer.index, layer.self_attn.keys_values(x, cos_sin))
            if layer is not self.layers[-1]:
                state = layer(x, residual, cos_sin, context)
        return state

    def _step_layers(self, carry: Carry, embedding: Tensor | None, depth: int, context: Context) -> Carry:
        """One position further. The carry is the state, then each layer's keys and values along the draft."""
        state, *earlier_own = carry
        cos_sin = self.rotary(context.positions[:, None] + depth)
        if depth == 0:
            # `_remember_layers` stored this position's keys, and left only the last layer to run.
            x, residual = self.layers[-1].split(state, embedding)
            return (self.layers[-1](x, residual, cos_sin, context),)
        own_by_layer = []
        for layer in self.layers:
            x, residual = layer.split(state, embedding)
            own = layer.self_attn.keys_values(x, cos_sin)
            if earlier_own:
                own = torch.cat([earlier_own[layer.index], own], dim=2)  # [rows, 2, depth, key heads, head size]
            own_by_layer.append(own)
            state = layer(x, residual, cos_sin, context, own, ahead=depth)
        return (state, *own_by_layer)


class ResidualBlock(nn.Module):
    """Medusa's block, which starts near the identity. With wider `inputs`, its skip connection is a projection."""

    def __init__(self, width: int, inputs: int | None = None) -> None:
        super().__init__()
        self.skip = nn.Linear(inputs, width, bias=False) if inputs else nn.Identity()
        self.linear = nn.Linear(inputs or width, width)
        nn.init.zeros_(self.linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + F.silu(self.linear(x))


def channel_rms(samples: Tensor) -> Tensor:
    """Each channel's root mean square, kept above zero so that it can be divided by."""
    return samples.float().square().mean(0).sqrt().clamp_min(1e-4)


def starting_norm_gain(output: Tensor) -> float:
    """A weight for the final norm that starts the logits small.

    With a weight of 1 they would be large and wrong, and training would spend its first steps shrinking them.
    """
    return STARTING_LOGIT_SIZE / float(output.float().norm(dim=1).mean())
