"""The head that a run starts with: a new one, fitted to a sample of the data, or a trained one."""

import itertools
from dataclasses import replace
from typing import Any

import torch

from draftsmith.errors import UserError
from draftsmith.heads.base import MAX_DEPTH, Head, require_count
from draftsmith.heads.folder import build_head, head_class, load_head
from draftsmith.heads.recipe import resolve_options
from draftsmith.target.spec import TargetSpec
from draftsmith.train.config import TrainConfig
from draftsmith.train.dataset import TrainingData

LEAST_SAMPLED_DOCUMENTS = 8


def new_head(options: dict[str, Any], target: TargetSpec, config: TrainConfig, supervised_tokens: int | None) -> Head:
    """A head with random weights, sized for this much data."""
    if config.freeze_output is None:
        config = replace(config, freeze_output=head_class(options["_target_"]).freezes_output(supervised_tokens))
    resolved = resolve_options(options, target, supervised_tokens, bool(config.freeze_output), config.fitted_start)
    return build_head(target, resolved)


def warm_head(name: str, target: TargetSpec, asked_options: dict[str, Any]) -> Head:
    """The trained head `name`. Of its options, only the number of steps that training unrolls may change."""
    head = load_head(name, target)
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
    head.target = target
    return head


@torch.no_grad()
def initialise_from_data(head: Head, data: TrainingData, fitted_start: bool) -> None:
    """Give a new head its draft vocabulary and its starting weights."""
    head.vocabulary.copy_(data.ranked_tokens[: len(head.vocabulary)].sort().values)
    features, tokens = _sample_answers(data)
    tapped = features[:, data.tap_columns(head.taps)]  # [positions, taps, width]
    final = features[:, -1]  # [positions, width]
    head.initialise(tapped, final)
    # The first training step explains features that are not finite better than a failed fit would.
    if fitted_start and features.isfinite().all():
        head.fit_start(tapped, tokens, final)


def _sample_answers(data: TrainingData) -> tuple[torch.Tensor, torch.Tensor]:
    """Features `[positions, layers, width]` and tokens `[positions]` of the first answers.

    Prompts are left out, as the features of a document's first token are far larger than all others.
    """
    width = data.store.spec.hidden_size
    # Enough positions to fit a linear map of this width, in a few GB.
    wanted = max(2 * width, min(18 * width, 2**27 // width))
    pieces = []
    tokens: list[int] = []
    for count, entry in enumerate(data.training):
        if count >= LEAST_SAMPLED_DOCUMENTS and len(tokens) >= wanted:
            break
        (document,) = data.features.fetch([entry])
        assert document.signals is not None
        in_answer = document.loss_mask[:-1]  # the last token has no features
        pieces.append(document.signals.features[torch.tensor(in_answer)])
        tokens += itertools.compress(document.tokens, in_answer)
    return torch.cat(pieces).to(data.device, torch.float32), torch.tensor(tokens, device=data.device)
