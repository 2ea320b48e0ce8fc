"""A layer's fused operators: its projections of one input as one product, and the small functions between products.

torch.compile turns each of those into one kernel. They hold no weights and no cache, so all layers share them, and
only the number of rows varies.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.kernel.linear import FrozenLinear, fuse
from draftsmith.target.spec import is_wrapped

Result = TypeVar("Result")


def is_plain(linear: nn.Module) -> bool:
    """Whether its weight is an ordinary tensor, which can be copied and joined."""
    weight = getattr(linear, "weight", None) if type(linear) is nn.Linear else None
    # compressed-tensors keeps the class, but replaces the weight or the forward pass.
    if weight is None or hasattr(linear, "quantization_scheme"):
        return False
    return not is_wrapped(weight) and weight.dtype.itemsize > 1


def fuse_in_place(*linears: nn.Linear) -> Callable[[Tensor], Tensor]:
    """The model keeps views of the fused matrix, so it is not held twice. Others' quantised layers run one by one."""
    kind = type(linears[0])
    if len(linears) > 1 and hasattr(kind, "join_projections") and all(type(linear) is kind for linear in linears):
        return kind.join_projections(linears)
    if not all(map(is_plain, linears)):
        return linears[0] if len(linears) == 1 else lambda x: torch.cat([linear(x) for linear in linears], dim=-1)
    weight, bias = fuse(*linears)
    views = weight.split([linear.out_features for linear in linears])
    for linear, view in zip(linears, views, strict=True):
        linear.weight.data = view
    return FrozenLinear(weight, bias)


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """It rounds where transformers does: before a weight in half precision, and after one in float32."""
    x_float = x.float()
    normed = x_float * torch.rsqrt(x_float.square().mean(-1, keepdim=True) + epsilon)
    if weight is not None:
        normed = weight * normed.to(weight.dtype)
    return normed.to(x.dtype)


def add_and_norm(state: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The residual stream with `update` added, and its RMSNorm."""
    state = state + update
    return state, rms_norm(state, weight, epsilon)


def rotate(heads: Tensor, cos_sin: Tensor, rotated_heads: int, norms: Tensor | None, epsilon: float) -> Tensor:
    """Apply RoPE to the first `rotated_heads` of `heads` `[rows, heads, head size]`: the queries and keys.

    `cos_sin` is `[rows, 2, size]`, for that many leading channels. `norms` are the weights of a QK-norm,
    `[rotated heads, head size]`.
    """
    queries_and_keys = heads[:, :rotated_heads]
    values = heads[:, rotated_heads:]
    if norms is not None:
        queries_and_keys = rms_norm(queries_and_keys, norms, epsilon)
    cos = cos_sin[:, :1]
    sin = cos_sin[:, 1:]
    size = cos_sin.shape[2]
    turning = queries_and_keys[..., :size]
    first_half, second_half = turning.chunk(2, dim=-1)
    rotated = turning * cos + torch.cat([-second_half, first_half], dim=-1) * sin
    if size < heads.shape[2]:
        rotated = torch.cat([rotated, queries_and_keys[..., size:]], dim=-1)
    return torch.cat([rotated, values], dim=1)


def swiglu(gate_up: Tensor) -> Tensor:
    """The MLP's activation, from the outputs of its gate and up projections side by side."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def geglu(gate_up: Tensor) -> Tensor:
    """The same for Gemma."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * up


class Operators:
    """The operators, compiled if that is asked for. A missing compiler, Triton or header shows at the first call."""

    def __init__(self, compiled: bool) -> None:
        def prepared(function: Callable[..., Result]) -> Callable[..., Result]:
            return torch.compile(function, fullgraph=True) if compiled else function

        self.norm = prepared(rms_norm)
        self.add_and_norm = prepared(add_and_norm)
        self.rotate = prepared(rotate)
        self.swiglu = prepared(swiglu)
        self.geglu = prepared(geglu)
