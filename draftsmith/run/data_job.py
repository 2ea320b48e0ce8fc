"""All processes add rows to one store, whose manifest says meanwhile that it is unfinished."""

import itertools
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from draftsmith.conf.schema import Config
from draftsmith.data.build import Builder, NumberedRows, needs_weights
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.fill import Goal, StoreWriter
from draftsmith.data.key import store_key
from draftsmith.data.manifest import Part
from draftsmith.data.parts import Backlog
from draftsmith.data.sizes import bytes_per_token, check_disk, row_tokens, size_in_words, stored_layers
from draftsmith.data.store import Store
from draftsmith.errors import UserError
from draftsmith.heads.base import Head
from draftsmith.run import record
from draftsmith.run.budget import EPOCHS_BY_STEPS, MOST_DATA_SHARE, Pace, TimeBudget
from draftsmith.run.estimate import Estimate, choose_features, expected_tokens, stored_bytes
from draftsmith.run.workspace import Workspace
from draftsmith.target.info import TargetInfo
from draftsmith.terminal import log
from draftsmith.train.plan import resolve_training

LEAST_ROWS = 64
USUAL_ANSWER_SHARE = 0.75  # of `data.max_new_tokens`, as some answers end early
#: The most for each parameter of the head: itself, and two checkpoints with two optimizer states, all in float32.
SAVED_BYTES = (1 + 2 * 3) * 4


def data_goal(
    workspace: Workspace, config: Config, data: ResolvedDataConfig, budget: TimeBudget, parts: list[Part]
) -> Goal:
    """When a store is full. The newest of its `parts` gets rows and time of its own."""
    newest = parts[-1] if parts else Part(0, [], [])
    rows = data.rows
    if rows is None and config.train.max_steps:
        source = workspace.source
        tokens = config.train.max_steps * resolve_training(config.train, source.device, source.spec).batch_tokens
        needed = math.ceil(tokens / EPOCHS_BY_STEPS / (USUAL_ANSWER_SHARE * data.max_new_tokens))
        rows = newest.rows_before + max(LEAST_ROWS, needed)
    return Goal(rows, budget.data_deadline(newest.seconds_before))


@dataclass(frozen=True)
class DataJob:
    """Adds the rows of `backlog` to the workspace's store."""

    workspace: Workspace
    config: Config
    data: ResolvedDataConfig
    seed: int
    budget: TimeBudget
    backlog: Backlog
    for_training: bool

    @property
    def goal(self) -> Goal:
        return data_goal(self.workspace, self.config, self.data, self.budget, self.backlog.parts)

    def forecast(self) -> tuple[int, Head]:
        """The tokens that it may come to, and a head for so many."""
        source, goal = self.workspace.source, self.goal
        rows = min(filter(None, [goal.rows, self.backlog.size]), default=None)
        seconds = goal.seconds and goal.seconds * self.workspace.processes.count
        tokens = int(expected_tokens(source.spec, self.data, source.device, rows, seconds))
        return tokens, self.workspace.sketch_head(source.spec, tokens or None)

    def with_features(self) -> "DataJob":
        """With the choice that `data.features=auto` makes."""
        if self.data.features != "auto":
            return self
        workspace, source = self.workspace, self.workspace.source
        tokens, head = self.forecast()
        size = stored_bytes(source.spec, self.data, head.taps, tokens)
        choice = choose_features(
            size, workspace.store_folder, source.device, lambda: Estimate(workspace).fits_beside_target()
        )
        features, reason = workspace.processes.as_on_main(choice)
        log.info("Hidden states: %s. %s", features, reason)
        return replace(self, data=replace(self.data, features=features))

    def spare_disk(self, head: Head) -> int:
        return SAVED_BYTES * sum(one.numel() for one in head.parameters()) if self.for_training else 0

    def locked(self) -> AbstractContextManager[None]:
        workspace = self.workspace
        is_locked = workspace.store_folder == workspace.folder.root
        return nullcontext() if is_locked else workspace.processes.locked(workspace.store_folder)

    def run(self) -> Store:
        """Make all the rows at once."""
        processes, data, goal = self.workspace.processes, self.data, self.goal
        tokens, head = self.forecast()
        if goal.seconds and data.share is None:
            goal = self._paced(goal, head, tokens, runs_target=data.features == "online")
        goal = replace(goal, spare_disk=self.spare_disk(head))
        store = self.backlog.store
        layers = store.layers if store else stored_layers(self.workspace.source.spec, data, head.taps)
        with self.locked():
            builder, rows, last_row = self.begin(layers, layers)
            store = Store(self.workspace.store_folder)
            processes.wait_for_all()
            writer = StoreWriter(store, builder, replace(goal, rows=last_row), processes.rank, processes.count)
            writer.fill(rows)
            return self.finish(
                goal, last_row, writer.goal_seconds if goal.seconds_at_rate else None, writer.disk_is_low
            )

    def _paced(self, goal: Goal, head: Head, tokens: int, runs_target: bool) -> Goal:
        """A goal whose time follows the rate at which the data comes."""
        source = self.workspace.source
        train = resolve_training(self.config.train, source.device, source.spec, type(head), tokens)
        pace = Pace.measure(head, train, source.device, runs_target)
        # Synthetic prompts are endless, and only the budget says how many there will be.
        is_endless = not goal.rows and self.data.has_synthetic_prompts
        is_new = not self.backlog.store and not self.workspace.move  # A moved head needs few steps.
        if self.budget.total and is_endless and is_new and not self.data.server.url:
            log.info("%s", pace.forecast(self.budget.total * self.workspace.processes.count, train.batch_tokens))

        def deadline(share: float) -> float:
            return self.budget.data_deadline(max(part.seconds_before for part in self.backlog.parts), share) or 0.0

        return Goal(goal.rows, deadline(MOST_DATA_SHARE), seconds_at_rate=lambda rate: deadline(pace.data_share(rate)))

    def begin(
        self, layers: tuple[int, ...], stored_layers: tuple[int, ...]
    ) -> tuple[Builder, NumberedRows, int | None]:
        """Open the store. Returns a builder for `layers`, this process's rows, and how many rows the store may have."""
        workspace, data, backlog, goal = self.workspace, self.data, self.backlog, self.goal
        processes = workspace.processes
        room = None if goal.rows is None else max(0, goal.rows - len(backlog.done))
        # With neither, only time or the end of a large file will tell.
        count = min((limit for limit in (room, backlog.size) if limit is not None), default=None)
        if count is not None and not goal.seconds:
            needed = count * row_tokens(data) * bytes_per_token(workspace.source.spec, stored_layers, data.top_k)
            log.info("The new rows will take about %s.", size_in_words(needed))
            check_disk(workspace.store_folder, needed)
        target = workspace.target if needs_weights(data, layers) else TargetInfo.read(workspace.source)
        builder = Builder(target, data, self.seed, layers)
        processes.on_main(lambda: self._mark_unfinished(builder, stored_layers))
        rows = itertools.islice(backlog.rows(self.seed), count)
        own_rows = ((row, content) for row, content in rows if row % processes.count == processes.rank)
        return builder, own_rows, None if count is None else len(backlog.done) + count

    def finish(self, goal: Goal, last_row: int | None, planned_seconds: float | None, disk_is_low: bool) -> Store:
        self.workspace.processes.on_main(lambda: self._mark_finished(goal, planned_seconds))
        store = Store(self.workspace.store_folder)
        unused = (self.backlog.size or 0) - len(store.rows_done) + len(self.backlog.done)
        if unused > 0:
            limit = f"data.rows={self.data.rows}" if self.data.rows else "the rows that train.max_steps needs"
            if len(store.rows_done) != last_row:
                limit = "a full disk" if disk_is_low else "the data's share of the budget"
            log.info("Stopped at %s; %d more prompts were not used.", limit, unused)
        return store

    def _mark_unfinished(self, builder: Builder, layers: tuple[int, ...]) -> None:
        workspace = self.workspace
        store = workspace.existing_store()
        if store is None or not store.entries:
            if store:
                store.discard()
            sources = self.backlog.inputs.identity()
            key = store_key(workspace.source, builder.config, sources, self.seed, builder.writes_in_int8)
            Store.create(workspace.store_folder, builder.target.spec, builder.target.frozen, key, layers)
            store = Store(workspace.store_folder)
            store.update_manifest(target_in_memory=workspace.source.in_memory)
        elif store.rows_done != self.backlog.done:
            raise UserError(f"Another run has just added to {store.folder}. Run the same command again.")
        elif store.is_finished:
            store.remember_rows()
        # An interrupted filling keeps its start, so that all of its time is charged to the budget.
        since = store.seconds if store.manifest.finished else store.manifest.filling_since
        run_id = record.run_id(workspace.folder)
        runs = [*(other for other in store.manifest.filled_by if other != run_id), run_id]
        store.update_manifest(finished=None, filling_since=since, filled_by=runs, parts=self.backlog.parts)

    def _mark_finished(self, goal: Goal, planned_seconds: float | None) -> None:
        """The manifest records the goal and the time, so that a run can tell what the data cost its budget."""
        store = Store(self.workspace.store_folder)
        finished = store.counts() | {
            "rows_asked": max(goal.rows or 0, len(store.rows_done)),
            "budget": self.budget.total,
            "added_seconds": store.seconds - store.manifest.filling_since,
            # Data that was made with no thought of a budget is not charged to a later one.
            "charged": self.for_training or self.config.budget is not None,
            "planned_seconds": planned_seconds,
        }
        if store.entries:
            store.update_manifest(finished=finished)
