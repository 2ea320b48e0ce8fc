"""A model's weights, read one at a time under transformers' names, so that the whole is never in memory."""

import functools
import json
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from draftsmith.kernel.quantise import Weight
from draftsmith.target.gguf.model import GgufModel
from draftsmith.target.source import ModelSource


class Weights(Protocol):
    """The parameters of a model, on the CPU and as they are stored."""

    @property
    def tied(self) -> bool:
        """Whether the output matrix is the input embedding. It can be read under either name."""
        ...

    def shape_of(self, name: str) -> torch.Size | None:
        """None if the parameter is missing."""
        ...

    def read(self, name: str) -> Weight: ...


def open_weights(source: ModelSource, skeleton: PreTrainedModel) -> Weights | None:
    """The weights in the model's files, without any adapter. None if only transformers can read them."""
    if source.gguf:
        return GgufWeights(source.gguf, skeleton) if source.gguf.by_tensor else None
    if getattr(source.config, "quantization_config", None):
        return None
    return SafetensorsWeights(source, skeleton)


def embedding_names(model: PreTrainedModel) -> tuple[str, str]:
    """The names of the input embedding's weight and of the output matrix."""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def keys_in(path: str) -> list[str]:
    with safe_open(path, framework="pt") as file:
        return list(file.keys())


def file_of_each_tensor(model: str) -> dict[str, str]:
    """The name of the file that holds each tensor. As in transformers, a single file comes before shards."""
    single_file = cached_file(model, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False)
    if single_file:
        return dict.fromkeys(keys_in(single_file), SAFE_WEIGHTS_NAME)
    index = Path(cached_file(model, SAFE_WEIGHTS_INDEX_NAME))
    files = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
    if any(Path(file).name != file for file in files.values()):
        raise OSError(f"{index} names a file outside its folder")
    return files


class SafetensorsWeights:
    """Of a sharded model on the hub, only the shards that are read are downloaded."""

    def __init__(self, source: ModelSource, skeleton: PreTrainedModel) -> None:
        self.name = str(source.settings.name)
        # Finding a file of the hub may ask the server, so each is found once.
        self._find = functools.cache(functools.partial(cached_file, self.name))
        self.file_of_key = file_of_each_tensor(self.name)
        # Files may use older names than the model does, as most multimodal ones do.
        renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
        parameters = skeleton.state_dict()
        self.key_of_parameter = {
            rename_source_key(key, renamings, [], skeleton.base_model_prefix, parameters)[0]: key
            for key in self.file_of_key
        }
        self.tied = bool(getattr(source.config, "tie_word_embeddings", False)) and self._tie(*embedding_names(skeleton))

    def _tie(self, *names: str) -> bool:
        """Either name may hold the tied matrix. As in transformers, two matrices that differ stay untied."""
        stored = [name for name in names if name in self.key_of_parameter]
        if not stored or (len(stored) == 2 and not torch.equal(*map(self.read, stored))):
            return False
        self.key_of_parameter |= dict.fromkeys(names, self.key_of_parameter[stored[0]])
        return True

    def shape_of(self, name: str) -> torch.Size | None:
        key = self.key_of_parameter.get(name)
        if key is None:
            return None
        with safe_open(self._find(self.file_of_key[key]), framework="pt") as file:
            return torch.Size(file.get_slice(key).get_shape())

    def read(self, name: str) -> Tensor:
        key = self.key_of_parameter[name]
        # The file is mapped anew for each tensor, and so takes memory only while that tensor lives.
        with safe_open(self._find(self.file_of_key[key]), framework="pt") as file:
            return file.get_tensor(key)


class GgufWeights:
    """Opening them checks the file against the model."""

    def __init__(self, gguf: GgufModel, skeleton: PreTrainedModel) -> None:
        gguf.check_tensors(skeleton)
        self.tied = gguf.tied
        self._gguf = gguf
        self._shapes = {name: value.shape for name, value in skeleton.named_parameters(remove_duplicate=False)}

    def shape_of(self, name: str) -> torch.Size | None:
        return self._shapes.get(name)

    def read(self, name: str) -> Weight:
        return self._gguf.read(name)


class LoadedWeights:
    """Those of a model that is whole in memory."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        self._parameters = dict(model.named_parameters(remove_duplicate=False))

    def shape_of(self, name: str) -> torch.Size | None:
        return self._parameters[name].shape if name in self._parameters else None

    def read(self, name: str) -> Tensor:
        return self._parameters[name].detach()
