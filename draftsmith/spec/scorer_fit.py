"""Fit the scorer's correction to what the target chose at verified nodes, the rejected ones too."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.ops.batch import ancestors_of
from draftsmith.spec.scorer import HIDDEN, INPUTS, NETWORKS, Correction, Evidence, Scorer, corrected_logits
from draftsmith.spec.tree import PADDING, DraftTree
from draftsmith.transfers import CPU

STEPS = 300
BATCH = 128
LEARNING_RATE = 0.02
WEIGHT_DECAY = 0.3
#: The target's logits are multiplied by this. Its choice alone would be a noisier label.
LABEL_SHARPNESS = 3.0
#: Fewer examples than this leave the mixture as it is.
LEAST_EXAMPLES = 200
#: The examples are cut into blocks, as neighbours repeat one another, and some decide whether the fit is kept.
#: Those are spread over the answers, so that an odd answer cannot decide alone.
BLOCKS = 42
HELD_OUT_EVERY = 7


class Examples(NamedTuple):
    """Nodes that were both expanded and verified."""

    evidence: Evidence
    depths: Tensor  # [nodes, 1]
    #: `[nodes, count]`: the target's likeliest tokens there, and their log-probabilities.
    tokens: Tensor
    logprobs: Tensor


class ExampleCollector:
    """Pairs what the drafters offered in each round with what the target then gave."""

    def __init__(self) -> None:
        self.gathered: list[Examples] = []
        #: `[sequences, nodes, ...]`, of the round that is under way.
        self.evidence = Evidence.zeros((0, 0), 0)

    def add(self, trees: DraftTree[np.ndarray], tokens: Tensor, logprobs: Tensor) -> None:
        """The target's likeliest `tokens` have a row for each node."""
        is_node = trees.tokens != PADDING
        evidence = Evidence(*(part[:, : is_node.shape[1]][is_node] for part in self.evidence))
        depths = (ancestors_of(torch.from_numpy(trees.parents)).sum(2) - 1)[is_node][:, None]
        kept = evidence.matches.any(1)  # Leaves have none.
        evidence = Evidence(*(part[kept] for part in evidence))
        self.gathered.append(Examples(evidence, depths[kept], tokens[kept], logprobs[kept]))


def fit_correction(rounds: list[Examples]) -> Correction | None:
    """None unless it predicts held-out examples better than the mixture does."""
    count = sum(len(one.tokens) for one in rounds)
    if count < LEAST_EXAMPLES:
        return None
    evidence, labels = _stacked(rounds)
    depths = torch.cat([one.depths for one in rounds])
    numbers = torch.arange(count)
    is_held_out = (numbers * BLOCKS // count) % HELD_OUT_EVERY == 0
    training, held_out = numbers[~is_held_out], numbers[is_held_out]
    scorer = Scorer(None, CPU)
    generator = torch.Generator().manual_seed(0)

    def loss_of(correction: Correction, rows: Tensor, kept: Tensor) -> Tensor:
        """With only the `kept` offers, `[rows, offers]`."""
        tokens, probabilities, matches = (part[rows] for part in evidence)
        seen = Evidence(tokens, probabilities * kept[:, None], matches * kept)
        mixture = scorer.mixture(seen).sum(-1)
        wanted = labels[rows] * (mixture > 0)
        wanted = torch.cat([wanted, 1 - wanted.sum(1, keepdim=True)], dim=1)
        return F.cross_entropy(corrected_logits(correction, seen, depths[rows], mixture.clamp(min=1e-20)), wanted)

    def drop_networks(rows: int) -> Tensor:
        """One scorer serves every mix, and nodes that a network has yet to read."""
        kept = torch.ones(rows, evidence.matches.shape[1])
        kept[:, :NETWORKS] = torch.rand(rows, NETWORKS, generator=generator) < 0.7
        return kept

    hidden = torch.randn(INPUTS, HIDDEN, generator=generator) * INPUTS**-0.5
    unchanged = Correction(hidden, torch.zeros(HIDDEN), torch.zeros(HIDDEN), torch.zeros(1))
    fitted = Correction(*(part.clone().requires_grad_() for part in unchanged))
    optimizer = torch.optim.AdamW(fitted, LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        batch = training[torch.randint(len(training), (BATCH,), generator=generator)]
        loss_of(fitted, batch, drop_networks(BATCH)).backward()
        optimizer.step()
        schedule.step()

    fitted = Correction(*(part.detach() for part in fitted))
    kept = drop_networks(len(held_out))
    return fitted if loss_of(fitted, held_out, kept) < loss_of(unchanged, held_out, kept) else None


def _stacked(rounds: list[Examples]) -> tuple[Evidence, Tensor]:
    """All examples, and `[examples, candidates]`: the share of the target's choice that each candidate has."""
    evidence = Evidence(*(torch.cat(parts) for parts in zip(*(one.evidence for one in rounds), strict=True)))
    tokens = torch.cat([one.tokens for one in rounds])
    shares = (torch.cat([one.logprobs for one in rounds]) * LABEL_SHARPNESS).softmax(1).nan_to_num(0)
    is_same = evidence.tokens[:, :, None] == tokens[:, None]  # [examples, candidates, count]
    return evidence, (is_same * shares[:, None]).sum(2)
