"""Read parts of a model from its files, without its layers' weights."""

import copy

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from draftsmith.errors import UserError
from draftsmith.kernel.quantise import Weight, to_dtype
from draftsmith.target.source import ModelSource
from draftsmith.target.weights import embedding_names, keys_in, open_weights
from draftsmith.terminal import log

#: From this many values on, the matrices that heads share stay in the 16 bits that they are stored in.
LARGE_MATRIX = 2**26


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
        skeleton.generation_config = _read_generation_config(source)
    except Exception as error:
        raise source.load_error(error) from error
    return skeleton


def _read_generation_config(source: ModelSource) -> GenerationConfig:
    """As transformers reads it when it loads a model: from generation_config.json, or else from config.json."""
    if source.in_memory:
        return source.load_model().generation_config
    if source.gguf:
        return source.gguf.generation_config()
    name = str(source.settings.name)
    try:
        return GenerationConfig.from_pretrained(name)
    except OSError:
        return GenerationConfig.from_pretrained(name, config_file_name="config.json", _from_model_config=True)


def read_embedding_layers(source: ModelSource) -> tuple[nn.Embedding, nn.Linear]:
    """The input embedding and the output layer, with the weights that they have in the loaded model."""
    if source.in_memory:
        return _embedding_layers_of(source.load_model())
    skeleton = build_skeleton(source)
    layers = _embedding_layers_of(skeleton)
    if not _adapter_changes(source, skeleton, layers):
        try:
            if _fill_from_files(source, skeleton, *layers):
                return layers
        except UserError:
            raise
        except Exception as error:  # The hub client, JSON and safetensors each raise their own kinds.
            raise source.load_error(error) from error
    log.info("Loading all of %s, as its embeddings are not stored as it uses them.", source.name)
    return _embedding_layers_of(source.load_model())


def _embedding_layers_of(model: PreTrainedModel) -> tuple[nn.Embedding, nn.Linear]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def _adapter_changes(source: ModelSource, skeleton: PreTrainedModel, layers: tuple[nn.Module, ...]) -> bool:
    """Whether the adapter has any tensor for these layers: LoRA factors, a whole copy or some trained rows."""
    file = source.adapter_weights()
    if file is None:
        return False
    layer_names = {name.rpartition(".")[2] for name, module in skeleton.named_modules() if module in layers}
    return any(layer_names.intersection(key.split(".")) for key in keys_in(file))


def _fill_from_files(
    source: ModelSource, skeleton: PreTrainedModel, embedding: nn.Embedding, output: nn.Linear
) -> bool:
    """Give both layers their stored weights. False if those are missing, or need more than a change of dtype."""
    weights = open_weights(source, skeleton)
    if weights is None or list(embedding.children()):
        return False
    input_name, output_name = embedding_names(skeleton)
    if weights.shape_of(input_name) != embedding.weight.shape or weights.shape_of(output_name) != output.weight.shape:
        return False

    def read(name: str) -> nn.Parameter:
        weight = weights.read(name)
        return nn.Parameter(to_dtype(weight, _shared_dtype(source, weight)).to(source.device), requires_grad=False)

    embedding.weight = read(input_name)
    output.weight = embedding.weight if weights.tied else read(output_name)
    embedding.to(source.device)  # for its buffers, such as Gemma's scale
    return True


def _shared_dtype(source: ModelSource, weight: Weight) -> torch.dtype:
    """The target's precision, unless that is left to us and would double a large matrix for nothing."""
    if source.settings.dtype != "auto" or source.dtype != torch.float32 or weight.shape.numel() < LARGE_MATRIX:
        return source.dtype
    if source.gguf and source.gguf.quantised_kinds:
        return torch.bfloat16
    return weight.dtype if isinstance(weight, Tensor) else source.dtype
