"""PEFT adapters: what one says about its model, and merging it in."""

import json
import re
from pathlib import Path

from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

from draftsmith.errors import UserError, explained

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# The names that models give their input embedding and their output layer.
EMBEDDING_LAYERS = {"embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings", "embeddings"}
SAVED_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
ADVICE = "Give a PEFT folder made for this model."


def base_of(name: str) -> str | None:
    """The model that an adapter was trained on, if `name` is an adapter's folder or hub id and not a model's."""
    config = None if find_file(name, CONFIG_NAME) else find_file(name, ADAPTER_CONFIG)
    if config is None:
        return None
    try:
        base = json.loads(Path(config).read_text(encoding="utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    fix = f"Give target.name=<model> target.adapter={name}."
    if not base or not isinstance(base, str):
        raise UserError(f"{name} is an adapter that names no model. {fix}")
    # A relative path was typed where the adapter was trained, most likely in a folder above it.
    for start in (Path.cwd(), *Path(name).absolute().parents):
        if (start / base / CONFIG_NAME).is_file():
            return str(start / base)
    if base.startswith(("/", ".")):
        raise UserError(f"{name} is an adapter for {base}, which is not here. {fix}")
    return base


def _shapes(adapter: str) -> dict[str, list[int]]:
    """Raises if there is no safetensors file, where peft would go on to load a pickle."""
    with explained(f"Could not apply the adapter {adapter!r}", ADVICE):
        path = cached_file(adapter, ADAPTER_WEIGHTS)
    with explained(f"The adapter {adapter} is cut off or damaged", "Restore it."), safe_open(path, "pt") as file:
        return {key: file.get_slice(key).get_shape() for key in list(file.keys())}


def adapted_modules(adapter: str | None) -> set[str]:
    """The last names of the modules for which it has any tensor: LoRA factors, a whole copy or some trained rows."""
    return {part for key in _shapes(adapter) for part in key.split(".")} if adapter else set()


def vocabulary_size(adapter: str) -> int | None:
    """The rows of the embedding that the adapter brings, as one that was trained with added tokens does."""
    for key, shape in _shapes(adapter).items():
        # A whole matrix, and no LoRA factor: `lm_head.weight`, or `lm_head.base_layer.weight`.
        path = [part for part in key.split(".") if part not in ("base_layer", "token_adapter")]
        if path[-1] == "weight" and path[-2] in EMBEDDING_LAYERS:
            return shape[0]
    return None


def merge_adapter(model: PreTrainedModel, adapter: str) -> PreTrainedModel:
    from peft import PeftModel  # slow to import

    rows = vocabulary_size(adapter)
    if rows and rows != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)  # The adapter's own rows then replace them.
    with explained(f"Could not apply the adapter {adapter!r}", ADVICE):
        tuned = PeftModel.from_pretrained(model, adapter, strict_adapter_check="ignore")
        # peft only warns of names that fit no layer, and its strict check refuses the copies that it saves itself.
        report = tuned.load_adapter(adapter, "default", strict_adapter_check="ignore")
        strays = [key for key in report.unexpected_keys if not SAVED_COPY.search(key)]
        if misfits := report.missing_keys + strays:
            raise ValueError(f"{len(misfits)} tensors fit no layer or are missing, such as {misfits[0]}")
        return tuned.merge_and_unload()


def find_file(name: str, file: str) -> str | None:
    """A file of a folder or a hub repository. None also for a name that cannot be reached, which opening explains."""
    try:
        return None if Path(name).is_file() else cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):
        return None
