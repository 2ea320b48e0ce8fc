"""A training document, and what the target knows about it."""

from dataclasses import dataclass, replace

import torch

from draftsmith.target.session import PREFILL_ROWS
from draftsmith.target.signals import TargetSignals, to_signals
from draftsmith.target.target import Target


@dataclass
class Document:
    """`loss_mask[t]` says that the assistant wrote token t. The signals cover all positions but the last."""

    row: int
    tokens: list[int]
    loss_mask: list[bool]
    signals: TargetSignals | None = None

    @property
    def supervised_tokens(self) -> int:
        """How many (root, label) pairs it supervises."""
        return sum(root and label for root, label in zip(self.loss_mask[1:], self.loss_mask[2:], strict=False))

    @property
    def first_answer(self) -> range:
        """The positions of the first run of tokens that the assistant wrote."""
        start = self.loss_mask.index(True)
        end = [*self.loss_mask, False].index(False, start)
        return range(start, end)


@torch.no_grad()
def annotate(target: Target, document: Document, layers: tuple[int, ...], top_k: int) -> Document:
    session, fed, first = target.session(layers), document.tokens[:-1], document.loss_mask.index(True, 1)
    pieces = [to_signals(session.prefill(fed[:first]), top_k)]
    for start in range(first, len(fed), PREFILL_ROWS):
        pieces.append(to_signals(session.prefill(fed[start : start + PREFILL_ROWS], every_logit=True), top_k))
    return replace(document, signals=TargetSignals.join(pieces))
