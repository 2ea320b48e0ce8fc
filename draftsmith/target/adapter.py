"""What a PEFT adapter says about the model that it belongs to."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

from draftsmith.errors import UserError, first_line

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# The names that models give their input embedding and their output layer.
EMBEDDING_LAYERS = {"embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings", "embeddings"}


def base_of(name: str) -> str | None:
    """The model that an adapter was trained on, if `name` is an adapter's folder or hub id and not a model's."""
    if Path(name).is_file() or _file(name, CONFIG_NAME):
        return None
    config = _file(name, ADAPTER_CONFIG)
    if config is None:
        return None
    try:
        base = json.loads(Path(config).read_text(encoding="utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise UserError(f"{name} is an adapter that names no model. Give target.name=<model> target.adapter={name}.")
    # A relative path was typed where the adapter was trained, most likely in a folder above it.
    for start in (Path.cwd(), *Path(name).absolute().parents):
        if (start / base / CONFIG_NAME).is_file():
            return str(start / base)
    if base.startswith(("/", ".")):
        raise UserError(
            f"{name} is an adapter for {base}, which is not here. Give target.name=<model> target.adapter={name}."
        )
    return base


def vocabulary_size(adapter: str) -> int | None:
    """The rows of the embedding that the adapter brings, as one that was trained with added tokens does."""
    weights = _file(adapter, ADAPTER_WEIGHTS)
    if weights is None:
        return None
    try:
        with safe_open(weights, framework="pt") as file:
            for key in list(file.keys()):
                # A whole matrix, and no LoRA factor: `lm_head.weight`, or `lm_head.base_layer.weight`.
                path = [part for part in key.split(".") if part not in ("base_layer", "token_adapter")]
                if path[-1] == "weight" and path[-2] in EMBEDDING_LAYERS:
                    return file.get_slice(key).get_shape()[0]
    except (SafetensorError, OSError) as error:
        raise UserError(f"{weights} is cut off or damaged ({first_line(error)}). Restore it.") from error
    return None


def resize_for(model: PreTrainedModel, adapter: str) -> None:
    """Give the model's embedding and output layer as many rows as the adapter's, which then replace them."""
    rows = vocabulary_size(adapter)
    if rows and rows != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)


def _file(name: str, file: str) -> str | None:
    """None also for a name that cannot be reached, which whoever opens it next explains."""
    try:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):
        return None
