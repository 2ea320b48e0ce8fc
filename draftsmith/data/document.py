"""A training document, and what the target knows about it."""

import itertools
from dataclasses import dataclass, replace

import torch

from draftsmith.target.session import prefill_chunks
from draftsmith.target.signals import TargetSignals, to_signals
from draftsmith.target.target import Target


@dataclass
class Document:
    """A prompt with its answers, as tokens."""

    row: int
    """The number of the source row that it came from. One row may give several documents."""
    tokens: list[int]
    loss_mask: list[bool]
    """For each token, whether the assistant wrote it."""
    signals: TargetSignals | None = None
    """The target's features and likeliest next tokens, for all positions but the last."""
    cut: bool = False
    """Whether a deadline ended the answer."""
    digest: int | None = None
    """Tells its row from others with another content."""

    @property
    def supervised_tokens(self) -> int:
        """How many labels the first depth trains on.

        A draft at position t starts from token t + 1, its root, and predicts token t + 2, its label.
        The assistant must have written both.
        """
        roots = self.loss_mask[1:]
        labels = self.loss_mask[2:]
        return sum(root and label for root, label in zip(roots, labels, strict=False))

    @property
    def answers(self) -> int:
        """How many runs of tokens the assistant wrote."""
        return sum(now and not before for before, now in itertools.pairwise([False, *self.loss_mask]))

    @property
    def first_answer(self) -> range:
        """The positions of the first run of tokens that the assistant wrote."""
        start = self.loss_mask.index(True)
        end = [*self.loss_mask, False].index(False, start)
        return range(start, end)


@torch.no_grad()
def annotate(target: Target, document: Document, layers: tuple[int, ...], top_k: int) -> Document:
    """Run the target over a document, and return a copy that has its signals."""
    session = target.session(layers)
    inputs = document.tokens[:-1]
    answer_start = document.loss_mask.index(True, 1)
    # The prompt is never supervised, so only its last position needs logits.
    pieces = [to_signals(session.prefill(inputs[:answer_start]), top_k)]
    # The rest goes in chunks, each cut down to its top k before the next, so that few whole logits are held.
    for _, chunk in prefill_chunks(inputs, answer_start):
        output = session.prefill(chunk, every_logit=True)
        pieces.append(to_signals(output, top_k))
    return replace(document, signals=TargetSignals.join(pieces))
