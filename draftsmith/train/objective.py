"""A head's training pass: the same steps as in drafting, for all positions of a pack at once."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.errors import UserError
from draftsmith.heads.base import Carry, Head, readouts_of
from draftsmith.heads.context import Memory, PackedContext
from draftsmith.train.batches import Batch, Level
from draftsmith.train.config import LossConfig
from draftsmith.train.losses import Teacher, output_loss
from draftsmith.train.softmax import Softmax


def unroll(head: Head, batch: Batch) -> Iterator[tuple[Level, Tensor]]:
    """Each level with its states."""
    memory: Memory = {}
    carry: Carry = ()
    summary = head.remember(
        batch.features, batch.roots, PackedContext(memory, batch.positions, batch.lengths, batch.lengths)
    )
    for depth, level in enumerate(batch.levels):
        context = PackedContext(memory, batch.positions[level.rows], batch.lengths, level.counts)
        tokens = batch.roots[(level.rows + depth).clamp_max(len(batch.roots) - 1)]
        if depth == 0:
            carry = head.begin(summary.index_select(0, level.rows), tokens, context)
        else:
            carry = tuple(part.index_select(0, level.kept) for part in carry)
        state, carry = head.step(carry, tokens, depth, context)
        yield level, state


class Objective(nn.Module):
    """Holds the loss as well as the head, so that DDP and FSDP see every use of a parameter."""

    def __init__(self, head: Head, config: LossConfig) -> None:
        super().__init__()
        self.head, self.config = head, config
        if any(linear.bias is not None for linear in readouts_of(head)):
            raise UserError("A head's readout must have no bias. Build it with bias=False.")

    def forward(self, batch: Batch, softmax: Softmax | None = None) -> tuple[Tensor, Tensor]:
        """The weighted sum of losses, and for each depth its weight, rows and correct first guesses."""
        head, config = self.head, self.config
        taught = head.vocabulary[softmax.rows[: softmax.certain]] if softmax else head.vocabulary
        column = taught.new_full((head.target.vocab_size,), -1)
        column[taught] = torch.arange(len(taught), device=taught.device)
        matrices: dict[tuple[nn.Module, ...], Tensor] = {}
        total, tallies = batch.features.new_zeros(()), []
        for depth, (level, state) in enumerate(unroll(head, batch)):
            if (readout := tuple(head.readout(depth))) not in matrices:
                parts = [part.weight.index_select(0, softmax.rows) if softmax else part.weight for part in readout]
                matrices[readout] = torch.cat([part.float() for part in parts], dim=1) if parts[1:] else parts[0]
            at = (level.rows + depth + 1).clamp_max(len(batch.roots) - 1)
            columns = column[torch.cat([batch.teacher_ids[at], batch.roots[at, None]], dim=1)]
            teacher = Teacher(columns, (batch.teacher_logprobs[at] / config.temperature).softmax(-1))
            loss, overlap, hits = output_loss(
                state, matrices[readout], teacher, config, softmax.offsets if softmax else None
            )
            if config.features:
                final = batch.final[at].float()
                if state.shape[1] < final.shape[1]:
                    raise UserError(
                        "train.loss.features needs a head whose state is as wide as the target's. Set it to 0."
                    )
                distance = F.smooth_l1_loss(state[:, : final.shape[1]].float(), final, reduction="none")
                loss = loss + config.features * distance.mean(-1).sum()
            if (confidence := head.confidence(state)) is not None:
                surprise = F.binary_cross_entropy_with_logits(confidence.float(), overlap.clamp(0, 1), reduction="sum")
                loss = loss + config.confidence * surprise
            weight = level.weight * config.weight_at(depth)
            total = total + weight * loss
            rows = total.new_tensor([weight * len(hits), level.weight * len(hits)])
            tallies.append(torch.cat([rows, level.weight * hits.sum()[None]]))
        return total, torch.stack(tallies, dim=1)
