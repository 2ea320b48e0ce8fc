"""Muon for hidden matrices, AdamW for the rest, and the schedule."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from draftsmith.heads.base import Head, readouts_of
from draftsmith.kernel.product import integer_product
from draftsmith.train.config import TrainConfig

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 4
MOMENTUM = 0.9


def whole(tensor: Tensor) -> Tensor:
    """A tensor that FSDP may have sharded, in one piece. Every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    tensor = tensor.to(parameter.device)
    if isinstance(parameter, DTensor) and tensor.ndim:
        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor


def orthogonalise(matrix: Tensor, precision: str) -> Tensor:
    """Bring the larger singular values near 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / matrix.norm().clamp_min(1e-12)
    x, (a, b, c) = x.to(torch.bfloat16 if precision == "bfloat16" else torch.float32), NEWTON_SCHULZ
    integers = precision == "int16"
    for iteration in range(ITERATIONS):
        gram = integer_product(x, x.T) if integers else x @ x.T
        if iteration == 0:
            # This is a tighter bound on the largest singular value, so fewer iterations will do.
            bound = gram.norm().clamp_min(1e-12)
            x, gram = x / bound.sqrt(), gram / bound
        if integers:
            x = integer_product(integer_product(gram, gram).mul_(c).add_(gram, alpha=b), x).add_(x, alpha=a)
        else:
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x).to(matrix.dtype)


class Muon(torch.optim.Optimizer):
    """torch's own Muon always works in bfloat16, which many CPUs only emulate."""

    def __init__(self, parameters: list[Tensor], lr: float, weight_decay: float, precision: str) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                momentum.lerp_(parameter.grad, 1 - MOMENTUM)
                update = orthogonalise(whole(parameter.grad.lerp(momentum, MOMENTUM)), self.precision)
                # The scale gives the update the size of AdamW's, so one learning rate suits both.
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(placed_like(update, parameter), alpha=group["lr"] * 0.2 * max(parameter.shape) ** 0.5)


def build_optimizers(head: Head, config: TrainConfig) -> list[torch.optim.Optimizer]:
    assert config.lr is not None
    readouts = readouts_of(head)
    hidden = [module.weight for module in head.modules() if isinstance(module, nn.Linear) and module not in readouts]
    matrices = [w for w in hidden if config.optimizer == "muon" and w.requires_grad and min(w.shape) > 1]
    others = [p for p in head.parameters() if p.requires_grad and not any(p is matrix for matrix in matrices)]
    groups = [
        {"params": [p for p in others if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
    ]
    adam = torch.optim.AdamW(groups, config.lr, betas=(0.9, 0.95), fused=not config.fsdp)
    return [adam, *([Muon(matrices, config.lr, config.weight_decay, config.precision)] if matrices else [])]


def set_learning_rates(optimizers: list[torch.optim.Optimizer], progress: float, step: int, warmup: float) -> float:
    """A short rise, then a straight fall to zero at the end of the budget. Returns the rate."""
    rise = max(progress / warmup, (step + 1) / 100) if warmup else 1.0
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * min(1.0, rise) * (1 - progress)
    return group["lr"]
