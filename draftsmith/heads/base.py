"""The interface that every head implements."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.errors import UserError, require_at_least
from draftsmith.heads.context import Context
from draftsmith.target.spec import Frozen, TargetSpec

Carry = tuple[Tensor, ...]  # each tensor has one row for each draft in progress


class TargetOutput(nn.Module):
    """The target's output matrix, which is neither trained nor saved."""

    weight: Tensor
    bias = None

    def forward(self, state: Tensor) -> Tensor:
        return F.linear(state, self.weight.to(state.dtype))


class Head(nn.Module):
    """A draft head. The trainer and the decoder both call `remember`, `begin` and `step`, so they cannot disagree.

    A row stands for a position t. It is given the target's features at t and the next token, the root.
    Its step at depth d is given the token d places after the root, and predicts the one after that.
    """

    #: False if a step ignores the tokens drafted so far. One row then serves a whole level of a tree.
    path_dependent = True
    #: How many steps training takes, where that may be fewer than `depth`.
    trained_depth: int
    #: The precision of features and embeddings as the head receives them.
    dtype = torch.float32
    vocabulary: Tensor
    frozen: Frozen
    options: dict[str, Any]

    def __init__(self, target: TargetSpec, taps: Sequence[int], depth: int, vocab_size: int | None = None) -> None:
        """`taps` index transformers' `hidden_states`. With `vocab_size`, the head drafts only frequent tokens."""
        super().__init__()
        require_at_least(1, {"head.depth": depth, "head.vocab_size": vocab_size})
        if not taps or not all(0 <= tap <= target.num_layers for tap in taps):
            raise UserError(f"head.taps must name hidden states from 0 to {target.num_layers}, not {list(taps)}.")
        self.target, self.taps, self.depth, self.trained_depth = target, tuple(taps), depth, depth
        self.target_output = TargetOutput()
        self.register_buffer("vocabulary", torch.arange(min(vocab_size or target.vocab_size, target.vocab_size)))

    def attach(self, frozen: Frozen) -> None:
        self.frozen, self.target_output.weight = frozen, frozen.unembedding

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.frozen.embedding).to(self.dtype)

    def new_output(self) -> nn.Linear:
        """A trainable output matrix over the draft vocabulary."""
        return nn.Linear(self.target.hidden_size, len(self.vocabulary), bias=False)

    def remember(self, features: Tensor, roots: Tensor, context: Context) -> Tensor:
        """Take in new positions: features `[rows, taps, width]`. Returns what `begin` needs of each."""
        return features.flatten(1)

    def begin(self, summary: Tensor, roots: Tensor, context: Context) -> Carry:
        """Start a draft at each row."""
        return (summary,)

    def step(self, carry: Carry, tokens: Tensor, depth: int, context: Context) -> tuple[Tensor, Carry]:
        """Returns the state that `readout` turns into logits, and the carry for the next depth."""
        raise NotImplementedError

    def readout(self, depth: int) -> list[Any]:
        """Bias-free linear maps. Each takes the next slice of the state, and the logits are their sum."""
        return [self.lm_head]

    def confidence(self, state: Tensor) -> Tensor | None:
        """The logit of the chance that a token drafted from `state` is accepted, if the head estimates that."""
        return None

    def initialise(self, features: Tensor, final: Tensor) -> None:
        """Choose starting weights, given the vocabulary, sample features and the target's final states."""
        for depth in range(self.depth):
            first = self.readout(depth)[0]
            if isinstance(first, nn.Linear) and first.in_features == self.target.hidden_size:
                first.weight.copy_(self.frozen.unembedding[self.vocabulary])

    def start_copying(self, features: Tensor, tokens: Tensor) -> None:
        """Follows `initialise`, for heads that can copy from the context. `features` are those of `tokens`."""

    def logits(self, state: Tensor, depth: int) -> Tensor:
        """Logits over `vocabulary`."""
        first, *others = self.readout(depth)
        if not others:
            return first(state)
        slices = state.split([width_of(linear) for linear in (first, *others)], dim=-1)
        return sum((linear(part) for linear, part in zip(others, slices[1:], strict=True)), first(slices[0]))


def readouts_of(head: Head) -> set[Any]:
    return {linear for depth in range(max(head.depth, head.trained_depth)) for linear in head.readout(depth)}


def width_of(linear: Any) -> int:
    return linear.in_features if hasattr(linear, "in_features") else linear.weight.shape[1]


def copy_head(head: Head) -> Head:
    """A deep copy that still borrows the target's matrices."""
    return copy.deepcopy(
        head, {id(part): part for part in (head.frozen, head.frozen.embedding, head.frozen.unembedding)}
    )
