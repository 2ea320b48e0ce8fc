"""The data stage: put the settings and the state of the store to `plan_data`, and carry out its answer."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from draftsmith.conf.schema import Config, within
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.given import given_prompts_folder
from draftsmith.data.key import as_in_store, store_key
from draftsmith.data.parts import Backlog, Inputs
from draftsmith.data.recording import is_recording
from draftsmith.data.report import reasons_in_words
from draftsmith.data.sources import refuse_empty_sources
from draftsmith.data.store import Store
from draftsmith.errors import UserError
from draftsmith.paths import absolute
from draftsmith.run import record
from draftsmith.run.budget import TimeBudget
from draftsmith.run.data_job import DataJob, data_goal
from draftsmith.run.data_plan import DataRequest, conflicts, plan_data
from draftsmith.run.workspace import Workspace
from draftsmith.terminal import log
from draftsmith.train.checkpoints import Checkpoint


@dataclass(frozen=True)
class DataSummary:
    """What a store holds. Rows read are rows kept plus rows dropped."""

    folder: Path
    rows_read: int
    rows_kept: int
    #: How many rows were dropped, by reason.
    rows_dropped: dict[str, int]
    tokens: int
    supervised_tokens: int
    seconds: float
    #: How many of the kept rows have an answer that the deadline ended.
    rows_cut: int
    columns_used: list[str]
    columns_left_out: list[str]
    #: What else was left out or cut, and in how many rows.
    notes: dict[str, int]

    @classmethod
    def of(cls, store: Store) -> "DataSummary":
        cut_rows = {entry.row for entry in store.cut_entries}
        return cls(store.folder, **store.counts(), rows_cut=len(cut_rows), **vars(store.report))


def plan_data_job(
    workspace: Workspace, config: Config, checkpoint: Checkpoint | None, for_training: bool, is_extended: bool = False
) -> DataJob | None:
    """The rows to make, or None if the store is taken as it is. All that can be refused is refused here."""
    data = workspace.resolve_data(config)
    store = workspace.existing_store()
    if store and is_recording(store):
        _check_recording(workspace, store, data)
        return None
    if not store or not store.entries:  # One without rows counts as none, so that other settings can be tried.
        return DataJob(workspace, config, checkpoint, for_training, data, _first_backlog(workspace, data, for_training))

    data = as_in_store(data, config.data, store.key)
    inputs = _inputs(workspace, data, for_training)
    parts = inputs.parts_of(store)
    new_part = inputs.new_part(store, parts)
    sources = inputs.identity_beside(store, parts)
    if data.path and absolute(data.path) == absolute(given_prompts_folder(store.folder)):
        sources = store.key["data"]["sources"]  # Prompts that are handed over join any store.
    budget = TimeBudget.of(config, checkpoint, for_training)
    goal = data_goal(workspace, config, data, budget, parts)
    has_filled = workspace.has_own_store or record.run_id(workspace.folder) in store.manifest.filled_by
    request = DataRequest(
        _key_beside(workspace, store, data, sources),
        replace(goal, seconds=budget.as_planned(goal.seconds, store.manifest.finished)),
        for_training,
        data.rows,
        describes_rows=_describes_rows(config, store),
        names_prompts=bool(inputs.config.path or inputs.config.mix),
        new_files=tuple(name for files in new_part.files for name in files or {}) if new_part else (),
        can_resume=bool(for_training and checkpoint and store.as_of(checkpoint.data)),
        is_extended=is_extended and has_filled,
        filled_last=_filled_last(workspace, store),
    )
    # A store that has lost a shard is unfinished again.
    state = {"key": store.key, "finished": store.manifest.finished if store.is_finished else None}
    plan = plan_data(store.manifest.model_copy(update=state), request)

    if changes := "; ".join(plan.conflicts):
        raise UserError(
            f"The data in {store.folder}, made with {store.spec.name}, does not fit this run: {changes}. "
            "Choose another output_dir or data.store for new data, or go back to what it was made with."
        )
    if plan.warning:
        log.warning("%s", plan.warning)
    if config.seed != store.key["seed"] and workspace.settings.is_set("seed") and not for_training:
        log.info("The store keeps the seed that it began with, %d.", store.key["seed"])
    if not plan.fills:
        return None
    if new_part and request.new_files:
        log.info("Adding to the store: %s.", ", ".join(request.new_files))
        parts.append(new_part)
    backlog = Backlog(inputs, parts, store)
    if store.is_finished and backlog.size == 0:
        return None
    return DataJob(workspace, config, checkpoint, for_training, data, backlog)


def ensure_data(workspace: Workspace, job: DataJob | None, for_training: bool) -> Store:
    """Make the planned rows, if there are any, and return the store, checked and summed up."""
    workspace.processes.wait_for_all()
    store = job.run() if job else Store(workspace.store_folder)
    if is_recording(store) and os.access(store.folder, os.W_OK):
        # The server goes on adding rows. All processes must take the same ones, and find them again to resume.
        workspace.processes.on_main(store.remember_rows)
        current = Store(store.folder)
        store = current.as_of(next(reversed(current.manifest.earlier_rows))) or store
    _report(workspace, store)
    store.check_ahead()
    if for_training and not store.spec.fingerprint and workspace.config.data.features != "vllm":
        # A store that was made without the target's weights learns them when training first loads them.
        store.spec = replace(store.spec, fingerprint=workspace.target.spec.fingerprint)
        target = store.manifest.target | {"fingerprint": store.spec.fingerprint}
        workspace.processes.on_main(lambda: store.update_manifest(target=target))
    return store


def charged_seconds(workspace: Workspace, store: Store, budget: float | None, resumed: bool) -> float:
    """The part of this run's budget, or of what was just added to it, that went into `store`."""
    finished = store.manifest.finished
    if store.is_streamed and not finished and not resumed:
        return store.seconds - store.manifest.filling_since
    if not finished or finished.budget != budget:
        return 0.0
    if not workspace.has_own_store and not (finished.charged and _filled_last(workspace, store)):
        return 0.0
    is_all = finished.added_seconds is None or (workspace.has_own_store and not resumed)
    return store.seconds if is_all else finished.added_seconds or 0.0


def _filled_last(workspace: Workspace, store: Store) -> bool:
    runs = store.manifest.filled_by
    return runs[-1] == record.run_id(workspace.folder) if runs else workspace.has_own_store


def _describes_rows(config: Config, store: Store) -> bool:
    """To name the kind of features that the store has anyway, as a saved config does, is to ask for nothing."""
    is_as_stored = config.data.features == store.key["data"]["features"]
    return (replace(config.data, features="auto") if is_as_stored else config.data).describes_content


def _first_backlog(workspace: Workspace, data: ResolvedDataConfig, for_training: bool) -> Backlog:
    if for_training and not (data.path or data.mix):
        workspace.require_store("To make one there, add data.path, or run `draftsmith data` with it first.")
    inputs = Inputs(data)
    refuse_empty_sources(data.sources)
    if data.has_synthetic_prompts:
        log.info("With no %s, the target writes its own prompts.", "path in a source" if data.mix else "data.path")
    return Backlog(inputs, [inputs.first_part()], store=None)


def _inputs(workspace: Workspace, data: ResolvedDataConfig, for_training: bool) -> Inputs:
    """The prompts that a run has answered may be deleted. That must not stop its training."""
    try:
        return Inputs(data)
    except UserError as error:
        paths = within(record.with_absolute_paths(workspace.settings.overrides), "data.path", "data.mix")
        if not for_training or paths != within(record.read_settings(workspace.folder), *paths):
            raise
        log.warning("Going on with the rows that the store has. %s", error)
        return Inputs(replace(data, path=None, mix=[]))


def _key_beside(workspace: Workspace, store: Store, data: ResolvedDataConfig, sources: Any) -> dict[str, Any]:
    """The key of new rows. What the settings leave to the machine is taken from the store."""
    source = workspace.source
    stored = store.key["target"]
    key = store_key(source, data, sources, store.key["seed"])
    if source.settings.dtype == "auto":
        key["target"]["dtype"] = stored["dtype"]
    # Weights that are held in memory have no files to compare, and weights in files no fingerprint until loaded.
    in_memory = source.in_memory or store.manifest.target_in_memory
    other_revision = key["target"]["revision"] != stored["revision"]
    if other_revision and in_memory and workspace.target.spec.fingerprint == store.spec.fingerprint:
        key["target"]["revision"] = stored["revision"]
    return key


def _check_recording(workspace: Workspace, store: Store, data: ResolvedDataConfig) -> None:
    """Only its server adds to a recording."""
    if not store.entries:
        raise UserError(f"{store.folder} has recorded no conversation yet. Train when it has served some.")
    if _describes_rows(workspace.config, store):
        raise UserError(
            f"{store.folder} is a server's recording, and is trained on as it is. Leave out the other data.* "
            "settings, or choose another data.store."
        )
    key = store.key | {"target": _key_beside(workspace, store, data, {})["target"]}
    if changes := conflicts(store.key, key, "target.dtype", "target.quantization"):
        raise UserError(
            f"{store.folder} was recorded from {store.spec.name}, and does not fit this run: {'; '.join(changes)}. "
            "To have this target answer its prompts again, give it as data.path in place of data.store."
        )
    if data.rows:
        log.warning("data.rows is ignored, as a recording is trained on whole.")


def _report(workspace: Workspace, store: Store) -> None:
    summary = DataSummary.of(store)
    tally = f"{summary.rows_read} rows read, {summary.rows_kept} kept, {sum(summary.rows_dropped.values())} dropped"
    if summary.rows_dropped:
        tally += f" ({reasons_in_words(summary.rows_dropped)})"
    if summary.rows_cut:
        tally += f", {summary.rows_cut} cut by the deadline"
    if not summary.rows_read and workspace.config.data.server.url:
        raise UserError("The server at data.server.url gave no answer within the budget. Check it, or raise budget.")
    if not store.entries:
        advice = "Check the rows with data.preview=true, or raise data.max_length."
        raise UserError(f"No row can be trained on: {tally}. {advice}")
    tokens = f"{summary.tokens:,} tokens, {summary.supervised_tokens:,} supervised"
    log.info("Data: %s; %s, in %s.", tally, tokens, store.folder)
    for line in store.report.lines():
        log.info("%s", line)
    if summary.rows_cut:
        log.info("Cut answers are trained on as far as they got, and are not held out.")
