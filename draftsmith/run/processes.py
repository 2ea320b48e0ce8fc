"""The processes of one run, as torchrun or accelerate starts them."""

import atexit
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from draftsmith.errors import UserError
from draftsmith.files import exclusive

# A process may wait long for the others' data, or for the first one's validation.
PATIENCE = timedelta(hours=2)

Value = TypeVar("Value")


class Processes:
    """This process's place among them. The main one alone writes the run's files, shards excepted."""

    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.is_main = self.rank == 0

    def connect(self, on_cpu: bool) -> None:
        """Join the others, and take this process's own GPU."""
        if self.count > 1:
            if on_cpu and not torch.distributed.is_initialized():
                atexit.register(_disconnect)
            PartialState(cpu=on_cpu, timeout=PATIENCE)

    def wait_for_all(self) -> None:
        if self.count > 1:
            torch.distributed.barrier()

    def as_on_main(self, value: Value) -> Value:
        """The main process's `value`, for a choice that all must make alike."""
        return broadcast_object_list([value])[0] if self.count > 1 else value

    def from_all(self, value: Value) -> list[Value]:
        """Every process's `value`."""
        return gather_object([value]) if self.count > 1 else [value]

    def on_main(self, write: Callable[[], Value]) -> Value | None:
        """Only the main process calls `write`. The others neither read meanwhile nor go on before it is done."""
        self.wait_for_all()
        result = write() if self.is_main else None
        self.wait_for_all()
        return result

    @contextmanager
    def locked(self, folder: Path) -> Iterator[None]:
        """Keep other runs out of `folder`."""
        with exclusive(folder) if self.is_main else nullcontext():
            self.wait_for_all()
            yield


def _disconnect() -> None:
    """End gloo's threads. One that frees its last tensor while Python shuts down aborts the process."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    gc.collect()


def refuse_launcher_plugins() -> None:
    """`accelerate launch` passes a saved config's plugins on in the environment, and they would wrap the head."""
    for plugin in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "false").lower() == "true":
            raise UserError(
                f"Your accelerate config turns on {plugin}, which draftsmith does not take from there. "
                "Start with torchrun, or with a plain multi-GPU config. To shard the head, add train.fsdp=true."
            )
