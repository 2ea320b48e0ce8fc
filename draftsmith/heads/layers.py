"""Layers that heads share. Their tensors carry the names that serving engines expect."""

from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from draftsmith.errors import UserError, require_choice
from draftsmith.heads.base import Carry
from draftsmith.heads.context import Context
from draftsmith.target.spec import TargetSpec

Turn = tuple[Tensor, Tensor]


@dataclass
class Shape:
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
    def like(cls, target: TargetSpec, changes: dict[str, Any] | None) -> "Shape":
        """The target's sizes, but for `changes`."""
        names = [field.name for field in fields(cls)]
        for name in changes or {}:
            require_choice("head.shape: the key", name, names[1:])
        shape = cls(**{name: getattr(target, name, None) for name in names} | (changes or {}))  # type: ignore[arg-type]
        if shape.num_heads % shape.num_kv_heads or shape.head_dim % 2:
            raise UserError("head.shape needs an even head_dim, and num_heads a multiple of num_kv_heads.")
        return shape

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return {"rope_type": "default", **(self.rope_scaling or {}), "rope_theta": self.rope_theta}

    def norm(self, copies: int = 1) -> nn.RMSNorm:
        return nn.RMSNorm(copies * self.hidden_size, self.norm_eps)


class Rotary:
    """Not a module, so that casting a head to half precision leaves the frequencies exact."""

    def __init__(self, shape: Shape, context: int) -> None:
        sizes = {"head_dim": shape.head_dim, "max_position_embeddings": context}
        with torch.device("cpu"):
            rotary = LlamaRotaryEmbedding(LlamaConfig(rope_parameters=shape.rope_parameters, **sizes))
        self.frequencies, self.scale = torch.cat([-rotary.inv_freq, rotary.inv_freq]), rotary.attention_scaling

    def __call__(self, positions: Tensor) -> Turn:
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[..., None, None] * self.frequencies
        return (
            (angles.cos(), angles.sin()) if self.scale == 1 else (angles.cos() * self.scale, angles.sin() * self.scale)
        )


def _rotate(x: Tensor, turn: Turn) -> Tensor:
    return torch.addcmul(x * turn[0], x.roll(x.shape[-1] // 2, -1), turn[1]).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape, inputs: int, head_norms: bool) -> None:
        super().__init__()
        self.size = size = shape.head_dim
        self.q_proj = nn.Linear(inputs, shape.num_heads * size, bias=False)
        self.k_proj = nn.Linear(inputs, shape.num_kv_heads * size, bias=False)
        self.v_proj = nn.Linear(inputs, shape.num_kv_heads * size, bias=False)
        self.o_proj = nn.Linear(shape.num_heads * size, shape.hidden_size, bias=False)
        self.q_norm, self.k_norm = (nn.RMSNorm(size, shape.norm_eps) if head_norms else nn.Identity() for _ in "qk")

    def queries(self, x: Tensor, turn: Turn) -> Tensor:
        return _rotate(self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.size))), turn)

    def keys_values(self, x: Tensor, turn: Turn) -> Tensor:
        keys, values = self.k_proj(x).unflatten(-1, (-1, self.size)), self.v_proj(x).unflatten(-1, (-1, self.size))
        return torch.stack([_rotate(self.k_norm(keys), turn).to(values.dtype), values], dim=1)


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(shape.hidden_size, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, shape.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    """A Llama layer on states `[rows, slots, width]`."""

    def __init__(
        self, shape: Shape, index: int, input_norm: bool = True, head_norms: bool = False, inputs: int = 1
    ) -> None:
        super().__init__()
        self.index = index
        self.input_layernorm = shape.norm() if input_norm else nn.Identity()
        self.self_attn = Attention(shape, inputs * shape.hidden_size, head_norms)
        self.post_attention_layernorm = shape.norm()
        self.mlp = Mlp(shape)

    def split(self, state: Tensor, embedding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What attention reads, and the residual."""
        return self.input_layernorm(state), state

    def forward(self, x: Tensor, residual: Tensor, turn: Turn, context: Context, own: Tensor | None = None) -> Tensor:
        state = residual + self.self_attn.o_proj(context.attend(self.index, self.self_attn.queries(x, turn), own))
        return state + self.mlp(self.post_attention_layernorm(state))


def remember_through(layers: Any, rotary: Rotary, state: Tensor, embedding: Tensor | None, context: Context) -> Tensor:
    """Store causal layers' keys and values. Returns the last layer's input, as only drafting rows need to run it."""
    turn = rotary(context.positions[:, None])
    for layer in layers:
        x, residual = layer.split(state, embedding)
        context.store(layer.index, layer.self_attn.keys_values(x, turn))
        if layer is not layers[-1]:
            state = layer(x, residual, turn, context)
    return state


def step_through(
    layers: Any, rotary: Rotary, carry: Carry, embedding: Tensor | None, depth: int, context: Context
) -> Carry:
    """One position further. The carry is the state, then each layer's keys and values along the draft."""
    (state, *earlier), turn = carry, rotary(context.positions[:, None] + depth)
    if depth == 0:
        return (layers[-1](*layers[-1].split(state, embedding), turn, context),)
    owned = []
    for layer in layers:
        x, residual = layer.split(state, embedding)
        own = layer.self_attn.keys_values(x, turn)
        owned.append(torch.cat([earlier[layer.index], own], dim=2) if earlier else own)
        state = layer(x, residual, turn, context, owned[-1])
    return (state, *owned)


class ResidualBlock(nn.Module):
    """Medusa's block, which starts near the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        nn.init.zeros_(self.linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.silu(self.linear(x))


def typical_size(samples: Tensor) -> Tensor:
    """Each channel's root mean square."""
    return samples.float().square().mean(0).sqrt().clamp_min(1e-4)


def modest_gain(output: Tensor) -> float:
    """A weight for the last norm that starts the logits small. Confident nonsense is slow to unlearn."""
    return 1.5 / float(output.float().norm(dim=1).mean())
