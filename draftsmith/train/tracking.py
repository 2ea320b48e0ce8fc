"""`metrics.jsonl`, and wandb and TensorBoard when asked for."""

import importlib.util
import uuid
from pathlib import Path
from typing import Any

from accelerate.tracking import TensorBoardTracker, WandBTracker

from draftsmith.errors import UserError, explained
from draftsmith.files import append_line, read_lines, write_lines, write_text
from draftsmith.layout import RunFolder
from draftsmith.train.config import TrackConfig


def check_trackers(config: TrackConfig) -> None:
    """Refuse a tracker that is not installed, before any long work."""
    if config.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("track.tensorboard needs the tensorboard package. Install draftsmith[tensorboard].")


def start_wandb(config: TrackConfig, output_dir: Path, settings: dict[str, Any]) -> WandBTracker:
    """One wandb run for each output folder, however often it is resumed."""
    run = RunFolder(output_dir)
    if not run.wandb_id.exists():
        write_text(run.wandb_id, uuid.uuid4().hex[:12])
    tracker = WandBTracker(
        config.project,
        id=run.wandb_id.read_text(),
        resume="allow",
        dir=str(run.root),
        name=config.name or run.root.resolve().name,
        group=config.group,
        tags=config.tags or None,
        settings={"x_disable_meta": True},  # wandb would upload the command line, with any secret in it
    )
    with explained("wandb did not start", "Run `wandb login`, or set WANDB_MODE=offline."):
        tracker.start()
    tracker.run.config.update(settings, allow_val_change=True)
    # Steps after the last checkpoint are logged again on resuming, which wandb's own counter would drop.
    tracker.run.define_metric("*", step_metric="step")
    return tracker


def log_report(tracker: WandBTracker, prefix: str, tables: dict[str, list[dict[str, Any]]], page: str) -> None:
    import wandb  # late, as it is slow to import

    for title, rows in tables.items():
        cells = [[str(cell) for cell in row.values()] for row in rows]
        tracker.log_table(f"{prefix}/{title}", [title.strip() for title in rows[0]], cells)
    tracker.log({f"{prefix}/report": wandb.Html(page, inject=False, data_is_not_path=True)})


class Tracker:
    """Logs each step's figures. Training goes on after `step`, so what was logged beyond that is discarded."""

    def __init__(self, config: TrackConfig, output_dir: Path, settings: dict[str, Any], step: int) -> None:
        run = RunFolder(output_dir)
        self.path = run.metrics
        kept = [line for line in read_lines(self.path) if line["step"] <= step]
        write_lines(self.path, kept)

        self.wandb = start_wandb(config, output_dir, settings) if config.wandb else None
        self.tensorboard = None
        if config.tensorboard:
            self.tensorboard = TensorBoardTracker(run.tensorboard.name, run.root, purge_step=step + 1)
            self.tensorboard.start()

    def log(self, line: dict[str, Any]) -> None:
        append_line(self.path, line)
        if self.wandb:
            self.wandb.log(_as_scalars(line))
        if self.tensorboard:
            self.tensorboard.log(_as_scalars(line), step=line["step"])

    def close(self) -> None:
        for tracker in filter(None, (self.wandb, self.tensorboard)):
            tracker.finish()


def _as_scalars(line: dict[str, Any]) -> dict[str, Any]:
    """Trackers plot single numbers, so a list by depth becomes `accuracy/1`, `accuracy/2` and so on."""
    scalars: dict[str, Any] = {}
    for key, value in line.items():
        if isinstance(value, list):
            scalars |= {f"{key}/{depth}": item for depth, item in enumerate(value, 1)}
        else:
            scalars[key] = value
    return scalars
