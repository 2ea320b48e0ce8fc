"""What the stages of a command share: the model, the processes and the folders."""

import functools
import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import PartialState

from draftsmith.cli.config import Config, Request
from draftsmith.data.store import Store
from draftsmith.files import exclusive, read_json, recover
from draftsmith.heads.folder import find_head
from draftsmith.target.record import recorded_target
from draftsmith.target.source import ModelSource, choose_device
from draftsmith.target.target import Target
from draftsmith.terminal import log


def adopt_target(config: Config, *records: Path) -> None:
    """With no `target.name`, take the target from the first head config or store manifest that names one."""
    for record in records:
        if config.target.name is None and record.exists() and "target" in (content := read_json(record)):
            made_for = recorded_target(content, record.parent)
            config.target.name = made_for.model
            config.target.adapter = config.target.adapter or made_for.adapter


def chosen_head(request: Request) -> Path | None:
    """`drafter.head`, or else the head in `output_dir`. The target defaults to that head's."""
    config = request.config
    recover(config.folder / "head")
    if config.drafter.head is None and "drafter.head" not in request.given and (config.folder / "head").exists():
        config.drafter.head = str(config.folder / "head")
    if config.drafter.head is None:
        return None
    adopt_target(config, (folder := find_head(config.drafter.head)) / "config.json")
    return folder


def store_folder(config: Config) -> Path:
    return Path(config.data.store).expanduser() if config.data.store else config.folder / "data"


class Workspace:
    def __init__(self, config: Config) -> None:
        self.config, self.checkpoint = config, ModelSource.find(config.target)
        self.world, self.rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
        if self.world > 1:
            # A process may wait long for the others' data, or for the first one's validation.
            PartialState(cpu=choose_device(config.target.device).type == "cpu", timeout=timedelta(hours=2))
        self.device: torch.device = choose_device(config.target.device)
        self.store_folder = store_folder(config)
        self.data = config.data.sized_for(self.device.type, self.checkpoint.spec.context)

    def wait_for_all(self) -> None:
        if self.world > 1:
            torch.distributed.barrier()

    @contextmanager
    def locked(self, folder: Path) -> Iterator[None]:
        with ExitStack() as stack:
            if self.rank == 0:
                stack.enter_context(exclusive(folder))
            self.wait_for_all()
            yield

    @functools.cached_property
    def target(self) -> Target:
        target = Target.load(self.checkpoint)
        dtype = str(target.dtype).removeprefix("torch.")
        log.info("Loaded %s on %s in %s. Runtime: %s.", target.spec.name, target.device, dtype, target.runtime)
        return target

    def release_target(self) -> None:
        vars(self).pop("target", None)
        gc.collect()
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()

    def existing_store(self) -> Store | None:
        return Store(self.store_folder) if Store.exists(self.store_folder) else None
