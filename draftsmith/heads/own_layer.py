"""Find the drafting layer that a model ships with. The folder of that model then serves as a head's folder."""

from pathlib import Path

from huggingface_hub import metadata_load
from transformers.utils import CONFIG_NAME, cached_file

from draftsmith.errors import UserError, first_line
from draftsmith.files import read_json
from draftsmith.heads.mtp.files import FAMILIES, layer_files
from draftsmith.target.gguf.file import is_gguf
from draftsmith.target.spec import UNNAMED, TargetSpec
from draftsmith.terminal import log

#: As the name of a head, this stands for the target's own layer, unless a folder is called so.
OWN_LAYER = "mtp"
OWN_LAYER_TITLE = "its own MTP layer"
CARD = "README.md"


def names_own_layer(name: object) -> bool:
    return name == OWN_LAYER and not Path(OWN_LAYER).exists()


def folder_with_layer(model: str) -> Path | None:
    """The model's folder, if its files hold a layer. From the hub, only the shards with that layer are fetched."""
    config_file = Path(cached_file(model, CONFIG_NAME))
    files = set(layer_files(model, read_json(config_file)).values())
    for file in files:
        cached_file(model, file)
    return config_file.parent if files else None


def shipped_layer(target: TargetSpec) -> Path | None:
    """The folder of the target, if its own files hold a layer."""
    if target.model == UNNAMED or is_gguf(target.model) or target.model_type not in FAMILIES:
        return None
    try:
        return folder_with_layer(target.model)
    except OSError:  # A model in memory may have no files, and other heads need none.
        return None


def find_own_layer(target: TargetSpec) -> Path:
    """The folder of the target or, as a fine-tune that transformers saved has lost the layer, of its base model."""
    if target.model_type not in FAMILIES:
        raise UserError(
            f"No MTP layer is known for {target.name} ({target.model_type}), only for {', '.join(FAMILIES)}. "
            "Train another head, such as head=eagle3."
        )
    advice = "Name a model that has one, such as its base, with train.init_from to train or drafter.head to decode."
    try:
        if folder := shipped_layer(target):
            return folder
        base = _base_model(target.model)
        if base and (folder := folder_with_layer(base)):
            log.info("%s has lost its MTP layer, so that of its base model %s is used.", target.model, base)
            return folder
    except (OSError, ValueError) as error:
        raise UserError(f"Could not look for the MTP layer of {target.name}: {first_line(error)}. {advice}") from error
    raise UserError(f"The safetensors files of {target.name} hold no MTP layer. {advice}")


def _base_model(model: str) -> str | None:
    """The one that its card names."""
    if model == UNNAMED or is_gguf(model):
        return None
    card = cached_file(model, CARD, _raise_exceptions_for_missing_entries=False)
    base = (metadata_load(card) or {}).get("base_model") if card else None
    first = base[0] if isinstance(base, list) and base else base
    return first if isinstance(first, str) else None
