"""The head that a run starts with: a new one, fitted to a sample of the data, or a trained one."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from draftsmith.data.shards import Entry
from draftsmith.errors import UserError
from draftsmith.heads.base import MAX_DEPTH, FitSample, Head, require_count
from draftsmith.heads.folder import build_head, head_class, load_head
from draftsmith.heads.recipe import preferred_taps, resolve_options
from draftsmith.target.spec import TargetSpec
from draftsmith.train.batches import grouped, signals_of
from draftsmith.train.config import TrainConfig
from draftsmith.train.dataset import TrainingData
from draftsmith.train.move import Move
from draftsmith.transfers import index_for, to_device

LEAST_SAMPLED_DOCUMENTS = 8
#: The sample has this many positions for each channel of the target: twelve for each input of the forecast.
POSITIONS_PER_CHANNEL = 36
#: It comes in pieces of about this many values for each layer, so its size costs no memory.
PIECE_VALUES = 2**24


def new_head(
    options: dict[str, Any],
    target: TargetSpec,
    config: TrainConfig,
    supervised_tokens: int | None,
    stored_layers: tuple[int, ...] = (),
) -> Head:
    """A head with random weights, sized for this much data. If a store has `stored_layers`, it can read no others."""
    head_type = head_class(options["_target_"])
    frozen = head_type.freezes_output(supervised_tokens) if config.freeze_output is None else config.freeze_output
    resolved = resolve_options(options, target, supervised_tokens, frozen, config.fitted_start)
    if options.get("shape") == "auto" and (sizes := head_type.shape_for_data(target, supervised_tokens)):
        resolved["shape"] = (resolved["shape"] or {}) | sizes
    if options.get("taps") is None and (taps := preferred_taps(head_type, target, stored_layers)):
        resolved["taps"] = taps
    return build_head(target, resolved)


def warm_head(name: str, target: TargetSpec, asked_options: dict[str, Any], trusted: bool = False) -> Head:
    """The trained head `name`. Of its options, only the number of steps that training unrolls may change."""
    head = _with_options(load_head(name, target, trusted), asked_options)
    head.target = target
    return head


def moved_head(move: Move, target: TargetSpec, asked_options: dict[str, Any], stored_layers: tuple[int, ...]) -> Head:
    """The shape of another model's head on `target`. Its taps may be chosen too."""
    taps = asked_options.get("taps") or preferred_taps(type(move.head), target, stored_layers)
    _with_options(move.head, {key: value for key, value in asked_options.items() if key != "taps"})
    return move.new_head(target, taps)


def _with_options(head: Head, asked_options: dict[str, Any]) -> Head:
    if "steps" in asked_options and "steps" in head.options:
        require_count("head.steps", asked_options["steps"], MAX_DEPTH)
        head.trained_depth = head.options["steps"] = asked_options["steps"]
    clashes = [
        f"head.{key}" for key, value in asked_options.items() if value not in ("auto", None, head.options.get(key))
    ]
    if clashes:
        raise UserError(
            f"The head in train.init_from keeps its own shape and vocabulary. Leave out {', '.join(clashes)}."
        )
    return head


@torch.no_grad()
def initialise_from_data(head: Head, data: TrainingData, fitted_start: bool) -> None:
    """Give a new head its draft vocabulary and its starting weights."""
    if unused := [hook for hook in ("fit_start", "start_copying", "start_forecasting") if hasattr(head, hook)]:
        raise UserError(f"{type(head).__name__}.{unused[0]} would not be called. Move it into fit_start_in_pieces.")
    head.vocabulary.copy_(data.ranked_tokens[: len(head.vocabulary)].sort().values)
    pieces = _sample_answers(data, head.taps)
    first = next(pieces)
    head.initialise(first.features, first.final)
    # The first training step explains features that are not finite better than a failed fit would.
    if fitted_start and first.features.isfinite().all():
        head.fit_start_in_pieces(itertools.chain([first], pieces))


def _sample_answers(data: TrainingData, taps: tuple[int, ...]) -> Iterator[FitSample]:
    """The first answers, in pieces.

    Prompts are left out, as the features of a document's first token are far larger than all others.
    """
    width = data.store.spec.hidden_size
    enough = next(grouped(data.training, lambda entry: entry.supervised_tokens, POSITIONS_PER_CHANNEL * width))
    sample = data.training[: max(len(enough), LEAST_SAMPLED_DOCUMENTS)]
    for entries in grouped(sample, lambda entry: entry.length * width, PIECE_VALUES):
        yield _answers_in(entries, data, taps)


def _answers_in(entries: list[Entry], data: TrainingData, taps: tuple[int, ...]) -> FitSample:
    pieces = []
    tokens: list[int] = []
    for document in data.features.fetch(entries):
        in_answer = document.loss_mask[:-1]  # the last token has no features
        positions = list(itertools.compress(itertools.count(), in_answer))
        features = signals_of(document).features
        pieces.append(to_device(features.index_select(0, index_for(features, positions)), data.device))
        tokens += itertools.compress(document.tokens, in_answer)
    features = torch.cat(pieces)  # [positions, layers, width]
    tapped = features.index_select(1, index_for(features, data.tap_columns(taps)))
    return FitSample(tapped.float(), index_for(features, tokens), final=features[:, data.final_column].float())
