"""Write the whole target for an engine to serve: with its adapter merged in, or with a head among its tensors."""

import copy
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.core_model_loading import PrefixChange
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, cached_file

from draftsmith.errors import UserError, explained
from draftsmith.files import read_json, write_json
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.adapters.formats import Tensors
from draftsmith.heads.adapters.mtp import MtpAdapter
from draftsmith.heads.base import Head
from draftsmith.heads.folder import warn_if_other_weights
from draftsmith.heads.own_layer import FAMILIES, Naming
from draftsmith.integrations.base import cast
from draftsmith.integrations.target import ExportTarget
from draftsmith.ownership import holds_only
from draftsmith.target.spec import UNNAMED, fingerprint
from draftsmith.target.weights import file_of_each_tensor
from draftsmith.terminal import log

#: Engines build a multimodal model's processor from these as they start, even to serve text.
PROCESSOR_FILES = ("*processor_config.json",)
#: Lists the files that were written, so that a later export can tell the folder from a user's own.
RECORD_FILE = "draftsmith-merged.json"
#: What an engine may read besides the weights: configs, the processor, the tokenizer and its template.
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")


def merged_folder(export: Path) -> Path:
    """The folder beside `export` that is to hold the model. Refuses one that holds anything else."""
    export = export.resolve()
    folder = export.with_name(f"{export.name}-merged")
    if folder.exists() and not holds_only(folder, *recorded_files(folder)):
        raise UserError(
            f"{folder} holds files that export.merge_adapter did not write. Move them, or choose another export.path."
        )
    return folder


def record_files(folder: Path) -> None:
    write_json(folder / RECORD_FILE, {"files": sorted(path.name for path in folder.iterdir())})


def recorded_files(folder: Path) -> set[str]:
    record = folder / RECORD_FILE
    return {RECORD_FILE, *read_json(record).get("files", [])} if record.exists() else set()


def save_model(target: ExportTarget, head: Head, folder: Path) -> None:
    """Save the model with its tokenizer and processor, and warn if `head` was trained for other weights."""
    source = target.source
    dtype = target.merged_dtype
    model = replace(source, settings=replace(source.settings, dtype=dtype)).load_model()
    target.fingerprint = fingerprint(model)
    warn_if_other_weights(head, replace(source.spec, fingerprint=target.fingerprint))
    if target.loaded and dtype != target.stored_dtype:
        model = copy.deepcopy(model).to(getattr(torch, dtype))  # the caller's own stays as it is

    _under_own_names(model).save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)
    is_multimodal = model.config.get_text_config(decoder=True) is not model.config
    if is_multimodal and target.name == UNNAMED:
        log.warning("The model does not say where it came from. Save its processor beside it, as engines need that.")
    elif is_multimodal:
        copy_model_files(target.name, PROCESSOR_FILES, folder)
    log.info("The model is saved as target.dtype=%s loads it. An engine rounds it to the dtype that it runs in.", dtype)


def _under_own_names(model: PreTrainedModel) -> PreTrainedModel:
    """The text side of a multimodal checkpoint would be saved under the whole's names, which SGLang skips unread."""
    twin = copy.copy(model)
    if conversions := getattr(model, "_weight_conversions", None):
        twin._weight_conversions = [rule for rule in conversions if not isinstance(rule, PrefixChange)]
    return twin


def copy_model_files(model: str, patterns: Sequence[str], folder: Path) -> None:
    """Copy from a model's folder or repository. The hub's cache holds only the files that were asked for so far."""
    origin = Path(model)
    if not origin.is_absolute():
        with explained(f"Could not fetch the files that an engine needs of {model}", "Try again online."):
            origin = Path(huggingface_hub.snapshot_download(model, allow_patterns=list(patterns)))
    for pattern in patterns:
        for file in origin.glob(pattern):
            shutil.copyfile(file, folder / file.name)


def write_patched(adapter: Adapter[Head], target: ExportTarget, dtype: str, folder: Path) -> None:
    """A copy of the target with this MTP layer in place of its own."""
    assert isinstance(adapter, MtpAdapter)
    if target.source.gguf or getattr(target.source.config, "quantization_config", None):
        raise UserError(f"{target.name} is quantised or a GGUF file. Export with target.name=<its 16-bit original>.")
    if target.loaded or target.settings.adapter:
        save_model(target, adapter.head, folder)
    else:
        copy_model_files(target.name, SMALL_FILES, folder)
        for file in set(file_of_each_tensor(target.name).values()):
            shutil.copyfile(cached_file(target.name, file), folder / file)
    block = adapter.options["block"]
    naming = Naming.of(block)
    _replace_layer(adapter.model_tensors(naming, target.read_matrices), naming, dtype, folder)

    config = read_json(folder / CONFIG_NAME)
    (config.get("text_config") or config)[FAMILIES[block["model_type"]]] = 1
    write_json(folder / CONFIG_NAME, config)
    record_files(folder)


def _replace_layer(tensors: Tensors, naming: Naming, dtype: str, folder: Path) -> None:
    """A tensor goes to the shard that had it, or else to the last."""
    file_of = file_of_each_tensor(str(folder))
    new_file_of = {name: file_of.get(name, max(file_of.values())) for name in tensors}
    outdated = {name: file for name, file in file_of.items() if naming.holds(name)}
    added_bytes = 0
    for file in {*new_file_of.values(), *outdated.values()}:
        with safe_open(folder / file, framework="pt") as opened:
            metadata = opened.metadata()
        before = load_file(folder / file)
        after = {name: tensor for name, tensor in before.items() if name not in outdated}
        for name in (name for name in tensors if new_file_of[name] == file):
            exact = name.endswith("correction_bias")  # A router's bias decides between experts, so it is not rounded.
            after[name] = cast(name, tensors[name], "float32" if exact else dtype).contiguous()
        added_bytes += sum(tensor.nbytes for tensor in after.values()) - sum(one.nbytes for one in before.values())
        # The old file is still mapped, so it is replaced and not written over.
        save_file(after, folder / f".{file}", metadata=metadata)
        (folder / f".{file}").replace(folder / file)

    if (index_file := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        index = read_json(index_file)
        index["weight_map"] = {name: file for name, file in file_of.items() if name not in outdated} | new_file_of
        if "total_size" in index.get("metadata", {}):
            index["metadata"]["total_size"] += added_bytes
        write_json(index_file, index)
