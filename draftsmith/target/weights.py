"""Read a model's parameters one at a time, under transformers' names, so that the whole need not be in memory."""

import functools
import json
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from draftsmith.kernel.quantise import Weight, to_dtype
from draftsmith.target.adapter import adapted_modules
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import comes_quantised
from draftsmith.terminal import log

#: From this many values on, the matrices that heads share stay in the 16 bits that they are stored in.
LARGE_MATRIX = 2**26


class WeightReader(NamedTuple):
    """Gives each parameter in the precision that it is stored in."""

    read: Callable[[str], Weight]
    #: Whether the output matrix is the input embedding. It can be read under either name.
    tied: bool


def open_weights(source: ModelSource, skeleton: PreTrainedModel, names: Collection[str]) -> WeightReader:
    """A reader of these parameters: from the files if those hold them as the model runs them, or else by loading it."""
    source.check_unchanged()
    modules = {name.split(".")[-2] for name in names}
    as_stored = not source.in_memory and modules.isdisjoint(adapted_modules(source.settings.adapter))
    if as_stored and source.gguf and source.gguf.by_tensor:
        source.gguf.check_tensors(skeleton)
        return WeightReader(source.gguf.read, source.gguf.tied)
    if as_stored and not source.gguf and (reader := _open_safetensors(source, skeleton, names)):
        return reader
    if not source.in_memory:
        log.info("Loading all of %s, as its files do not hold the weights as it runs them.", source.name)
    # Of files that do not fit their config, loading says what is wrong.
    model = source.load_model()
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    return WeightReader(lambda name: model.get_parameter(name).detach(), tied)


def _open_safetensors(source: ModelSource, skeleton: PreTrainedModel, names: Collection[str]) -> WeightReader | None:
    """Of a sharded model on the hub, only the shards that are read are downloaded."""
    is_quantised = comes_quantised(source.config)
    if is_quantised and not source.with_vision:  # A vision tower is usually spared.
        return None
    model = str(source.settings.name)
    find = functools.cache(functools.partial(cached_file, model))  # Finding a file may ask the hub.
    files = file_of_each_tensor(model)
    # Files may use older names than the model does, as most multimodal ones do.
    renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
    expected = skeleton.state_dict()
    keys = {rename_source_key(key, renamings, [], skeleton.base_model_prefix, expected)[0]: key for key in files}

    def read(name: str) -> Tensor:
        # The file is mapped anew for each tensor, and so takes memory only while that tensor lives.
        with safe_open(find(files[keys[name]]), framework="pt") as file:
            return file.get_tensor(keys[name])

    # Either name may hold a tied matrix. As in transformers, two matrices that differ stay untied.
    stored = [name for name in embedding_names(skeleton) if name in keys]
    tied = bool(getattr(source.config, "tie_word_embeddings", False) and stored)
    tied = tied and (len(stored) == 1 or torch.equal(*map(read, stored)))
    if tied:
        keys |= dict.fromkeys(embedding_names(skeleton), keys[stored[0]])
    fits = all(name in keys and read(name).shape == expected[name].shape for name in names)
    fits = fits and not (is_quantised and any(read(name).dtype.itemsize == 1 for name in names))
    return WeightReader(read, tied) if fits else None


def file_of_each_tensor(model: str) -> dict[str, str]:
    """The name of the file that holds each tensor. As in transformers, a single file comes before shards."""
    if single_file := cached_file(model, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
        with safe_open(single_file, framework="pt") as file:
            return dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)
    index = Path(cached_file(model, SAFE_WEIGHTS_INDEX_NAME))
    files = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
    if any(Path(file).name != file for file in files.values()):
        raise OSError(f"{index} names a file outside its folder")
    return files


def embedding_names(model: PreTrainedModel) -> tuple[str, str]:
    """The names of the input embedding's weight and of the output matrix."""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def load_modules(source: ModelSource, skeleton: PreTrainedModel, modules: Collection[nn.Module]) -> None:
    """Give some modules of a skeleton the weights that they have in the loaded model, on the target's device."""
    prefixes = tuple(f"{name}." for name, module in skeleton.named_modules() if module in modules)
    names = [name for name, _ in skeleton.named_parameters(remove_duplicate=False) if name.startswith(prefixes)]
    embedding, output = embedding_names(skeleton)
    with source.explaining_errors():
        reader = open_weights(source, skeleton, names)

        @functools.cache
        def read(name: str) -> Tensor:
            weight = reader.read(name)
            return to_dtype(weight, _held_dtype(source, weight)).to(source.device)

        tensors = {name: read(embedding if reader.tied and name == output else name) for name in names}
        skeleton.load_state_dict(tensors, strict=False, assign=True)
    for module in modules:
        module.to(source.device)  # for its buffers, such as Gemma's scale


def load_vision_tower(source: ModelSource, loaded: PreTrainedModel | None) -> PreTrainedModel:
    """The `loaded` model if it has its tower, or else a skeleton with the weights of that alone."""
    if loaded is not None and hasattr(loaded.base_model, "get_image_features"):
        return loaded
    source = replace(source, with_vision=True)
    skeleton = source.build_skeleton()
    load_modules(source, skeleton, set(skeleton.base_model.children()) - {skeleton.get_decoder()})
    return skeleton


def _held_dtype(source: ModelSource, weight: Weight) -> torch.dtype:
    """The target's precision, unless that is left to us and would double a large matrix for nothing."""
    if source.settings.dtype != "auto" or source.dtype != torch.float32 or weight.shape.numel() < LARGE_MATRIX:
        return source.dtype
    if source.gguf and source.gguf.quantised_kinds:
        return torch.bfloat16
    return weight.dtype if isinstance(weight, Tensor) else source.dtype
