"""Move an EAGLE-3 head to another model with the same tokenizer.

A head reads its model only through `fc`. So its own model reads the target's answers, and a ridge regression finds the
`fc` that gives the same states from the target's features. The head keeps its width, embedding and output matrix.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.data.shards import Entry
from draftsmith.errors import UserError
from draftsmith.heads.base import Head
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.heads.eagle3.regression import add_product, regress
from draftsmith.heads.folder import build_head, find_head, head_target, load_head, warn_if_other_weights
from draftsmith.heads.foreign import named_model
from draftsmith.heads.layers import channel_rms
from draftsmith.paths import without_folders
from draftsmith.target.info import TargetInfo
from draftsmith.target.runner import StaticRunner
from draftsmith.target.small_model import OtherTokenizer, open_small_model
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import Target
from draftsmith.target.vision.spans import without_images
from draftsmith.terminal import log
from draftsmith.train.batches import grouped, signals_of
from draftsmith.train.dataset import TrainingData

#: The regression reads at most this many positions for each channel of the target, a piece at a time.
POSITIONS_PER_CHANNEL = 24
PIECE_POSITIONS = 2048
#: The ridge, where there is one position for each input. It falls as there are more.
RIDGE = 0.2
NAME_ITS_MODEL = "To move a head here from another model, name that model with train.proxy=<hub id or folder>."


@dataclass(frozen=True)
class Move:
    """A trained `head`, and the `model` that it was trained for."""

    folder: Path
    head: Eagle3
    model: ModelSource

    @classmethod
    def find(cls, name: str, target: ModelSource, model: ModelSource | None = None) -> "Move | None":
        """None if the head `name` fits the target as it is. `model` is its own, where that is given."""
        folder = find_head(name)
        model = model or _own_model(folder, target)
        if model is None:
            return None
        head = load_head(folder, model.spec, target.settings.trust_remote_code)
        if type(head) is not Eagle3:
            raise UserError(
                f"The head in {folder} was made for {model.name} ({model.spec.shape}), and only an eagle3 head can "
                f"move to {target.name}. Use that model, or train a head for this one."
            )
        return cls(folder, head, model)

    def new_head(self, target: TargetSpec, taps: list[int] | None) -> Head:
        """The head's shape on `target`. `fit` gives it its weights."""
        shape = asdict(self.head.shape)
        width = shape.pop("hidden_size")
        options: dict[str, Any] = self.head.options | {
            "taps": taps,
            "shape": shape,
            "width": None if width == target.hidden_size else width,
            "vocab_size": int((self.head.vocabulary < target.vocab_size).sum()),
            "own_embedding": True,
            "own_output": True,
            # The regression takes their place.
            "norm_before_fc": False,
            "fc_norm": False,
        }
        options.setdefault("embedding_from", without_folders(self.model.spec.model))
        return build_head(target, options)

    @torch.no_grad()
    def fit(self, moved: Head, data: TrainingData) -> None:
        """Give `moved`, which is from `new_head`, the head's weights and an `fc` for the target's features."""
        assert isinstance(moved, Eagle3)
        log.info("Moving the head from %s, which reads the target's answers for that.", self.model.name)
        model = Target.load(self.model)
        warn_if_other_weights(self.head, model.spec)
        self.head.to(data.device).attach(model.frozen)
        weights = self.head.state_dict() | self._matrices(model, moved.target) | self._fit_fc(model, moved, data)
        moved.load_state_dict({name: weights[name] for name in moved.state_dict()})

    def _matrices(self, model: TargetInfo, target: TargetSpec) -> dict[str, Tensor]:
        """The embedding and the output matrix, for the target's vocabulary, which may be padded otherwise."""
        head = self.head
        embedding = head.own_embedding
        if embedding is None:  # The head norms it, so a model's scaling of it does not matter.
            embedding = model.raw_embedding.to(self.model.config.dtype or model.dtype)
        kept = head.vocabulary < target.vocab_size
        return {
            "own_embedding": F.pad(embedding, (0, 0, 0, target.vocab_size - len(embedding))),
            "vocabulary": head.vocabulary[kept],
            "lm_head.weight": head.readout(0)[0].weight[kept],
        }

    def _fit_fc(self, model: Target, moved: Eagle3, data: TrainingData) -> dict[str, Tensor]:
        width, inputs = moved.fc.weight.shape
        device = data.device if data.device.type == "cuda" else "cpu"  # not every accelerator has the decompositions
        gram, cross = torch.zeros(inputs, inputs, device=device), torch.zeros(inputs, width, device=device)
        backend = model.data_backend()
        columns = data.tap_columns(moved.taps)

        def positions_of(entry: Entry) -> int:
            return min(entry.length - 1, model.spec.context)

        def read(entry: Entry) -> tuple[Tensor, Tensor, Tensor]:
            """For each position: the target's features, the state that the head is used to, and if it is an answer."""
            (document,) = data.features.fetch([entry])
            length = positions_of(entry)
            # A token that only the target has stands in as the last one.
            text = [min(token, model.spec.vocab_size - 1) for token in document.tokens[:length]]
            text = text if backend.vision_tower else without_images(text)
            own_features = StaticRunner(backend, self.head.taps, [length]).prefill([text]).features
            states = self.head.fuse(own_features.to(data.device, torch.float32))
            features = signals_of(document).features[:length, columns].flatten(1).float()  # [positions, taps * width]
            return features, states, torch.tensor(document.loss_mask[:length])

        sample = next(grouped(data.training, positions_of, POSITIONS_PER_CHANNEL * moved.target.hidden_size))
        scale = None
        for piece in grouped(sample, positions_of, PIECE_POSITIONS):
            features, states, in_answer = (torch.cat(parts).to(device) for parts in zip(*map(read, piece), strict=True))
            if scale is None:
                scale = 1 / channel_rms(features[in_answer] if in_answer.any() else features)
            features = features * scale
            # The features of a document's first token are far larger than all others, and must not count for more.
            weights = 1 / features.square().mean(1, keepdim=True).sqrt().clamp_min(1)  # [positions, 1]
            features = features * weights
            add_product(gram, features, features)
            add_product(cross, features, states * weights)
        assert scale is not None
        count = sum(map(positions_of, sample))
        return {"fc.weight": regress(gram / count, cross / count, RIDGE * inputs / count).T, "input_scale": scale}


def _own_model(folder: Path, target: ModelSource) -> ModelSource | None:
    """The model that a head names, if the head does not fit the target. A head may not ask for remote code."""
    if made_for := head_target(folder):
        name, adapter = made_for.model, made_for.adapter
        if made_for.shape == target.spec.shape:
            _compare_local_tokenizer(name, target)
            return None
    else:
        try:
            load_head(folder, target.spec)
            return None
        except UserError as error:
            if not (named := named_model(folder)):
                raise UserError(f"{error} {NAME_ITS_MODEL}") from error
            name, adapter = named, None
    log.info("The head in %s was made for %s, so it will be moved to %s.", folder, name, target.name)
    try:
        model = open_small_model(target, name)
        return ModelSource.find(replace(model.settings, adapter=adapter)) if adapter else model
    except UserError as error:
        hint = "" if isinstance(error, OtherTokenizer) else f" {NAME_ITS_MODEL}"
        raise UserError(f"The head in {folder} was made for {name}, and cannot move here. {error}{hint}") from error


def _compare_local_tokenizer(name: str, target: ModelSource) -> None:
    """A warm start does not need the head's own model, so that is looked at only if it is at hand."""
    if name != target.settings.name and Path(name).is_absolute():
        try:
            open_small_model(target, name)
        except OtherTokenizer:
            raise
        except UserError:
            return
