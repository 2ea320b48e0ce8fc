"""Losses against a teacher's likeliest tokens, computed without holding all logits at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftsmith.train.config import LossConfig
from draftsmith.train.precision import product

PIECE_LOGITS = {"cpu": 2**21}
ACCELERATOR_PIECE_LOGITS = 2**27


@dataclass
class Teacher:
    """`columns` are the teacher's likeliest tokens and then the label, as rows of the output matrix, or -1."""

    columns: Tensor
    probabilities: Tensor

    def rows(self, piece: slice) -> "Teacher":
        return Teacher(self.columns[piece], self.probabilities[piece])


def token_losses(draft: Tensor, teacher: Teacher, config: LossConfig) -> tuple[Tensor, Tensor]:
    """Each row's loss and overlap, from the draft's log-probabilities of the teacher's columns."""
    known, log_q = teacher.columns >= 0, draft[:, :-1]
    # The overlap uses the teacher's true probabilities; renormalising them would overstate acceptance.
    true = teacher.probabilities * known[:, :-1]
    overlap = torch.minimum(true, log_q.exp()).sum(-1)
    renormalised = true / true.sum(-1, keepdim=True).clamp_min(1e-20)
    soft = -(renormalised * log_q).sum(-1)
    loss = config.soft * soft - config.hard * draft[:, -1] * known[:, -1] + config.tv * (1 - overlap)
    if config.lk_log:
        log_overlap = torch.minimum(true.clamp_min(1e-30).log(), log_q).logsumexp(-1)
        loss = loss - config.lk_log * log_overlap
    if config.lk_hybrid:
        divergence, share = soft - torch.special.entr(renormalised).sum(-1), (-config.lk_eta * overlap.detach()).exp()
        loss = loss + config.lk_hybrid * (share * divergence + (1 - share) * (1 - overlap))
    # A row whose likeliest token cannot be drafted would teach a wrong one.
    return loss * known[:, 0], overlap.detach()


class _PiecewiseLoss(torch.autograd.Function):
    """Finds the gradients of each piece while its logits are at hand, so that none is stored or recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        matrix: Tensor,
        teacher: Teacher,
        config: LossConfig,
        offsets: Tensor | None,
        learn: bool,
    ) -> Any:
        size = max(1, PIECE_LOGITS.get(states.device.type, ACCELERATOR_PIECE_LOGITS) // len(matrix))
        states_gradient = torch.zeros_like(states)
        matrix_gradient = torch.zeros_like(matrix) if learn and ctx.needs_input_grad[1] else None
        total, overlaps, hits = states.new_zeros((), dtype=torch.float32), [], []
        for start in range(0, len(states), max(size, 64)):
            piece = slice(start, start + max(size, 64))
            part, logits = teacher.rows(piece), product(states[piece], matrix.T).float()
            columns = part.columns.clamp_min(0)
            hits.append((logits.gather(1, columns[:, :1])[:, 0] >= logits.amax(-1)) & (part.columns[:, 0] >= 0))
            log_q = (logits if offsets is None else logits.add_(offsets)).log_softmax(-1)
            with torch.enable_grad():
                draft = log_q.gather(1, columns).requires_grad_()
                losses, overlap = token_losses(draft, part, config)
                (slope,) = torch.autograd.grad(losses.sum(), draft)
            total += losses.sum()
            overlaps.append(overlap)
            if learn:
                # The floor keeps subnormal numbers, which are very slow on CPUs, out of the products.
                gradient = (
                    log_q.clamp_min_(-40).exp_().mul_(-slope.sum(-1, keepdim=True)).scatter_add_(1, columns, slope)
                )
                states_gradient[piece] = product(gradient, matrix)
                if matrix_gradient is not None:
                    product(gradient.T, states[piece], add_to=matrix_gradient)
        ctx.gradients = states_gradient, matrix_gradient
        results = torch.cat(overlaps), torch.cat(hits)
        ctx.mark_non_differentiable(*results)
        return total, *results

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *unused: Tensor) -> Any:
        return *(None if gradient is None else gradient * scale for gradient in ctx.gradients), None, None, None, None


def output_loss(
    states: Tensor, matrix: Tensor, teacher: Teacher, config: LossConfig, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss of the logits, each row's overlap with the teacher, and if their first choices agree."""
    return _PiecewiseLoss.apply(states.float(), matrix.float(), teacher, config, offsets, torch.is_grad_enabled())
