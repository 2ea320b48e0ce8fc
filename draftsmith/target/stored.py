"""Read parts of a model from its files, without its layers' weights."""

import copy
import json
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from draftsmith.target.source import ModelSource
from draftsmith.terminal import log


def build_skeleton(source: ModelSource) -> PreTrainedModel:
    """The model with its generation config and its buffers. Its parameters are on the meta device, and take no room."""
    dtype = source.dtype
    config = copy.deepcopy(source.config)  # Building writes to it.
    try:
        # Some layers draw their initial values before they move to the meta device, which must not disturb a seed.
        with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
            skeleton = source.auto_class.from_config(
                config, dtype=dtype, trust_remote_code=source.settings.trust_remote_code
            )
        skeleton.generation_config = _read_generation_config(str(source.settings.name))
    except Exception as error:
        raise source.load_error(error) from error
    return skeleton


def _read_generation_config(name: str) -> GenerationConfig:
    """As transformers reads it when it loads a model: from generation_config.json, or else from config.json."""
    try:
        return GenerationConfig.from_pretrained(name)
    except OSError:
        return GenerationConfig.from_pretrained(name, config_file_name="config.json", _from_model_config=True)


def read_embedding_layers(source: ModelSource, skeleton: PreTrainedModel) -> tuple[nn.Embedding, nn.Linear]:
    """The input embedding and the output layer, with the weights that they have in the loaded model."""
    layers = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    if not _adapter_changes(source, skeleton, layers):
        try:
            if _fill_from_files(source, skeleton, *layers):
                return layers
        except Exception as error:  # The hub client, JSON and safetensors each raise their own kinds.
            raise source.load_error(error) from error
    log.info("Loading all of %s, as its embeddings are not stored as it uses them.", source.name)
    model = source.load_model()
    return model.get_input_embeddings(), model.get_output_embeddings()


def _adapter_changes(source: ModelSource, skeleton: PreTrainedModel, layers: tuple[nn.Module, ...]) -> bool:
    """Whether the adapter has any tensor for these layers: LoRA factors, a whole copy or some trained rows."""
    file = source.adapter_weights()
    if file is None:
        return False
    layer_names = {name.rpartition(".")[2] for name, module in skeleton.named_modules() if module in layers}
    return any(layer_names.intersection(key.split(".")) for key in _keys_in(file))


def _fill_from_files(
    source: ModelSource, skeleton: PreTrainedModel, embedding: nn.Embedding, output: nn.Linear
) -> bool:
    """Give both layers their stored weights. False if those are missing, or need more than a change of dtype."""
    if getattr(source.config, "quantization_config", None) or list(embedding.children()):
        return False
    files = _WeightFiles(source, skeleton)
    input_weight = files.read_weight(embedding)
    output_weight = files.read_weight(output)
    if getattr(source.config, "tie_word_embeddings", False):
        # Either name may hold the tied matrix. As in transformers, two matrices that differ stay untied.
        if input_weight is None:
            input_weight = output_weight
        elif output_weight is None or torch.equal(input_weight, output_weight):
            output_weight = input_weight
    if input_weight is None or output_weight is None:
        return False
    if input_weight.shape != embedding.weight.shape or output_weight.shape != output.weight.shape:
        return False
    embedding.weight = nn.Parameter(input_weight, requires_grad=False)
    output.weight = nn.Parameter(output_weight, requires_grad=False)
    embedding.to(source.device)  # for its buffers, such as Gemma's scale
    return True


class _WeightFiles:
    """A model's safetensors files. Of a sharded model on the hub, only the shards that are read are downloaded."""

    def __init__(self, source: ModelSource, skeleton: PreTrainedModel) -> None:
        self.source = source
        self.name = str(source.settings.name)
        self.module_names = {module: name for name, module in skeleton.named_modules()}
        self.file_of_key = self._read_index()
        # Files may use older names than the model does, as most multimodal ones do.
        renamings = [rule for rule in get_model_conversion_mapping(skeleton) if isinstance(rule, WeightRenaming)]
        parameters = skeleton.state_dict()
        self.key_of_parameter = {
            rename_source_key(key, renamings, [], skeleton.base_model_prefix, parameters)[0]: key
            for key in self.file_of_key
        }

    def _read_index(self) -> dict[str, str]:
        """The name of the file that holds each tensor. As in transformers, a single file comes before shards."""
        single_file = cached_file(self.name, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False)
        if single_file:
            return dict.fromkeys(_keys_in(single_file), SAFE_WEIGHTS_NAME)
        index = Path(cached_file(self.name, SAFE_WEIGHTS_INDEX_NAME))
        return json.loads(index.read_text(encoding="utf-8"))["weight_map"]

    def read_weight(self, layer: nn.Module) -> Tensor | None:
        """The stored weight of one of the skeleton's layers, on the source's device and in its dtype."""
        key = self.key_of_parameter.get(f"{self.module_names[layer]}.weight")
        if key is None:
            return None
        with safe_open(cached_file(self.name, self.file_of_key[key]), framework="pt") as file:
            return file.get_tensor(key).to(self.source.device, self.source.dtype)


def _keys_in(path: str) -> list[str]:
    with safe_open(path, framework="pt") as file:
        return list(file.keys())
