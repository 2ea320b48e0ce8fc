"""Training-time test: a head takes the same steps as in drafting, for all positions of a pack at once."""

from collections.abc import Callable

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


def unroll(head: Head, batch: Batch) -> list[Tensor]:
    """For each level, the head's states, `[drafts, state width]`.

    Deeper steps read the document's true tokens (teacher forcing), and the head's own carry from the step before.
    """
    memory: Memory = {}
    all_rows = PackedContext(memory, batch.positions, batch.lengths, batch.lengths, batch.starts, batch.skips)
    summary = head.remember(batch.features.float(), batch.roots, all_rows)
    carry: Carry = ()
    states = []
    for depth, level in enumerate(batch.levels):
        positions, starts, skips = (part[level.rows] for part in (batch.positions, batch.starts, batch.skips))
        context = PackedContext(memory, positions, batch.lengths, level.counts, starts, skips)
        tokens = batch.roots[_rows_ahead(batch, level, depth)]
        if depth == 0:
            carry = head.begin(summary.index_select(0, level.rows), tokens, context)
        else:
            carry = tuple(part.index_select(0, level.kept) for part in carry)
        state, carry = head.step(carry, tokens, depth, context)
        states.append(state)
    return states


class Objective(nn.Module):
    """Holds the loss as well as the head, so that DDP and FSDP see every use of a parameter."""

    def __init__(self, head: Head, config: LossConfig) -> None:
        super().__init__()
        self.head = head
        self.config = config
        #: A compiled function may take its place.
        self.states_of: Callable[[Head, Batch], list[Tensor]] = unroll
        if any(linear.bias is not None for linear in readouts_of(head)):
            raise UserError("A head's readout must have no bias. Build it with bias=False.")

    def forward(self, batch: Batch, softmax: Softmax | None = None) -> tuple[Tensor, Tensor]:
        """The loss and its tallies. With `softmax`, logits are made for its tokens and not the whole draft vocabulary.

        Nothing is averaged, so both can be added up over packs and processes. The loss is the weighted sum over all
        drafts and depths. The tallies `[3, depths]` are each depth's summed weight, its number of drafts, and how many
        of those put the teacher's likeliest token first. A draft of weight 0 adds to none of them.
        """
        column_of_token = self._column_of_token(softmax)
        offsets = softmax.offsets if softmax else None
        matrices: dict[tuple[nn.Linear, ...], Tensor] = {}  # built once for all depths that share a readout
        total = batch.teacher_logprobs.new_zeros(())
        tallies = []
        survival = total.new_ones(len(batch.roots))  # the chance that a draft's earlier tokens are accepted
        for depth, (level, state) in enumerate(zip(batch.levels, self.states_of(self.head, batch), strict=True)):
            readout = tuple(self.head.readout(depth))
            if readout not in matrices:
                matrices[readout] = _output_matrix(readout, softmax)
            # The rows at which the target predicted these drafts' labels.
            teacher_rows = _rows_ahead(batch, level, depth + 1)
            survival = survival[level.kept]
            weights = level.weights * self.config.weight_at(depth) * (1 + self.config.survival * (survival - 1))
            teacher = self._teacher(batch, teacher_rows, column_of_token, weights)

            loss, overlap, hits = output_loss(state, matrices[readout], teacher, self.config, offsets)
            if self.head.shortlist:
                # The first map must rank the right token high by itself, or the others never get to choose it.
                first = readout[0].weight.shape[1]
                first_matrix = matrices[readout][:, :first]
                first_loss, _, _ = output_loss(state[:, :first], first_matrix, teacher, self.config, offsets)
                loss = (loss + first_loss) / 2
            if self.config.features:
                loss = loss + self.config.features * (weights * _feature_loss(state, batch.final[teacher_rows])).sum()
            confidence = self.head.confidence(state)
            if confidence is not None:  # it learns the chance that the draft is accepted
                miss = F.binary_cross_entropy_with_logits(confidence.float(), overlap.clamp(0, 1), reduction="none")
                loss = loss + self.config.confidence * (weights * miss).sum()

            total = total + loss
            survival = survival * overlap
            tallies.append(torch.stack([weights, level.weights, level.weights * hits]).sum(1))
        return total, torch.stack(tallies, dim=1)

    def _column_of_token(self, softmax: Softmax | None) -> Tensor:
        """For each token of the target, its column in the logits, or -1 if it cannot be taught."""
        taught = self.head.vocabulary
        if softmax:
            taught = taught[softmax.rows[: softmax.certain]]
        column_of_token = taught.new_full((self.head.target.vocab_size,), -1)
        column_of_token[taught] = torch.arange(len(taught), device=taught.device)
        return column_of_token

    def _teacher(self, batch: Batch, rows: Tensor, column_of_token: Tensor, weights: Tensor) -> Teacher:
        labels = batch.roots[rows, None]  # [drafts, 1]
        tokens = torch.cat([batch.teacher_ids[rows], labels], dim=1)  # [drafts, top_k + 1]
        probabilities = (batch.teacher_logprobs[rows] / self.config.temperature).softmax(-1)
        return Teacher(column_of_token[tokens], probabilities, weights)


def _rows_ahead(batch: Batch, level: Level, distance: int) -> Tensor:
    """The rows that lie `distance` after each draft's start. Only padding could run off the batch's end."""
    return (level.rows + distance).clamp_max(len(batch.roots) - 1)


def _output_matrix(readout: tuple[nn.Linear, ...], softmax: Softmax | None) -> Tensor:
    """A readout's matrices side by side, `[columns, state width]`. Each reads its own part of the state."""
    parts: list[Tensor] = [linear.weight for linear in readout]
    if softmax:
        parts = [part.index_select(0, softmax.rows) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat([part.float() for part in parts], dim=1)


def _feature_loss(state: Tensor, final: Tensor) -> Tensor:
    """Each row's smooth L1 distance to the target's final states (feature regression, as in the EAGLE paper)."""
    width = final.shape[1]
    if state.shape[1] < width:
        raise UserError("train.loss.features needs a head whose state is as wide as the target's. Set it to 0.")
    distance = F.smooth_l1_loss(state[:, :width].float(), final.float(), reduction="none")
    return distance.mean(-1)
