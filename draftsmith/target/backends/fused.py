"""The small operators between a layer's products, as functions that torch.compile turns into one kernel each.

They hold no weights and no cache, so all layers share them, and only the number of rows varies.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.fallback import FastPath

Result = TypeVar("Result")


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """It rounds where transformers' Llama does: after the norm in float32, and before the weight."""
    x_float = x.float()
    normed = x_float * torch.rsqrt(x_float.square().mean(-1, keepdim=True) + epsilon)
    return weight * normed.to(x.dtype)


def add_and_norm(state: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The residual stream with `update` added, and its RMSNorm."""
    state = state + update
    return state, _rms_norm(state, weight, epsilon)


def rotate(qkv: Tensor, cos_sin: Tensor, rotated_heads: int, norms: Tensor | None, epsilon: float) -> Tensor:
    """Split the rows of `qkv` into heads, and apply RoPE to the first `rotated_heads`: the queries and keys.

    `cos_sin` is `[rows, 2, head size]`. `norms` are the weights of Qwen3's QK-norm, `[rotated heads, head size]`.
    """
    heads = qkv.unflatten(1, (-1, cos_sin.shape[2]))  # [rows, query + key + value heads, head size]
    queries_and_keys = heads[:, :rotated_heads]
    values = heads[:, rotated_heads:]
    if norms is not None:
        queries_and_keys = _rms_norm(queries_and_keys, norms, epsilon)
    cos = cos_sin[:, :1]
    sin = cos_sin[:, 1:]
    first_half, second_half = queries_and_keys.chunk(2, dim=-1)
    rotated = queries_and_keys * cos + torch.cat([-second_half, first_half], dim=-1) * sin
    return torch.cat([rotated, values], dim=1)


def swiglu(gate_up: Tensor) -> Tensor:
    """The MLP's activation, from the outputs of its gate and up projections side by side."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class Operators:
    """The three operators, compiled if that is asked for and for as long as it works."""

    def __init__(self, compiled: bool) -> None:
        self._compilation = FastPath("Running without torch.compile, which failed", working=compiled)
        self.add_and_norm = self._compile(add_and_norm)
        self.rotate = self._compile(rotate)
        self.swiglu = self._compile(swiglu)

    @property
    def compiled(self) -> bool:
        return self._compilation.working

    def _compile(self, function: Callable[..., Result]) -> Callable[..., Result]:
        if not self.compiled:
            return function
        # Compiling happens at the first call, so that is where a missing compiler, Triton or header shows.
        return self._compilation.guard(torch.compile(function, fullgraph=True), function)
