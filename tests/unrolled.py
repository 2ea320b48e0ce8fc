"""Annotated documents, and the logits that training computes for them."""

import torch
from tiny import annotate

from draftsmith.data.document import Document
from draftsmith.train.batches import Collator
from draftsmith.train.objective import unroll

LAYERS = (0, 1, 2, 3, 4)  # the tiny target's `hidden_states`


def document_of(target, length, seed=0):
    tokens = torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
    return annotate(target, Document(seed, tokens, [False] * 3 + [True] * (length - 3)), LAYERS, 8)


@torch.no_grad()
def training_logits(head, documents):
    """By (row in the pack, depth)."""
    batch = Collator(list(head.taps), head.depth, torch.device("cpu")).pack(documents)
    return {
        (row, depth): logits
        for depth, (level, state) in enumerate(zip(batch.levels, unroll(head, batch), strict=True))
        for row, logits in zip(level.rows.tolist(), head.logits(state, depth), strict=True)
    }
