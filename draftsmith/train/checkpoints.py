"""Checkpoints: weights, optimizer state and progress, with no pickle. The newest two are kept."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from draftsmith.errors import UserError, first_line
from draftsmith.files import atomic, differences, read_json, write_json
from draftsmith.terminal import log
from draftsmith.train.optimizers import placed_like, whole

FORMAT_VERSION = 1
# What these `train.*` settings were in a run whose checkpoints do not name them.
UNNAMED_SETTINGS = {"fitted_start": False, "freeze_output": False}


@dataclass
class Progress:
    step: int = 0
    documents: int = 0
    seconds: float = 0.0
    share: float = 0.0
    evaluations: int = 0
    best: float = 0.0


def gather(module: nn.Module, optimizers: list[torch.optim.Optimizer]) -> dict[str, Tensor]:
    """Weights under their names, and optimizer state under `<name>:<kind>`. Every process must call this."""
    tensors = dict(module.state_dict())
    for name, parameter in module.named_parameters():
        for optimizer in optimizers:
            tensors |= {f"{name}:{kind}": value for kind, value in sorted(optimizer.state.get(parameter, {}).items())}
    return {name: whole(tensor).detach().cpu().contiguous() for name, tensor in tensors.items()}


def restore_optimizers(module: nn.Module, optimizers: list[torch.optim.Optimizer], tensors: dict[str, Tensor]) -> None:
    parameters = dict(module.named_parameters())
    owners = {
        parameter: optimizer
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    for key, tensor in tensors.items():
        name, _, kind = key.partition(":")
        if kind:
            owners[parameters[name]].state[parameters[name]][kind] = placed_like(tensor.clone(), parameters[name])


class Checkpoints:
    def __init__(self, output_dir: Path, settings: dict[str, Any]) -> None:
        """`settings` are all that a resumed run must share with the one it continues."""
        self.folder, self.settings = output_dir / "checkpoints", settings

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"), reverse=True)

    def _refuse(self, changes: list[str]) -> UserError:
        return UserError(
            f"{self.folder.parent} holds a run with other settings: {'; '.join(changes)}. Choose another output_dir. "
            f"To go on from its head, add train.init_from={self.folder.parent / 'head'}."
        )

    def refuse_other_settings(self) -> dict[str, Any]:
        """Returns the `train.*` settings that the stored run predates, with the values that it must go on with."""
        implied: dict[str, Any] = {}
        for path in self._newest_first():
            try:
                stored = read_json(path / "state.json")["settings"]
            except UserError:
                continue
            implied |= {key: value for key, value in UNNAMED_SETTINGS.items() if key not in stored["train"]}
            self.settings["train"] = {key: value for key, value in self.settings["train"].items() if key not in implied}
            if changes := differences(stored, self.settings):
                raise self._refuse(changes)
        return implied

    def load(self, data: str) -> tuple[Progress, dict[str, Tensor]] | None:
        """The newest whole checkpoint."""
        for path in (paths := self._newest_first()):
            try:
                read_json(path / "state.json")
                tensors = load_file(path / "tensors.safetensors")
            except (UserError, SafetensorError, OSError) as error:
                log.warning(
                    "The checkpoint %s is cut off or damaged, and is passed over (%s).", path, first_line(error)
                )
                continue
            state = read_json(path / "state.json", FORMAT_VERSION)
            if state["data"] != data:
                raise self._refuse(["its training data has changed"])
            return Progress(**state["progress"]), tensors
        if paths:
            raise UserError(f"Every checkpoint in {self.folder} is damaged. Delete that folder to train afresh.")
        return None

    def save(self, progress: Progress, data: str, tensors: dict[str, Tensor]) -> None:
        path = self.folder / f"step-{progress.step:09d}"
        with atomic(path) as scratch:
            scratch.mkdir()
            save_file(tensors, scratch / "tensors.safetensors")
            state = {"format_version": FORMAT_VERSION, "progress": asdict(progress), "data": data}
            write_json(scratch / "state.json", state | {"settings": self.settings})
        older = [other for other in self._newest_first() if other < path]
        for stale in [*older[1:], *self.folder.glob(".step-*")]:
            shutil.rmtree(stale)
