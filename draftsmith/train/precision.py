"""The arithmetic of a training step's matrix products. Weights and optimizer state are always float32."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.kernel.product import integer_product

_in_integers = ContextVar("in_integers", default=False)


def product(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`left @ right` in the precision in force, added in place to `add_to` if that is given."""
    if _in_integers.get():
        return integer_product(left, right, add_to)
    return left @ right if add_to is None else add_to.add_(left @ right)


class _IntegerLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return integer_product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        x_gradient = integer_product(gradient, weight) if for_x else None
        weight_gradient = integer_product(gradient.T, x) if for_weight else None
        return x_gradient, weight_gradient


def _integer_forward(linear: nn.Linear, x: Tensor) -> Tensor:
    output = _IntegerLinear.apply(x.reshape(-1, x.shape[-1]), linear.weight).view(*x.shape[:-1], linear.out_features)
    return output if linear.bias is None else output + linear.bias


@contextmanager
def computing_in(precision: str, module: nn.Module, device: torch.device) -> Iterator[None]:
    linears = [part for part in module.modules() if type(part) is nn.Linear and precision == "int16"]
    for linear in linears:
        vars(linear)["forward"] = functools.partial(_integer_forward, linear)
    token = _in_integers.set(precision == "int16")
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            yield
    finally:
        _in_integers.reset(token)
        for linear in linears:
            del linear.forward
