"""The interface that every head implements."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.errors import UserError, require_at_least
from draftsmith.heads.context import Context
from draftsmith.target.spec import SharedEmbeddings, TargetSpec

Carry = tuple[Tensor, ...]  # each tensor has one row for each draft in progress


SMALL_WIDTH = 2048
SMALL_VOCABULARY = 16_384
LARGEST_VOCABULARY = 32_000
TOKENS_FOR_EACH_ROW = 40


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
    #: The head's recipe: settings, by their command-line keys, that apply unless the user gives others.
    default_settings: ClassVar[dict[str, Any]] = {}
    #: What a fitted start multiplies the default learning rate by.
    fitted_lr_factor: ClassVar[float] = 1.0
    #: The precision of features and embeddings as the head receives them.
    dtype = torch.float32
    vocabulary: Tensor
    frozen: SharedEmbeddings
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

    @classmethod
    def freezes_output(cls, supervised_tokens: int | None) -> bool:
        """Whether the output matrix stays as it starts, unless `train.freeze_output` says. None is plenty of data."""
        return False

    @classmethod
    def auto_vocab_size(cls, target: TargetSpec, supervised_tokens: int | None, frozen_output: bool) -> int:
        """The value of `head.vocab_size=auto`."""
        if frozen_output:
            # A frozen row costs training next to nothing. Drafting reads it, which matters beside a small target.
            size = SMALL_VOCABULARY if target.hidden_size < SMALL_WIDTH else LARGEST_VOCABULARY
        elif supervised_tokens is None:
            size = LARGEST_VOCABULARY
        else:
            # A row that the data hardly trains costs as much as any other.
            size = max(4096, supervised_tokens // TOKENS_FOR_EACH_ROW // 1024 * 1024)
        return min(size, LARGEST_VOCABULARY, target.vocab_size)

    @classmethod
    def auto_shape(cls, target: TargetSpec, fitted_start: bool) -> dict[str, Any]:
        """The value of `head.shape=auto`: the sizes that differ from the target's."""
        if target.hidden_size >= SMALL_WIDTH:
            return {}
        # In a small target, grouped keys are too narrow a way in for the token, so the MLP gives up room for more.
        return {"num_kv_heads": target.num_heads, "intermediate_size": max(32, target.intermediate_size // 64 * 32)}

    def attach(self, frozen: SharedEmbeddings) -> None:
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

    def fit_start(self, features: Tensor, tokens: Tensor, final: Tensor) -> None:
        """Fit starting weights in closed form to consecutive positions. Follows `initialise`."""
        self.start_copying(features, tokens)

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
