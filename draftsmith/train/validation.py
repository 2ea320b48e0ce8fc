"""How a head does on held-out documents."""

from typing import Any

import torch

from draftsmith.data.document import Document
from draftsmith.decode.config import TreeConfig
from draftsmith.decode.drafters.head_runtime import HeadRuntime
from draftsmith.decode.drafters.lookup import LookupDrafter
from draftsmith.decode.proposer import TreeProposer
from draftsmith.decode.replay import replay
from draftsmith.heads.base import Head
from draftsmith.train.batches import Packer
from draftsmith.train.config import LossConfig
from draftsmith.train.examples import Examples
from draftsmith.train.objective import Objective

NODES = 16
TOKENS_PER_DOCUMENT = 64


def acceptance_length(
    head: Head, examples: Examples, documents: list[Document], tokens_each: int, lookup: bool = False
) -> float:
    drafting = TreeProposer(
        [HeadRuntime(head, examples.frozen).drafter(), *[LookupDrafter()] * lookup], TreeConfig(NODES)
    )
    rounds = []
    for document in documents:
        assert document.signals is not None
        features = document.signals.features[:, examples.places(drafting.taps)].to(head.vocabulary.device)
        rounds += replay(drafting, document.tokens, document.first_answer[:tokens_each], features)
    return sum(len(one.tokens) for one in rounds) / len(rounds)


@torch.no_grad()
def validate(head: Head, examples: Examples, config: LossConfig, count: int) -> dict[str, Any]:
    documents = [examples.load(entry) for entry in examples.held_out[:count]]
    packer = Packer(examples.places(head.taps), head.trained_depth, head.vocabulary.device, anchor_share=0.5)
    objective = Objective(head, config)
    losses, tallies = zip(*(objective(packer.pack([document])) for document in documents), strict=True)
    weights, rows, hits = torch.stack(tallies).sum(0)
    return {
        "held_out_loss": float(sum(losses) / weights.sum().clamp_min(1e-9)),
        "held_out_accuracy": (hits / rows.clamp_min(1)).tolist(),
        "acceptance_length": acceptance_length(head, examples, documents, TOKENS_PER_DOCUMENT),
    }
