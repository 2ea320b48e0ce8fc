"""All processes add rows to one store, whose manifest says meanwhile that it is unfinished."""

import itertools
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from draftsmith.conf.schema import Config
from draftsmith.data.build import Builder, needs_weights
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.fill import Goal, StoreWriter
from draftsmith.data.key import store_key
from draftsmith.data.manifest import Part
from draftsmith.data.parts import Backlog
from draftsmith.data.sizes import bytes_per_token, check_disk, row_tokens, size_in_words, stored_layers
from draftsmith.data.store import Store
from draftsmith.errors import UserError
from draftsmith.run import record
from draftsmith.run.budget import EPOCHS_BY_STEPS, MOST_DATA_SHARE, Pace, TimeBudget
from draftsmith.run.estimate import Estimate, choose_features, count_parameters, expected_tokens, stored_bytes
from draftsmith.run.workspace import Workspace
from draftsmith.target.info import TargetInfo
from draftsmith.terminal import log
from draftsmith.train.checkpoints import Checkpoint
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


@dataclass
class DataJob:
    """Adds the rows of `backlog` to the workspace's store. Making one resolves `data.features`, and writes nothing."""

    workspace: Workspace
    config: Config
    checkpoint: Checkpoint | None
    for_training: bool
    data: ResolvedDataConfig
    backlog: Backlog

    def __post_init__(self) -> None:
        workspace, source = self.workspace, self.workspace.source
        self.budget = TimeBudget.of(self.config, self.checkpoint, self.for_training)
        goal = data_goal(workspace, self.config, self.data, self.budget, self.backlog.parts)
        rows = min(filter(None, [goal.rows, self.backlog.size]), default=None)
        seconds = goal.seconds and goal.seconds * workspace.processes.count
        tokens = expected_tokens(source.spec, self.data, source.device, rows, seconds)
        #: The head that is to train on the rows, and its settings, as far as they can be told yet.
        self.head = workspace.sketch_head(source.spec, tokens, self.checkpoint if self.for_training else None)
        self.head.to("meta")  # A warm start comes with weights, which a stream would hold to its end.
        self.train = resolve_training(self.config.train, source.device, source.spec, type(self.head), tokens)
        self.goal = replace(goal, spare_disk=SAVED_BYTES * count_parameters(self.head) if self.for_training else 0)
        if self.data.features == "auto":
            size = stored_bytes(source.spec, self.data, self.head.taps, tokens)
            choice = choose_features(size, workspace.store_folder, source.device, lambda: Estimate(workspace).fits())
            features, reason = workspace.processes.as_on_main(choice)
            log.info("Hidden states: %s. %s", features, reason)
            self.data = replace(self.data, features=features)

    def locked(self) -> AbstractContextManager[None]:
        workspace = self.workspace
        is_locked = workspace.store_folder == workspace.folder.root
        return nullcontext() if is_locked else workspace.processes.locked(workspace.store_folder)

    def run(self) -> Store:
        """Make all the rows at once."""
        processes, store = self.workspace.processes, self.backlog.store
        goal = self._paced() if self.goal.seconds and self.data.share is None else self.goal
        layers = store.layers if store else stored_layers(self.workspace.source.spec, self.data, self.head.taps)
        with self.locked():
            store = self.begin(layers, layers)
            goal = replace(goal, rows=self.last_row)
            writer = StoreWriter(store, self.builder, goal, processes.rank, processes.count)
            writer.fill(self.rows)
            return self.finish(writer.goal_seconds if goal.seconds_at_rate else None, writer.disk_is_low)

    def _paced(self) -> Goal:
        """A goal whose time follows the rate at which the data comes."""
        workspace, data = self.workspace, self.data
        pace = Pace.measure(self.head, self.train, workspace.source.device, runs_target=data.features == "online")
        # Synthetic prompts are endless, and only the budget says how many there will be.
        is_endless = not self.goal.rows and data.has_synthetic_prompts
        is_new = not self.backlog.store and not workspace.move  # A moved head needs few steps.
        if self.budget.total and is_endless and is_new and not data.server.url:
            log.info("%s", pace.forecast(self.budget.total * workspace.processes.count, self.train.batch_tokens))

        def deadline(share: float) -> float:
            return self.budget.data_deadline(max(part.seconds_before for part in self.backlog.parts), share) or 0.0

        most = deadline(MOST_DATA_SHARE)
        return replace(self.goal, seconds=most, seconds_at_rate=lambda rate: deadline(pace.data_share(rate)))

    def begin(self, layers: tuple[int, ...], stored_layers: tuple[int, ...]) -> Store:
        """Open the store, a `builder` for `layers`, and this process's `rows`."""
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
        seed = backlog.store.key["seed"] if backlog.store else self.config.seed
        self.builder = Builder(target, data, seed, layers)
        rows = itertools.islice(backlog.rows(seed), count)
        self.rows = ((row, content) for row, content in rows if row % processes.count == processes.rank)
        #: How many rows the store may come to have.
        self.last_row = None if count is None else len(backlog.done) + count
        processes.on_main(lambda: self._mark_unfinished(stored_layers))
        return workspace.read_store()

    def finish(self, planned_seconds: float | None, disk_is_low: bool) -> Store:
        self.workspace.processes.on_main(lambda: self._mark_finished(planned_seconds))
        store = Store(self.workspace.store_folder)
        unused = (self.backlog.size or 0) - len(store.rows_done) + len(self.backlog.done)
        if unused > 0:
            limit = f"data.rows={self.data.rows}" if self.data.rows else "the rows that train.max_steps needs"
            if len(store.rows_done) != self.last_row:
                limit = "a full disk" if disk_is_low else "the data's share of the budget"
            log.info("Stopped at %s; %d more prompts were not used.", limit, unused)
        return store

    def _mark_unfinished(self, layers: tuple[int, ...]) -> None:
        workspace, builder = self.workspace, self.builder
        store = workspace.existing_store()
        if store is None or not store.entries:
            if store:
                store.discard()
            sources = self.backlog.inputs.identity()
            key = store_key(workspace.source, builder.config, sources, builder.seed, builder.writes_in_int8)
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

    def _mark_finished(self, planned_seconds: float | None) -> None:
        """The manifest records the goal and the time, so that a run can tell what the data cost its budget."""
        store = Store(self.workspace.store_folder)
        finished = store.counts() | {
            "rows_asked": max(self.goal.rows or 0, len(store.rows_done)),
            "budget": self.budget.total,
            "added_seconds": store.seconds - store.manifest.filling_since,
            # Data that was made with no thought of a budget is not charged to a later one.
            "charged": self.for_training or self.config.budget is not None,
            "planned_seconds": planned_seconds,
        }
        if store.entries:
            store.update_manifest(finished=finished)
