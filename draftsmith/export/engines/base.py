"""The interface of an engine, and the container that most of them read."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import save_file

from draftsmith.export.job import Job
from draftsmith.files import write_json
from draftsmith.heads.adapters.base import Adapter, Checkpoint
from draftsmith.heads.base import Head
from draftsmith.heads.folder import load_head

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


class Engine(ABC):
    """A serving engine's format. What goes into it for a head comes from that head's adapter."""

    #: Its value of `export.format`.
    name: ClassVar[str]
    #: The files that `write` makes.
    files: ClassVar[tuple[str, ...]] = (CONFIG_FILE, WEIGHTS_FILE)
    #: Whether its command takes a hub id in place of the export's folder.
    reads_hub: ClassVar[bool] = True

    def obstacles(self, head: Head) -> list[str]:
        """Why it would run this head wrongly, whatever the head's kind."""
        return []

    @abstractmethod
    def write(self, job: Job, folder: Path) -> None:
        """Write `files` into `folder`."""

    def read_back(self, job: Job, folder: Path) -> Head:
        """The head that the files in `folder` hold."""
        return load_head(folder, job.head.target)

    @abstractmethod
    def serve_command(self, adapter: Adapter[Head], model: str, export: Path) -> str:
        """How to serve the target `model` with the head at `export`."""


def write_checkpoint(checkpoint: Checkpoint, dtype: torch.dtype, folder: Path) -> None:
    """Write a folder as transformers saves one."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        cast = tensor.to(dtype) if tensor.is_floating_point() else tensor
        tensors[name] = cast.cpu().contiguous()
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    write_json(folder / CONFIG_FILE, checkpoint.config | {"dtype": str(dtype).removeprefix("torch.")})
