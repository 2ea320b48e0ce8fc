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


@contextmanager
def computing_in(precision: str, module: nn.Module, device: torch.device) -> Iterator[None]:
    """Within this, the module's linear layers and `product` multiply in float32, bfloat16 or int16."""
    if precision == "int16":
        with _integer_products(module), torch.autocast(device.type, enabled=False):
            yield
    else:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            yield


def product(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`left @ right` in the precision in force, added in place to `add_to` if that is given."""
    if _in_integers.get():
        return integer_product(left, right, add_to)
    if add_to is None:
        return left @ right
    return add_to.add_(left @ right)


@contextmanager
def _integer_products(module: nn.Module) -> Iterator[None]:
    """What autocast does for bfloat16, done for the CPU kernel's 16-bit integers."""
    # A subclass of Linear may compute something else, and is left alone.
    linears = [part for part in module.modules() if type(part) is nn.Linear]
    for linear in linears:
        # An attribute of the instance hides the class's method until it is deleted.
        vars(linear)["forward"] = functools.partial(_integer_forward, linear)
    reset_token = _in_integers.set(True)
    try:
        yield
    finally:
        _in_integers.reset(reset_token)
        for linear in linears:
            del linear.forward


def _integer_forward(linear: nn.Linear, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])  # [..., inputs] -> [rows, inputs]
    output = _IntegerLinear.apply(rows, linear.weight)
    output = output.view(*x.shape[:-1], linear.out_features)  # [rows, outputs] -> [..., outputs]
    return output if linear.bias is None else output + linear.bias


class _IntegerLinear(torch.autograd.Function):
    """`x @ weight.T`, with the backward pass's two products in integers too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return integer_product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_needs_gradient, weight_needs_gradient = ctx.needs_input_grad
        x_gradient = integer_product(gradient, weight) if x_needs_gradient else None
        weight_gradient = integer_product(gradient.T, x) if weight_needs_gradient else None
        return x_gradient, weight_gradient
