"""The interface that every head implements."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.errors import UserError, require_at_least, require_at_most
from draftsmith.heads.context import Context
from draftsmith.kernel.stack import LayerParts, Sizes
from draftsmith.target.spec import SharedEmbeddings, TargetSpec

#: What one draft step hands to the next. Each tensor has one row for each draft in progress.
Carry = tuple[Tensor, ...]
Constructor = TypeVar("Constructor", bound=Callable[..., None])

# Far beyond published heads, which have up to five layers and draft up to 16 tokens. They stop a typing error
# from building or unrolling a head for hours.
MAX_DEPTH = 128
MAX_LAYERS = 64

# What `auto` options go by.
SMALL_WIDTH = 2048
SMALLEST_VOCABULARY = 4096
SMALL_VOCABULARY = 16_384
LARGEST_VOCABULARY = 32_000  # as in published EAGLE-3 heads
TOKENS_FOR_EACH_ROW = 40  # of a trained output matrix

# A copy of a matrix may have been rounded to bfloat16 or float16 a few times.
COPY_RTOL = 2**-6
COPY_ATOL = 1e-6
COMPARED_ROWS = 4096  # at a time

# Taken off the logit of a token that is not shortlisted. It leaves no probability, and float16 still holds it.
EXCLUSION = 1e4


def require_count(key: str, value: int, most: int, least: int = 1) -> None:
    """Refuse an option that is not a whole number from `least` to `most`."""
    if not isinstance(value, int):
        raise UserError(f"{key} must be a whole number, not {value!r}.")
    require_at_least(least, {key: value})
    require_at_most(most, {key: value})


def is_copy(matrix: Tensor, original: Tensor, scale: float = 1.0) -> bool:
    """Whether `matrix` times `scale` is `original`, but for rounding. Every row counts: one may have been trained."""
    if matrix.shape != original.shape:
        return False
    pieces = zip(matrix.split(COMPARED_ROWS), original.split(COMPARED_ROWS), strict=True)
    return all(
        torch.allclose(ours.to(theirs.device).float() * scale, theirs.float(), COPY_RTOL, COPY_ATOL * scale)
        for ours, theirs in pieces
    )


def records_options(constructor: Constructor) -> Constructor:
    """Keeps a built-in head's arguments in `builtin_options`. Its parent keeps those that it passes on as `layout`."""

    @functools.wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        constructor(*args, **kwargs)
        call = inspect.signature(constructor).bind(*args, **kwargs)
        call.apply_defaults()
        options = {name: value for name, value in call.arguments.items() if name not in ("self", "target", "layout")}
        args[0].builtin_options |= options

    return cast(Constructor, construct)


class TargetOutput(nn.Module):
    """The target's output matrix, which is neither trained nor saved."""

    weight: Tensor
    bias = None

    def forward(self, state: Tensor) -> Tensor:
        return F.linear(state, self.weight.to(state.dtype))


@dataclass(frozen=True)
class KernelLayers:
    """A head as the CPU kernel runs it: Llama layers that read a token beside a state, and feed on their output.

    `layers` and `norm` are for packing, and keep the float weights alive for as long as they are held. `fuse` and
    `output` look up the head's modules when they are called, so those may be swapped for faster ones after packing.
    """

    layers: list[LayerParts]
    #: The final norm.
    norm: nn.Module
    sizes: Sizes
    #: From positions `[n]` to cosines and sines `[n, head size]`, as transformers' rotary embeddings give them.
    rotary: Callable[[Tensor], tuple[Tensor, Tensor]]
    #: From the target's features `[rows, taps, width]` to the first layer's input `[rows, width]`.
    fuse: Callable[[Tensor], Tensor]
    #: Gives the linear map from the normed state to logits over the draft vocabulary.
    output: Callable[[], nn.Module]
    #: Whether the next step reads the state after the final norm, and not the last layer's output.
    feeds_back_normed: bool


class FitSample(NamedTuple):
    """Consecutive positions of the target's answers, in float32."""

    features: Tensor  # [positions, taps, width]
    tokens: Tensor  # [positions]
    final: Tensor  # [positions, width]


class HeadRecipe:
    """A head's defaults, and what its `auto` settings come to."""

    #: Settings, by their command-line keys, that apply unless the user gives others.
    default_settings: ClassVar[dict[str, Any]] = {}
    #: What a fitted start multiplies the default learning rate by.
    fitted_lr_factor: ClassVar[float] = 1.0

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
            trained_rows = supervised_tokens // TOKENS_FOR_EACH_ROW
            size = max(SMALLEST_VOCABULARY, trained_rows // 1024 * 1024)
        return min(size, LARGEST_VOCABULARY, target.vocab_size)

    @classmethod
    def auto_shape(cls, target: TargetSpec, fitted_start: bool) -> dict[str, Any]:
        """The value of `head.shape=auto`: the sizes that differ from the target's."""
        if target.hidden_size >= SMALL_WIDTH:
            return {}
        # In a small target, grouped keys are too narrow a way in for the token, so the MLP gives up room for more.
        half_mlp = target.intermediate_size // 2 // 32 * 32  # the CPU kernel takes multiples of 32
        return {"num_kv_heads": target.num_heads, "intermediate_size": max(32, half_mlp)}

    @classmethod
    def shape_for_data(cls, target: TargetSpec, supervised_tokens: int | None) -> dict[str, Any]:
        """The sizes of `auto_shape` that differ for this much data. None is plenty."""
        return {}

    @classmethod
    def best_taps(cls, target: TargetSpec) -> list[int] | None:
        """What a new head reads where `head.taps` is unset, if that is better than the target's default taps."""
        return None


class Head(HeadRecipe, nn.Module):
    """A draft head. The trainer and the decoder both call `remember`, `begin` and `step`, so they cannot disagree.

    A row stands for a position t. It is given the target's features at t and the next token, the root.
    Its step at depth d is given the token d places after the root, and predicts the one after that.
    """

    #: False if a step ignores the tokens drafted so far. One row then serves a whole level of a tree.
    path_dependent = True
    #: If set, only this many tokens can be drafted at a step: those that the first map of `readout` ranks highest.
    shortlist: int | None = None
    #: Whether it is a layer that models ship with, so that it never starts from random weights.
    ships_with_target: ClassVar[bool] = False
    #: The precision of features and embeddings as the head receives them.
    dtype = torch.float32
    #: How many steps training unrolls (training-time test), which may be fewer than `depth`.
    trained_depth: int
    #: The target's ids of the tokens that the head can draft, ascending.
    vocabulary: Tensor
    #: The target's embedding and output matrix, from `attach`.
    frozen: SharedEmbeddings
    #: An embedding that an imported or moved head brought, and reads in place of the target's. It is not trained.
    own_embedding: Tensor | None
    #: Whether it was just imported with matrices that have yet to be compared with the target's.
    may_hold_copies = False
    #: The class and the options that the head was built from, and is stored with.
    options: dict[str, Any]
    #: The arguments that a built-in head's own constructor received. A subclass may have other `options` than these.
    builtin_options: dict[str, Any]

    def __init__(self, target: TargetSpec, taps: Sequence[int], depth: int, vocab_size: int | None = None) -> None:
        """`taps` index transformers' `hidden_states`, or are `target.pre_norm_tap`.

        With `vocab_size`, the head drafts only frequent tokens.
        """
        super().__init__()
        require_count("head.depth", depth, MAX_DEPTH)
        require_at_least(1, {"head.vocab_size": vocab_size})
        if not taps or not all(0 <= tap <= target.pre_norm_tap for tap in taps):
            raise UserError(f"head.taps must name hidden states from 0 to {target.pre_norm_tap}, not {list(taps)}.")
        self.target = target
        self.taps = tuple(taps)
        self.depth = depth
        self.trained_depth = depth
        self.builtin_options = {}
        self.target_output = TargetOutput()
        draft_vocab_size = min(vocab_size or target.vocab_size, target.vocab_size)
        self.register_buffer("vocabulary", torch.arange(draft_vocab_size))
        self.register_buffer("own_embedding", None)

    # Starting weights.

    def initialise(self, features: Tensor, final: Tensor) -> None:
        """Choose starting weights, given the vocabulary, sample features and the target's final states."""
        for depth in range(self.depth):
            first = self.readout(depth)[0]
            if isinstance(first, nn.Linear) and first.in_features == self.target.hidden_size:
                first.weight.copy_(self.frozen.unembedding[self.vocabulary])

    def fit_start_in_pieces(self, pieces: Iterable[FitSample]) -> None:
        """Fit starting weights in closed form to a sample, which may be too large to hold. Follows `initialise`."""

    # What is borrowed from the target.

    def attach(self, frozen: SharedEmbeddings) -> None:
        """Lend the head the target's embedding and output matrix. It needs them before it computes anything."""
        if self.may_hold_copies:
            self.may_hold_copies = False
            self._drop_copies(frozen)
        self.frozen = frozen
        self.target_output.weight = frozen.unembedding

    def _drop_copies(self, frozen: SharedEmbeddings) -> None:
        """Many checkpoints hold a mere copy of the target's embedding, which is not worth keeping or storing."""
        if self.own_embedding is None:
            return
        # Gemma multiplies its embedding by the root of its width, and a copy is of the matrix before that.
        scales = (1.0, self.target.hidden_size**0.5) if "gemma" in self.target.model_type else (1.0,)
        if any(is_copy(self.own_embedding, frozen.embedding, scale) for scale in scales):
            self.own_embedding = None
            self._unset_option("own_embedding")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """An embedding is large and never trained, so it stays in the precision that it comes in."""
        if self.own_embedding is not None and (stored := state_dict.get(f"{prefix}own_embedding")) is not None:
            self.own_embedding = self.own_embedding.to(stored.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _unset_option(self, name: str) -> None:
        self.options.pop(name, None)
        self.builtin_options[name] = False

    @property
    def embedding_table(self) -> Tensor:
        """The embedding that the head reads, `[the target's vocabulary, the head's width]`."""
        return self.frozen.embedding if self.own_embedding is None else self.own_embedding

    def embed(self, tokens: Tensor) -> Tensor:
        """The embeddings of `tokens`: the target's, unless the head was imported with its own."""
        return F.embedding(tokens, self.embedding_table).to(self.dtype)

    def new_output(self) -> nn.Linear:
        """A trainable output matrix over the draft vocabulary."""
        return nn.Linear(self.target.hidden_size, len(self.vocabulary), bias=False)

    # What the head computes.

    def remember(self, features: Tensor, roots: Tensor, context: Context) -> Tensor:
        """Add new positions to memory: features `[rows, taps, width]`. Returns what `begin` needs of each."""
        return features.flatten(1)

    def begin(self, summary: Tensor, roots: Tensor, context: Context) -> Carry:
        """Start a draft at each row."""
        return (summary,)

    def step(self, carry: Carry, tokens: Tensor, depth: int, context: Context) -> tuple[Tensor, Carry]:
        """Returns the state that `readout` turns into logits, and the carry for the next depth."""
        raise NotImplementedError

    def readout(self, depth: int) -> list[Any]:
        """Bias-free linear maps. Each takes the next slice of the state, and the logits are their sum."""
        return [getattr(self, "lm_head", self.target_output)]

    def confidence(self, state: Tensor) -> Tensor | None:
        """The logit of the probability that a token drafted from `state` is accepted, if the head estimates that."""
        return None

    def logits(self, state: Tensor, depth: int) -> Tensor:
        """Logits over `vocabulary`."""
        linears = self.readout(depth)
        if len(linears) == 1:
            return linears[0](state)
        # The target's matrix has no `in_features`, and a packed one no `weight`.
        widths = [getattr(linear, "in_features", None) or linear.weight.shape[1] for linear in linears]
        slices = state.split(widths, dim=-1)
        first, *others = (linear(part) for linear, part in zip(linears, slices, strict=True))
        if self.shortlist:
            listed = first.topk(self.shortlist).indices  # [rows, shortlist]
            first = first + torch.full_like(first, -EXCLUSION).scatter(-1, listed, 0)
        return sum(others, first)

    def kernel_layers(self) -> KernelLayers | None:
        """The head in the form that the CPU kernel runs, if that computes the same. Ask before swapping its modules."""
        return None


def readouts_of(head: Head) -> set[Any]:
    """The linear maps that give logits, at any depth."""
    depths = range(max(head.depth, head.trained_depth))
    return {linear for depth in depths for linear in head.readout(depth)}


def hidden_linears(head: Head) -> dict[str, nn.Linear]:
    """Its linear layers other than the readouts, by name."""
    readouts = readouts_of(head)
    return {name: part for name, part in head.named_modules() if isinstance(part, nn.Linear) and part not in readouts}


def copy_head(head: Head) -> Head:
    """A deep copy that still borrows the target's matrices."""
    borrowed = (head.frozen, head.frozen.embedding, head.frozen.unembedding)
    return copy.deepcopy(head, memo={id(part): part for part in borrowed})
