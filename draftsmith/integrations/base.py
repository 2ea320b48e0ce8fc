"""What an integration provides, and the parts that most of them share."""

import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.files import write_json
from draftsmith.heads.adapters.base import Adapter, HeadFiles
from draftsmith.heads.adapters.block import BlockAdapter
from draftsmith.heads.base import Head
from draftsmith.heads.folder import load_head
from draftsmith.integrations.target import FLOAT_DTYPES, ExportTarget
from draftsmith.target.gguf.file import is_gguf

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# Stands in a command for the model that a GGUF target was made from.
ORIGINAL_PLACEHOLDER = "ORIGINAL_MODEL"
# The names of drafting modes that more than one engine has.
HEAD = "head"
QUANTISED_HEAD = "quantised head"
NGRAMS = "n-grams"
DRAFT_MODEL = "small model"

DraftCounts = Counter[str]
"""An engine's own count of its `rounds`, and of the tokens `proposed` and `accepted`. It omits rounds with no draft."""


class PrecisionError(UserError):
    """An export that a finer precision might save."""


@dataclass(frozen=True)
class ExportedHead:
    """All that an engine's draft flags say of a head, or of a small model that drafts in its place."""

    #: None for a head that lies inside its target's files.
    path: Path | None
    #: The engine's name for the algorithm, in lower case.
    method: str
    #: For a head that drafts a block in one pass: its block size less the tokens that it drafts, 0 or 1.
    block_overhead: int | None = None


@dataclass(frozen=True)
class DraftMode:
    """One way for an engine to draft."""

    name: str
    #: The most tokens that a round drafts.
    drafted: int
    #: What to add to the command that serves the target plainly.
    flags: tuple[str, ...] = ()
    uses_head: bool = True


class Integration(ABC):
    """A program that runs exported heads. What goes into its format for a head comes from that head's adapter."""

    #: Its value of `export.format`.
    format: ClassVar[str]
    #: The files that `write` makes.
    files: ClassVar[tuple[str, ...]] = (CONFIG_FILE, WEIGHTS_FILE)
    #: Whether its command takes a hub id in place of the export's folder.
    reads_hub: ClassVar[bool] = True
    #: The values of `export.dtype` that it reads.
    dtypes: ClassVar[tuple[str, ...]] = FLOAT_DTYPES
    #: The value of `eval.engine` that measures it, or else its name.
    engine: ClassVar[str]
    #: The program and version whose source `exposes_layers` follows.
    checked_version: ClassVar[str]

    def requirements(self, adapter: Adapter[Head], target: ExportTarget) -> list[str]:
        """What its command needs, such as the oldest version that the export has been checked against."""
        return [f"Use {self.checked_version} or later."]

    def obstacles(self, head: Head) -> list[str]:
        """Why it would run this head wrongly, whatever the head's kind."""
        return []

    def exposes_layers(self, adapter: Adapter[Head]) -> bool | None:
        """Whether it can hand the target's hidden layers to this kind of head. None if that was not looked up."""
        return True

    def auto_dtypes(self, target: ExportTarget) -> list[str]:
        """The precisions that `export.dtype=auto` tries, in order. A head runs in its target's."""
        return list(dict.fromkeys([target.stored_dtype, "float32"]))

    def head_files(self, adapter: Adapter[Head], target: ExportTarget) -> HeadFiles:
        return getattr(adapter, self.format)(target.read_matrices)

    def write(self, adapter: Adapter[Head], target: ExportTarget, dtype: str, folder: Path) -> None:
        """Write `files` into `folder`: by default, as transformers saves a model."""
        config, tensors = self.head_files(adapter, target)
        tensors = {name: cast(name, tensor, dtype).cpu().contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
        write_json(folder / CONFIG_FILE, config | {"dtype": dtype})

    def read_back(self, adapter: Adapter[Head], target: ExportTarget, folder: Path) -> Head:
        """The head that the files in `folder` hold."""
        return load_head(folder, adapter.head.target)

    def head_path(self, export: Path) -> Path:
        """What the program is given as the head, for the export in a folder."""
        return export

    @abstractmethod
    def serve_command(self, adapter: Adapter[Head], target: ExportTarget, model: str, export: Path) -> str:
        """How to serve `model`, which stands for the target, with the head in the folder `export`."""

    def model_argument(self, model: str) -> tuple[str, str | None]:
        """What the command has for `model`, and a note if that is a placeholder, as for a model in another format."""
        if is_gguf(model):
            return ORIGINAL_PLACEHOLDER, f"{ORIGINAL_PLACEHOLDER} stands for the model that {model} was made from"
        return model, None


class ServerIntegration(Integration):
    """An integration with an HTTP server, which `eval.engine` can measure."""

    #: Its name, as people write it.
    title: ClassVar[str]
    #: Its name for drafting with a small language model, as an `ExportedHead.method`.
    draft_model_method: ClassVar[str]
    #: Where the server tells its version: a page of JSON, and the key in it.
    version_field: ClassVar[tuple[str, str]]
    #: Patterns, as `fnmatch` reads them, for every flag that turns drafting on or tunes it.
    draft_flag_patterns: ClassVar[tuple[str, ...]]
    #: What the server needs in order to publish its counters.
    counter_flags: ClassVar[tuple[str, ...]] = ()
    #: The prefix of its counters on the page `/metrics`. None if each reply has the counts instead.
    metrics_prefix: ClassVar[str | None] = None
    completion_path: ClassVar[str]
    #: The key under which `/detokenize` returns the text.
    detokenized_key: ClassVar[str]
    #: The flags that take a chat template's file, and one of `tool_parsers`.
    template_flag: ClassVar[str] = "--chat-template"
    tool_flag: ClassVar[str] = "--tool-call-parser"
    #: Its names for the families in `serve/response_templates.yaml`, if it must be told.
    tool_parsers: ClassVar[dict[str | None, str]] = {}

    @abstractmethod
    def lora_flags(self, name: str, path: str, rank: int) -> tuple[list[str], str]:
        """The flags that apply a LoRA to the base model, and what else that takes."""

    @abstractmethod
    def plain_command(self, model: str, target: ExportTarget) -> list[str]:
        """Serves `model` without drafts."""

    @abstractmethod
    def head_flags(self, head: ExportedHead, drafted: int) -> tuple[str, ...]:
        """The flags that make the head draft a chain of this length in every round."""

    def other_modes(self, head: ExportedHead, lengths: Sequence[int]) -> list[DraftMode]:
        """Its other ways to draft that are worth a try, given the draft lengths being measured."""
        return []

    @abstractmethod
    def completion_request(self, prompt: list[int], max_new_tokens: int) -> dict[str, Any]:
        """Asks for greedy decoding, with no prefix cache."""

    @abstractmethod
    def read_completion(self, reply: Any) -> tuple[list[int], DraftCounts]:
        """The new tokens. The counts are empty if the server keeps totals instead."""

    def serve_command(self, adapter: Adapter[Head], target: ExportTarget, model: str, export: Path) -> str:
        head = self.exported(adapter, self.head_path(export))
        return shlex.join([*self.plain_command(model, target), *self.head_flags(head, adapter.draft_tokens)])

    def exported(self, adapter: Adapter[Head], path: Path) -> ExportedHead:
        overhead = int(not adapter.samples_from_anchor) if isinstance(adapter, BlockAdapter) else None
        method = adapter.served_as.get(self.format, adapter.method)
        return ExportedHead(None if adapter.head.ships_with_target else path, method, overhead)

    def is_draft_flag(self, flag: str) -> bool:
        return any(fnmatchcase(flag, pattern) for pattern in self.draft_flag_patterns)

    def read_metrics(self, page: str) -> DraftCounts:
        """The running totals, summed over data-parallel replicas. vLLM named them, and llama.cpp took its names."""
        counters = {"drafts": "rounds", "draft_tokens": "proposed", "accepted_tokens": "accepted"}
        keys = {f"{self.metrics_prefix}:spec_decode_num_{counter}_total": key for counter, key in counters.items()}
        totals = DraftCounts()
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                if sample.name in keys:
                    totals[keys[sample.name]] += round(sample.value)
        return totals


def cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    """A tensor in one of `FLOAT_DTYPES`, unless it holds whole numbers."""
    if not tensor.is_floating_point():
        return tensor
    rounded = tensor.to(getattr(torch, dtype))
    if not tensor.isfinite().all():
        raise UserError(f"{name} holds values that are not finite. Restore or retrain the head.")
    if not rounded.isfinite().all():
        raise PrecisionError(
            f"{name} holds values up to {float(tensor.abs().max()):.3g}, which overflow {dtype}. "
            "Use export.dtype=bfloat16 or float32."
        )
    return rounded


def listed(adapter: Adapter[Head], supported: str, unsupported: str) -> bool | None:
    """Which of two lists of `model_type`s has the head's target, if either does."""
    known = dict.fromkeys(supported.split(), True) | dict.fromkeys(unsupported.split(), False)
    target = adapter.head.target
    return known.get(target.outer_type or "", known.get(target.model_type))
