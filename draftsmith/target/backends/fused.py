"""The small operators between a layer's products, as functions that torch.compile turns into one kernel each.

They hold no weights and no cache, so all layers share them, and only the number of rows varies.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.errors import first_line
from draftsmith.terminal import log


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def add_and_norm(x: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    x = x + update
    return x, _norm(x, weight, epsilon)


def rotate(qkv: Tensor, turn: Tensor, turned: int, norms: Tensor | None, epsilon: float) -> Tensor:
    """Split rows into heads, and rotate the first `turned`. `turn` is `[rows, 2, head size]`: cosines and sines."""
    heads = qkv.unflatten(1, (-1, turn.shape[2]))
    x = heads[:, :turned] if norms is None else _norm(heads[:, :turned], norms, epsilon)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([x * turn[:, :1] + torch.cat([-second, first], dim=-1) * turn[:, 1:], heads[:, turned:]], dim=1)


def gate(gate_up: Tensor) -> Tensor:
    opening, up = gate_up.chunk(2, dim=-1)
    return F.silu(opening) * up


class Operators:
    def __init__(self, compiled: bool) -> None:
        self.compiled = compiled
        self.add_and_norm, self.rotate = self._compile(add_and_norm), self._compile(rotate)
        self.gate = self._compile(gate)

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.compiled:
            return function
        fused = torch.compile(function, fullgraph=True)

        def call(*arguments: Any) -> Any:
            if self.compiled:
                try:
                    return fused(*arguments)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # A missing compiler, Triton or header each fails in its own way.
                    log.warning("Running without torch.compile, which failed (%s).", first_line(error))
                    self.compiled = False
            return function(*arguments)

        return call
