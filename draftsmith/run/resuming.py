"""Going on from a checkpoint: which settings hold, which differences are refused, and how a run gets longer."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from draftsmith import migrations
from draftsmith.conf.schema import Config, flatten, without
from draftsmith.data.recording import is_recording
from draftsmith.data.store import Store
from draftsmith.errors import UserError
from draftsmith.files import differences
from draftsmith.heads.folder import find_head, head_class, load_head, weights_digest
from draftsmith.heads.recipe import resolve_options
from draftsmith.ownership import refuse_foreign
from draftsmith.paths import anchored
from draftsmith.run.budget import TimeBudget
from draftsmith.run.data_stage import charged_seconds
from draftsmith.run.record import LENGTH_KEYS
from draftsmith.run.workspace import Workspace
from draftsmith.target.spec import TargetSpec
from draftsmith.terminal import log
from draftsmith.train.best_head import saved_head
from draftsmith.train.checkpoints import Checkpoint
from draftsmith.train.config import LossConfig, TrainConfig
from draftsmith.train.move import Move
from draftsmith.train.plan import Progress, Schedule, TrainingPlan, choose_precision, resolve_training
from draftsmith.train.trainer import Start

#: `train.*` settings that change how training runs, but not what it arrives at.
INCIDENTAL = ("save_every", "accumulation", "fsdp", "compile")
#: These name a head or a model, which may have been moved since.
COMPARED_APART = ("train.init_from", "train.proxy")


def checkpoint_settings(config: Config) -> dict[str, Any]:
    """What a checkpoint records of the settings, for a later command to be compared with."""
    train = without(asdict(config.train), *INCIDENTAL) | {"init_from": anchored(config.train.init_from)}
    return {"head": config.head, "train": train, "seed": config.seed, "budget": config.seconds}


class Resumption:
    """Making one refuses what cannot go on from `checkpoint`, before any data is made for it."""

    def __init__(self, workspace: Workspace, checkpoint: Checkpoint) -> None:
        self.workspace = workspace
        self.checkpoint = checkpoint
        self._refuse_other_settings()
        #: The command's settings, with the checkpoint's own for training.
        self.config = config = self._resumed_config()
        self.budget = TimeBudget.of(config, checkpoint)
        stored = checkpoint.settings
        progress = checkpoint.progress
        if checkpoint.plan:
            self.schedule = checkpoint.plan.schedule
        else:
            self.schedule = Schedule(**migrations.checkpoint_schedule(stored, progress.seconds, progress.share))

        before = (stored["budget"], stored["train"]["max_steps"], stored["train"]["max_epochs"])
        self.has_new_length = before != (config.seconds, config.train.max_steps, config.train.max_epochs)
        #: Whether the schedule changes. A run by steps that only gets more time goes on exactly as it was.
        self.is_extended = self.has_new_length and not (config.train.max_steps and config.train.max_steps == before[1])
        if self.has_new_length:
            self._refuse_if_spent()
        if self.has_new_length or progress.share < 1 or not saved_head(workspace.folder.head):
            refuse_foreign(workspace.folder, workspace.folder.head)  # It is about to be written again.

    def go_on(self, whole_store: Store, move: Move | None) -> tuple[Store, Start, TrainingPlan]:
        """The rows to train on, the state that training starts from, and its plan."""
        workspace, checkpoint, train = self.workspace, self.checkpoint, self.config.train
        store = whole_store.as_of(checkpoint.data)
        if store is None:
            raise self._other_settings(["its training data has changed"])
        spec = workspace.spec_of(store)
        plan = checkpoint.plan or self._plan_from_settings(spec, store.counts()["supervised_tokens"])
        current = {name: getattr(train, name) for name in (*INCIDENTAL, "max_steps", "max_epochs")}
        # The run may have moved to a machine that is fast at another precision.
        precision = choose_precision(train.precision, workspace.source.device, spec)
        plan = replace(plan, config=replace(plan.config, **current, precision=precision))

        progress = checkpoint.progress
        if self.is_extended and (whole_store.is_finished or is_recording(whole_store)):
            store = whole_store
        if self.has_new_length:
            data_seconds = charged_seconds(workspace, whole_store, self.budget.total, resumed=True)
            schedule, progress = self._extended(store, data_seconds)
            plan = replace(plan, schedule=schedule)
        if newer_rows := len(whole_store.rows_done) - len(store.rows_done):
            log.warning(
                "This run keeps to the rows that it started with. To train on the %d newer ones too, raise its budget "
                "or train.max_steps.",
                newer_rows,
            )
        head = workspace.planned_head(spec, plan, checkpoint)
        if not move:
            return store, Start(head, progress, checkpoint.tensors()), plan
        # Its proxy has trained on, so the head starts anew, in the time and the steps that are left.
        seconds, max_steps = plan.schedule.seconds, plan.schedule.max_steps
        share = progress.share if max_steps else 0.0
        schedule = Schedule(seconds and seconds - progress.seconds, max_steps, train.max_epochs, progress.step, share)
        return store, Start(head, Progress(progress.step, share=share), move=move), replace(plan, schedule=schedule)

    def _extended(self, store: Store, data_seconds: float) -> tuple[Schedule, Progress]:
        """The new schedule, and the run's place in it. The learning rate warms up to that of a run so long."""
        train = self.config.train
        progress = replace(self.checkpoint.progress)
        if store.identity != self.checkpoint.data:
            progress.documents = 0
        if progress.rows_reached:  # A stream's turn was sized for the old length.
            progress.turn_end = progress.step
        epoch_documents = len(store.split()[0])
        max_epochs = train.max_epochs
        if not self.workspace.settings.is_set("train.max_epochs"):  # The default must not stop a larger budget.
            max_epochs += progress.documents / epoch_documents
        seconds = self.budget.extended_seconds(self.schedule.seconds, progress, data_seconds)
        schedule = replace(self.schedule, seconds=seconds, max_steps=train.max_steps, max_epochs=max_epochs)
        progress.share = schedule.share_done(progress, epoch_documents)
        if progress.share >= 1:
            raise UserError(f"This run has reached train.max_epochs={train.max_epochs:g}. Raise that too, or add data.")
        progress.evaluations = int(progress.share * train.evaluations)
        if self.is_extended:
            schedule = replace(schedule, restart_step=progress.step, restart_share=progress.share)
        return schedule, progress

    def _resumed_config(self) -> Config:
        settings = self.workspace.settings
        config = settings.config
        stored = self.checkpoint.settings
        may_change = [*INCIDENTAL, *(name for name in ("init_from", "max_epochs") if settings.is_set(f"train.{name}"))]
        budget = f"{stored['budget']:f}s" if stored["budget"] else None
        if settings.is_set(*LENGTH_KEYS):
            may_change.append("max_steps")
            budget = config.budget
        train = stored["train"] | {"loss": LossConfig(**stored["train"]["loss"])}
        train |= {name: getattr(config.train, name) for name in may_change}
        return replace(config, head=stored["head"], train=TrainConfig(**train), seed=stored["seed"], budget=budget)

    def _refuse_other_settings(self) -> None:
        """Only what the user has set is compared, as a default may have changed since."""
        settings = self.workspace.settings

        def compared(recorded: dict[str, Any]) -> dict[str, Any]:
            fixed = without(dict(flatten(recorded)), *LENGTH_KEYS, "train.max_epochs", *COMPARED_APART)
            return {key: value for key, value in fixed.items() if settings.is_set(key)}

        changes = differences(compared(self.checkpoint.settings), compared(checkpoint_settings(settings.config)))
        was, now = self.checkpoint.settings["train"]["init_from"], settings.config.train.init_from
        if settings.is_set("train.init_from") and not _same_head(was, now):
            changes.append(f"train.init_from was {was}, now {now}")
        if changes:
            raise self._other_settings(changes)

    def _other_settings(self, changes: list[str]) -> UserError:
        folder = self.workspace.folder
        return UserError(
            f"{folder.root} holds a run with other settings: {'; '.join(changes)}. Choose another output_dir. "
            f"To go on from its head, add train.init_from={folder.head}."
        )

    def _refuse_if_spent(self) -> None:
        progress = self.checkpoint.progress
        max_steps = self.config.train.max_steps
        seconds = self.budget.extended_seconds(self.schedule.seconds, progress, data_seconds=0.0)
        if max_steps and max_steps <= progress.step:
            problem = f"made {progress.step} steps. To go on, raise train.max_steps above that"
        elif seconds is not None and seconds <= progress.seconds:
            problem = f"used up a budget of {self.budget.total:g} seconds. To go on, raise budget"
        else:
            return
        raise UserError(f"This run has already {problem}. For a shorter run, choose another output_dir.")

    def _plan_from_settings(self, target: TargetSpec, tokens: int) -> TrainingPlan:
        """For a checkpoint without a plan: its settings, resolved as they were for it."""
        config = self.config
        optimizer = migrations.checkpoint_optimizer(config.train.optimizer, self.checkpoint.tensor_names)
        train = replace(config.train, optimizer=optimizer)
        options = config.head
        if train.init_from:
            origin = self.workspace.own_head() or train.init_from
            options = load_head(origin, target, config.target.trust_remote_code).options
            options |= {key: config.head[key] for key in config.head.keys() & options.keys() & {"steps"}}
        recipe_class = migrations.checkpoint_recipe_class(options["_target_"])
        resolved = resolve_training(train, self.workspace.source.device, target, head_class(recipe_class), tokens)
        as_recipe_class = options | {"_target_": recipe_class}
        sized = resolve_options(as_recipe_class, target, tokens, resolved.freeze_output, train.fitted_start)
        return TrainingPlan(sized | {"_target_": options["_target_"]}, resolved, self.schedule, config.seed)


def _same_head(stored: str | None, given: str | None) -> bool:
    """Whether two values of `train.init_from` mean one head, which may have been moved or copied in between."""
    if anchored(stored) == anchored(given):
        return True
    if not stored or not given or not Path(given).expanduser().exists():
        return False
    return not Path(stored).exists() or weights_digest(find_head(stored)) == weights_digest(find_head(given))
