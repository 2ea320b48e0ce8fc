"""A training document, and what the target knows about it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.target.backend import Output
from draftsmith.target.session import PREFILL_ROWS
from draftsmith.target.target import Target


class Annotation(NamedTuple):
    """For each position: features `[layers, width]`, and the likeliest next tokens with their log-probabilities."""

    features: Tensor
    teacher_ids: Tensor
    teacher_logprobs: Tensor

    def rows(self, start: int, end: int | None = None) -> "Annotation":
        return Annotation(*(part[start:end] for part in self))

    @staticmethod
    def join(pieces: list["Annotation"]) -> "Annotation":
        return Annotation(*(torch.cat(parts) for parts in zip(*pieces, strict=True)))


@dataclass
class Document:
    """`written[t]` says that the assistant wrote token t. The annotation covers all positions but the last."""

    row: int
    tokens: list[int]
    written: list[bool]
    annotation: Annotation | None = None

    @property
    def pairs(self) -> int:
        """How many (root, label) pairs it supervises."""
        return sum(root and label for root, label in zip(self.written[1:], self.written[2:], strict=False))


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The top log-probabilities of each row, and their ids."""
    logits, size, block = logits.float(), logits.shape[-1], 32
    if size <= max(8192, 4 * block * count):
        return logits.log_softmax(-1).topk(min(count, size))
    # The best tokens lie in the blocks with the best maxima, which spares sorting the rest.
    blocks = F.pad(logits, (0, -size % block), value=-torch.inf) if size % block else logits
    blocks = blocks.unflatten(-1, (-1, block))
    chosen = blocks.amax(-1).topk(count).indices
    values, places = blocks.gather(1, chosen[..., None].expand(-1, -1, block)).flatten(1).topk(count)
    ids = chosen.gather(1, places // block) * block + places % block
    return values - logits.logsumexp(-1, keepdim=True), ids


def condense(output: Output, top_k: int) -> Annotation:
    """A pass as it is stored. Positions that have no logits, which are never supervised, get zeros."""
    logprobs, ids = likeliest(output.logits, top_k)
    missing = (0, 0, len(output.features) - len(ids), 0)
    parts = output.features.bfloat16(), F.pad(ids.int(), missing), F.pad(logprobs.half(), missing)
    return Annotation(*(part.cpu() for part in parts))


@torch.no_grad()
def annotate(target: Target, document: Document, layers: tuple[int, ...], top_k: int) -> Document:
    session, fed, first = target.session(layers), document.tokens[:-1], document.written.index(True, 1)
    pieces = [condense(session.prefill(fed[:first]), top_k)]
    for start in range(first, len(fed), PREFILL_ROWS):
        pieces.append(condense(session.prefill(fed[start : start + PREFILL_ROWS], every_logit=True), top_k))
    return replace(document, annotation=Annotation.join(pieces))
