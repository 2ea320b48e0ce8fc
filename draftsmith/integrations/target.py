"""The target of an export: what is read of it, and which model an engine must serve beside the head."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from transformers.utils import CONFIG_NAME, cached_file

from draftsmith.errors import UserError
from draftsmith.files import read_json
from draftsmith.paths import anchored
from draftsmith.target.chat import Chat
from draftsmith.target.config import TargetConfig
from draftsmith.target.info import TargetInfo
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import UNNAMED, SharedEmbeddings, TargetSpec

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
# What a command has in place of a model that is not on disk.
MERGED_PLACEHOLDER = "MERGED_MODEL"
SAVED_PLACEHOLDER = "SAVED_MODEL"
# Nearly all recent models are published in it.
USUAL_DTYPE = "bfloat16"


def local_file(name: str, file: str) -> Path | None:
    """A file of a folder, or of a hub repository as far as that has been downloaded."""
    try:
        return Path(cached_file(name, file, local_files_only=True))
    except (OSError, ValueError, TypeError):
        return None


@dataclass
class ExportTarget:
    """Many exports need nothing of the target's files, so they are opened on first use."""

    settings: TargetConfig
    #: The target, if it was passed as a loaded model.
    loaded: ModelSource | None = None
    #: Whether the head was made for a loaded model. Files of that model's name may hold other weights.
    was_in_memory: bool = False
    #: Where this export has written the whole model, with any adapter merged in.
    merged: Path | None = None
    #: `export.dtype`, which also holds for a model that the export writes.
    export_dtype: str = "auto"
    #: Of the weights that the export has written, if it had to load them.
    fingerprint: str | None = None

    @classmethod
    def of(cls, made_for: TargetSpec, settings: TargetConfig, loaded: ModelSource | None = None) -> "ExportTarget":
        """The target that `settings` name, or else the one that the head was `made_for`."""
        if loaded:
            return cls(loaded.settings, loaded, was_in_memory=True)
        name = anchored(settings.name or made_for.model)
        adapter = settings.adapter
        if not adapter and name == anchored(made_for.model):
            adapter = made_for.adapter  # naming the base model again does not make it the head's target
        return cls(
            replace(settings, name=name, adapter=anchored(adapter), device="cpu", device_map=None, quantization="none")
        )

    @property
    def name(self) -> str:
        """The model without its adapter: a hub id, or a path that holds from any directory."""
        return str(self.settings.name)

    @property
    def served(self) -> str:
        """What an engine is to load. It is never a model that is known to have other weights than the target."""
        if self.merged:
            return str(self.merged)
        if self.settings.adapter:
            return MERGED_PLACEHOLDER
        return SAVED_PLACEHOLDER if self.name == UNNAMED else self.name

    @property
    def shared(self) -> str:
        """`served` for a file that others read. They have a local model at some other path, and no merged one."""
        served = replace(self, merged=None).served
        return f"path/to/{Path(served).name}" if Path(served).is_absolute() else served

    def in_words(self, show: Callable[[str], str] = str) -> str:
        """`show` gives the form in which a name or a path appears."""
        adapter = self.settings.adapter
        return f"{show(self.name)} with the adapter {show(adapter)}" if adapter else show(self.name)

    def note(self, show: Callable[[str], str] = str) -> str | None:
        """What must be known of the model that `served` names."""
        if self.served == MERGED_PLACEHOLDER:
            return f"{MERGED_PLACEHOLDER} stands for {self.in_words(show)} merged in"
        if self.served == SAVED_PLACEHOLDER:
            return f"{SAVED_PLACEHOLDER} stands for a folder with the loaded model that the head was made for"
        if self.was_in_memory and not self.merged:
            return f"The head was made for a loaded model, and {show(self.name)} may hold other weights"
        return None

    @property
    def merged_dtype(self) -> str:
        """The precision to write the model in. Unless one is named, it is one that rounds nothing."""
        if self.export_dtype in FLOAT_DTYPES:
            return self.export_dtype
        if self.loaded:
            return self.stored_dtype
        # An adapter's update is often smaller than the gap between two 16-bit weights.
        return "float32" if self.settings.dtype == "auto" else self.settings.dtype

    @functools.cached_property
    def source(self) -> ModelSource:
        return self.loaded or ModelSource.find(self.settings)

    @functools.cached_property
    def info(self) -> TargetInfo:
        return TargetInfo.read(self.source)

    def read_matrices(self) -> SharedEmbeddings:
        return SharedEmbeddings(self.info.frozen.embedding.cpu(), self.info.frozen.unembedding.cpu())

    @functools.cached_property
    def chat(self) -> Chat | None:
        """None unless the model is on this machine."""
        with suppress(UserError):
            if self.loaded or local_file(self.name, "tokenizer_config.json"):
                return self.source.chat
        return None

    @functools.cached_property
    def stored_dtype(self) -> str:
        """The precision that an engine finds in the model's config. The hub is not asked for it."""
        if self.loaded:
            return str(self.loaded.dtype).removeprefix("torch.")
        file = local_file(self.name, CONFIG_NAME)
        config = read_json(file) if file else {}
        for part in (config, config.get("text_config") or {}):
            dtype = part.get("dtype") or part.get("torch_dtype")
            if dtype in FLOAT_DTYPES:
                return str(dtype)
        return USUAL_DTYPE
