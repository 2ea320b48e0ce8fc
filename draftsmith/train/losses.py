"""Distillation losses against the teacher's top-k tokens. Logits exist a piece at a time, and are never widened.

p is the teacher's distribution and q the draft's. Their overlap, the sum of min(p, q), is the chance that rejection
sampling accepts a token drawn from q. The LK losses (arXiv 2602.23881) train for it directly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from draftsmith.train.config import LossConfig
from draftsmith.train.precision import matmul

# How many logits exist at once. A CPU's pieces are small, 8 MB, to stay in its cache.
PIECE_LOGITS = {"cpu": 2**21}
ACCELERATOR_PIECE_LOGITS = 2**27
PIECE_ROWS = 64  # A piece has a multiple of this.
# This floor keeps subnormal numbers, which are very slow on CPUs, out of the gradient's matmuls.
MIN_PROBABILITY = 1e-17


class Teacher(NamedTuple):
    """What the target says that each draft should predict."""

    columns: Tensor  # [rows, top_k + 1]: its likeliest tokens and then the label, as columns of the logits, or -1
    probabilities: Tensor  # [rows, top_k]: its probabilities of those likeliest tokens
    weights: Tensor  # [rows]: the factor on each row's loss


def output_loss(
    states: Tensor, matrix: Tensor, teacher: Teacher, config: LossConfig, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss of the logits `states @ matrix.T + offsets`.

    Returns its weighted sum over the rows, each row's overlap with the teacher, and whether their first choices agree.
    Each piece's gradients are found while its logits are at hand, so that none is stored or recomputed.
    """
    device = states.device.type
    dtype = torch.bfloat16 if torch.is_autocast_enabled(device) else torch.float32
    trains = torch.is_grad_enabled()
    plain_matrix = matrix.detach().to(dtype)
    matrix_gradient = torch.zeros_like(matrix, dtype=torch.float32) if trains and matrix.requires_grad else None
    most_rows = PIECE_LOGITS.get(device, ACCELERATOR_PIECE_LOGITS) // len(matrix)
    rows = max(1, most_rows // PIECE_ROWS) * PIECE_ROWS

    results = []
    state_gradients = []
    teachers = map(Teacher, *(part.split(rows) for part in teacher))
    for piece, piece_teacher in zip(states.detach().to(dtype).split(rows), teachers, strict=True):
        columns = piece_teacher.columns.clamp_min(0)  # token_losses masks those that were -1
        logits = matmul(piece, plain_matrix.T)  # [piece rows, columns]
        is_hit = (logits.gather(1, columns[:, :1])[:, 0] >= logits.amax(-1)) & (piece_teacher.columns[:, 0] >= 0)
        if offsets is not None:
            logits.add_(offsets.to(dtype))
        q, draft_logprobs = _softmax(logits, columns)

        # Autograd handles only the teacher's few columns. The way back through the softmax is written out.
        losses, overlap = token_losses(draft_logprobs.requires_grad_(trains), piece_teacher, config)
        results.append((losses.detach(), overlap, is_hit))
        if trains:
            (columns_gradient,) = torch.autograd.grad(losses.sum(), draft_logprobs)
            logits_gradient = _log_softmax_backward_(q, columns, columns_gradient)
            state_gradients.append(matmul(logits_gradient, plain_matrix))
            if matrix_gradient is not None:
                matmul(logits_gradient.T, piece, add_to=matrix_gradient)

    losses, overlaps, hits = map(torch.cat, zip(*results, strict=True))
    loss = losses.sum()
    if trains:
        loss = loss + _zero_with_gradient(states, torch.cat(state_gradients))
    if matrix_gradient is not None:
        loss = loss + _zero_with_gradient(matrix, matrix_gradient)
    return loss, overlaps, hits


def token_losses(draft_logprobs: Tensor, teacher: Teacher, config: LossConfig) -> tuple[Tensor, Tensor]:
    """Each row's loss and overlap, from the draft's log-probabilities of the teacher's columns."""
    draftable = teacher.columns >= 0  # [rows, top_k + 1]
    log_q = draft_logprobs[:, :-1]  # [rows, top_k]
    p = teacher.probabilities * draftable[:, :-1]
    # The overlap uses the teacher's true probabilities; renormalising them would overstate acceptance.
    overlap = torch.minimum(p, log_q.exp()).sum(-1)
    renormalised_p = p / p.sum(-1, keepdim=True).clamp_min(1e-20)
    cross_entropy = -(renormalised_p * log_q).sum(-1)

    loss = config.soft * cross_entropy
    label_logprob = draft_logprobs[:, -1]
    loss = loss - config.hard * label_logprob * draftable[:, -1]
    loss = loss + config.tv * (1 - overlap)  # total variation
    if config.lk_log:
        # Summed in log space, where an overlap too small for float32 still has a gradient.
        log_overlap = torch.minimum(p.clamp_min(1e-30).log(), log_q).logsumexp(-1)
        loss = loss - config.lk_log * log_overlap
    if config.lk_hybrid:
        # KL leads while the overlap is small, as total variation has little gradient there.
        entropy = torch.special.entr(renormalised_p).sum(-1)
        kl = cross_entropy - entropy
        kl_share = (-config.lk_eta * overlap.detach()).exp()
        loss = loss + config.lk_hybrid * (kl_share * kl + (1 - kl_share) * (1 - overlap))
    # A row whose likeliest token cannot be drafted would teach a wrong one.
    return loss * draftable[:, 0] * teacher.weights, overlap.detach()


def _zero_with_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    """A term that is 0, and whose gradient with respect to `tensor` is `gradient`."""
    product = tensor.float().flatten().dot(gradient.float().flatten())
    return product - product.detach()


def _softmax(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities in the precision of the logits, and the log-probabilities of `columns` in float32."""
    with torch.autocast(logits.device.type, enabled=False):  # which would widen the result
        q = logits.softmax(-1)
    # The kernel sums in float32, and the largest probability gives that sum away.
    log_sum = logits.amax(-1, keepdim=True).float() - q.amax(-1, keepdim=True).float().log()
    return q, logits.gather(1, columns).float() - log_sum


def _log_softmax_backward_(q: Tensor, columns: Tensor, columns_gradient: Tensor) -> Tensor:
    """The gradient of the logits, g - q * sum(g), for a gradient g that is zero outside `columns`. It replaces `q`."""
    if q.is_cpu:
        q.clamp_min_(MIN_PROBABILITY)
    gradient = q.mul_(-columns_gradient.sum(-1, keepdim=True).to(q.dtype))
    return gradient.scatter_add_(1, columns, columns_gradient.to(q.dtype))
