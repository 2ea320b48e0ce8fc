"""The arithmetic of a training step's matmuls. Weights and optimizer state are always float32."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.kernel.matmul import integer_matmul

_in_integers = ContextVar("in_integers", default=False)


@contextmanager
def computing_in(precision: str, module: nn.Module, device: torch.device) -> Iterator[None]:
    """Within this, the module's linear layers and `matmul` multiply in float32, bfloat16 or int16."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"))
        stack.callback(_in_integers.reset, _in_integers.set(precision == "int16"))
        if precision == "int16":
            for linear in module.modules():
                if type(linear) is nn.Linear:  # A subclass may compute something else, and is left alone.
                    # An attribute of the instance hides the class's method until it is deleted.
                    vars(linear)["forward"] = functools.partial(_integer_forward, linear)
                    stack.callback(delattr, linear, "forward")
        yield


def matmul(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`left @ right` in the precision in force, added in place to `add_to` if that is given."""
    if _in_integers.get():
        return integer_matmul(left, right, add_to)
    return left @ right if add_to is None else add_to.add_(left @ right)


def _integer_forward(linear: nn.Linear, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])  # [..., inputs] -> [rows, inputs]
    output = _IntegerLinear.apply(rows, linear.weight).view(*x.shape[:-1], linear.out_features)
    return output if linear.bias is None else output + linear.bias


class _IntegerLinear(torch.autograd.Function):
    """`x @ weight.T`, with the backward pass's two matmuls in integers too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return integer_matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_needs_gradient, weight_needs_gradient = ctx.needs_input_grad
        x_gradient = integer_matmul(gradient, weight) if x_needs_gradient else None
        weight_gradient = integer_matmul(gradient.T, x) if weight_needs_gradient else None
        return x_gradient, weight_gradient
