"""`metrics.jsonl`, and wandb and TensorBoard when asked for."""

import importlib.util
import uuid
from pathlib import Path
from typing import Any

from accelerate.tracking import TensorBoardTracker, WandBTracker

from draftsmith.errors import UserError, first_line
from draftsmith.files import append_line, read_lines, write_lines, write_text
from draftsmith.train.config import TrackConfig


def check_trackers(config: TrackConfig) -> None:
    if config.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("track.tensorboard needs the tensorboard package. Install draftsmith[tensorboard].")


def start_wandb(config: TrackConfig, output_dir: Path, settings: dict[str, Any]) -> Any:
    """One wandb run for each output folder, however often it is resumed."""
    id_file = output_dir / "wandb-id"
    if not id_file.exists():
        write_text(id_file, uuid.uuid4().hex[:12])
    options = {"id": id_file.read_text(), "resume": "allow", "dir": str(output_dir), "name": output_dir.resolve().name}
    tracker = WandBTracker(config.project, **options)
    try:
        tracker.start()
    except Exception as error:  # wandb raises its own kinds for logins and networks.
        raise UserError(
            f"wandb did not start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    tracker.run.config.update(settings, allow_val_change=True)
    # Steps after the last checkpoint are logged again on resuming, which wandb's own counter would drop.
    tracker.run.define_metric("*", step_metric="step")
    return tracker


class Tracker:
    def __init__(self, config: TrackConfig, output_dir: Path, settings: dict[str, Any], step: int) -> None:
        self.path = output_dir / "metrics.jsonl"
        write_lines(self.path, [line for line in read_lines(self.path) if line["step"] <= step])
        self.wandb = start_wandb(config, output_dir, settings) if config.wandb else None
        self.board = TensorBoardTracker("tensorboard", output_dir, purge_step=step + 1) if config.tensorboard else None
        if self.board:
            self.board.start()

    def log(self, line: dict[str, Any]) -> None:
        append_line(self.path, line)
        flat = {key: value for key, value in line.items() if not isinstance(value, list)}
        flat |= {
            f"{key}/{i}": v for key, value in line.items() if isinstance(value, list) for i, v in enumerate(value, 1)
        }
        if self.wandb:
            self.wandb.log(flat)
        if self.board:
            self.board.log(flat, step=line["step"])

    def finish(self) -> None:
        for tracker in filter(None, (self.wandb, self.board)):
            tracker.finish()
