"""Muon for hidden matrices, AdamW for the rest."""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, distribute_tensor

from draftsmith.heads.base import Head, hidden_linears
from draftsmith.kernel.matmul import integer_matmul
from draftsmith.train.config import ResolvedTrainConfig

# Each iteration maps a singular value s to a s + b s^3 + c s^5. These are Muon's own (a, b, c).
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 4  # one fewer than is usual, thanks to the tighter start in `orthogonalise`
#: A matrix is orthogonalised in blocks of up to this many rows. That learns as fast as the whole matrix at once, whose
#: cost grows with its width and, at 2,048, is several times that of a CPU's step.
MOST_BLOCK_ROWS = 192
FEWEST_BLOCK_ROWS = 32
MUON_MOMENTUM = 0.9
# The root mean square of a typical AdamW update. Muon's is scaled to match, so that one learning rate suits both
# (Liu et al., "Muon is Scalable for LLM Training", arXiv 2502.16982).
ADAMW_UPDATE_RMS = 0.2
ADAMW_BETAS = (0.9, 0.95)
MIN_NORM = 1e-12  # a gradient may be all zeros


def whole(tensor: Tensor) -> Tensor:
    """A tensor that FSDP may have sharded, in one piece. Every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """A whole tensor on the parameter's device, and sharded as that is. Scalars, such as step counts, stay whole."""
    tensor = tensor.to(parameter.device)
    if isinstance(parameter, DTensor) and tensor.ndim > 0:
        # Every process holds the same tensor, so each cuts out its shard and nothing is sent.
        return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return tensor


def block_rows(rows: int) -> int:
    """The height of the equal blocks that so many rows are cut into."""
    heights = range(MOST_BLOCK_ROWS, FEWEST_BLOCK_ROWS - 1, -1)
    return next((height for height in heights if rows % height == 0), rows)


def orthogonalise(matrix: Tensor, precision: str) -> Tensor:
    """Bring each block's larger singular values near 1 by Newton-Schulz iteration (arXiv 2409.20325)."""
    x = matrix.unflatten(0, (-1, block_rows(len(matrix))))  # [blocks, rows, columns]
    # With the shorter side first, the Gram matrix is the smaller one.
    tall = x.shape[1] > x.shape[2]
    x = x.mT if tall else x  # [blocks, short, long]
    x = x / _norms(x)
    x = x.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    multiply = _integer_matmuls if precision == "int16" else torch.bmm
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS

    for iteration in range(NEWTON_SCHULZ_ITERATIONS):
        gram = multiply(x, x.mT)  # [blocks, short, short]
        if iteration == 0:
            # The Gram matrix's norm bounds the largest singular value more tightly than x's, so fewer iterations do.
            squared_bound = _norms(gram)
            x /= squared_bound.sqrt()
            gram /= squared_bound
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        x = multiply(polynomial, x)  # (a I + b G + c G G) X
    return (x.mT if tall else x).flatten(0, 1)


def _norms(blocks: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(blocks, keepdim=True).clamp_min(MIN_NORM)


def _integer_matmuls(left: Tensor, right: Tensor) -> Tensor:
    return torch.stack([integer_matmul(*factors) for factors in zip(left, right, strict=True)])


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalised (Jordan et al., https://kellerjordan.github.io/posts/muon/).

    torch's own Muon always works in bfloat16, which many CPUs only emulate. This one follows `train.precision`.
    """

    def __init__(self, parameters: list[Tensor], lr: float, weight_decay: float, precision: str) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        updates = [whole(self._nesterov(parameter)) for parameter in parameters]
        # All processes hold the same updates, so each works on its share and sends that to the others.
        processes = distributed.get_world_size() if distributed.is_initialized() else 1
        rank = distributed.get_rank() if processes > 1 else 0
        for update in updates[rank::processes]:
            update.copy_(orthogonalise(update, self.precision))
        for index, (parameter, update) in enumerate(zip(parameters, updates, strict=True)):
            if processes > 1:
                distributed.broadcast(update, src=index % processes)
            # An orthogonal block has a root mean square of 1 / sqrt(its longer side).
            rows, columns = parameter.shape
            step_size = group["lr"] * ADAMW_UPDATE_RMS * max(block_rows(rows), columns) ** 0.5
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(placed_like(update, parameter), alpha=step_size)

    def _nesterov(self, parameter: Any) -> Tensor:
        """It takes the gradient's place, which spares memory."""
        state = self.state[parameter]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(parameter)
        state["momentum"].lerp_(parameter.grad, 1 - MUON_MOMENTUM)
        return parameter.grad.lerp_(state["momentum"], MUON_MOMENTUM)


def output_matrices(head: Head) -> list[Tensor]:
    """Those that start as the target's."""
    return list(dict.fromkeys(head.readout(depth)[0].weight for depth in range(head.trained_depth)))


def build_optimizers(head: Head, config: ResolvedTrainConfig) -> list[torch.optim.Optimizer]:
    """AdamW, and after it Muon if that is chosen and has a matrix to train."""
    weights: list[Tensor] = [linear.weight for linear in hidden_linears(head).values() if config.optimizer == "muon"]
    muon_matrices = [weight for weight in weights if weight.requires_grad and min(weight.shape) > 1]
    outputs = [matrix for matrix in output_matrices(head) if matrix.requires_grad]
    taken = {id(matrix) for matrix in (*muon_matrices, *outputs)}
    others = [parameter for parameter in head.parameters() if parameter.requires_grad and id(parameter) not in taken]
    groups = [
        {"params": [parameter for parameter in others if parameter.ndim > 1], "weight_decay": config.weight_decay},
        # Norm scales and biases do not decay.
        {"params": [parameter for parameter in others if parameter.ndim <= 1], "weight_decay": 0.0},
        {"params": outputs, "weight_decay": config.weight_decay, "lr_factor": config.output_lr_factor},
    ]
    adamw = torch.optim.AdamW(groups, config.lr, betas=ADAMW_BETAS, fused=not config.fsdp)
    return [adamw, Muon(muon_matrices, config.lr, config.weight_decay, config.precision)] if muon_matrices else [adamw]
