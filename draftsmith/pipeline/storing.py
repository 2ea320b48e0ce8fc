"""The data stage: make a store, grow it, take it as it is, or refuse it."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from draftsmith.conf.schema import Config
from draftsmith.data.build import Builder, Filler, Goal
from draftsmith.data.given import given_prompts_folder
from draftsmith.data.key import store_key
from draftsmith.data.parts import Inputs, Part
from draftsmith.data.sizes import bytes_per_token, check_disk, size_in_words, stored_layers
from draftsmith.data.sources import Row, refuse_empty_sources
from draftsmith.data.store import Store
from draftsmith.errors import UserError, suggest
from draftsmith.files import differences, digest
from draftsmith.paths import absolute
from draftsmith.pipeline.budget import Extension, rows_for_steps
from draftsmith.pipeline.workspace import Workspace
from draftsmith.terminal import log
from draftsmith.train.checkpoints import Checkpoint
from draftsmith.train.resolve import resolve_training

#: A store that has had this much of its time is not reopened for the rest.
NEARLY_ALL = 0.95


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

    @classmethod
    def of(cls, store: Store) -> "DataSummary":
        return cls(store.folder, **store.counts())

    @property
    def tally(self) -> str:
        tally = f"{self.rows_read} rows read, {self.rows_kept} kept, {sum(self.rows_dropped.values())} dropped"
        reasons = ", ".join(f"{count} {reason}" for reason, count in self.rows_dropped.items())
        return f"{tally} ({reasons})" if reasons else tally


@dataclass(frozen=True)
class Training:
    """The training that follows the data stage."""

    checkpoint: Checkpoint | None = None
    extension: Extension | None = None


class DataStage:
    """Constructing it checks all that can be checked, and decides whether to make rows. `run` then does so."""

    def __init__(self, workspace: Workspace, config: Config, training: Training | None = None) -> None:
        self.workspace = workspace
        self.config = config
        self.training = training
        self.folder = workspace.store_folder
        self.data = workspace.resolve_data(config)
        store = workspace.existing_store()
        #: The store so far. One without documents counts as none, so that other settings can be tried in its place.
        self.store = store if store and store.entries else None
        self.inputs = self._find_inputs()
        self.parts: list[Part] = []
        if self.store is None:
            self.makes_rows = True
            self._start_store()
        else:
            self.makes_rows = self._grows(self.store)

    def run(self, taps: Callable[[], tuple[int, ...]]) -> Store:
        """`taps` gives the layers that the head reads, which a new store must hold."""
        processes = self.workspace.processes
        processes.wait_for_all()
        store = self.store
        if store is None or self.makes_rows:
            # The run's own folder is locked already.
            own_lock = self.folder == self.workspace.folder.root
            with nullcontext() if own_lock else processes.locked(self.folder):
                store = self._fill(taps)
        summary = DataSummary.of(store)
        if not store.entries:
            raise UserError(
                f"No row can be trained on: {summary.tally}. "
                "Check the rows with data.preview=true, or raise data.max_length."
            )
        tokens = f"{summary.tokens:,} tokens, {summary.supervised_tokens:,} supervised"
        log.info("Data: %s; %s, in %s.", summary.tally, tokens, store.folder)
        return store

    def seconds_spent(self, store: Store) -> float:
        """The part of this run's budget, or of what was just added to it, that went into `store`."""
        if not self._made_for(store, self.config.seconds):
            return 0.0
        if self._in_own_folder and not (self.training and self.training.checkpoint):
            return store.seconds
        return store.manifest["finished"].get("added_seconds", store.seconds)

    # Deciding

    @property
    def _in_own_folder(self) -> bool:
        return absolute(self.folder) == absolute(self.workspace.folder.store)

    @property
    def _run_tag(self) -> str:
        """Tells a shared store which run filled it. It holds when the two folders move together."""
        return digest(Path(*absolute(self.workspace.folder.root).parts[-2:]).as_posix())

    def _made_for(self, store: Store, budget: float | None) -> bool:
        """Whether the store was last filled by this run, under that budget."""
        finished = store.manifest["finished"]
        if not finished or finished["budget"] != budget:
            return False
        return self._in_own_folder or finished.get("run") == self._run_tag

    @property
    def _holds_trained_rows(self) -> bool:
        """Whether the run has a checkpoint, and the store all that it has trained on."""
        checkpoint = self.training.checkpoint if self.training else None
        return bool(checkpoint and self.store and self.store.as_of(checkpoint.data))

    def _find_inputs(self) -> Inputs | None:
        """None if the files are gone, and the run can go on without them."""
        try:
            return Inputs(self.data.sources)
        except UserError as error:
            inherited = not self.workspace.typed("data.path", "data.mix")
            usable = self._holds_trained_rows or (self.training and self.store and self.store.is_finished)
            if not (inherited and usable):
                raise
            log.warning("Going on with the rows that the store has. %s", error)
            return None

    def _start_store(self) -> None:
        assert self.inputs
        refuse_empty_sources(self.data.sources)
        self.parts = [self.inputs.first_part()]
        self._count_rows()
        if any(source.path for source in self.data.sources):
            return
        if self.config.data.store and self.training:
            # A mistyped data.store looks just like a new one.
            beside = [str(path) for path in self.folder.parent.glob("*") if Store.exists(path)]
            hint = suggest(str(self.folder), beside)
            log.warning("There is no store at %s, so one is made there, from invented prompts.%s", self.folder, hint)
        else:
            log.info("With no data.path, the target invents its own prompts.")

    def _grows(self, store: Store) -> bool:
        """Whether to add rows to `store`. Raises if it cannot serve these settings."""
        if self.inputs is None:
            self._refuse_differences(store, self._differences(store, {}, only_target=True))
            return False
        self.parts = self.inputs.parts_of(store)
        sources = self.inputs.identity_beside(store, self.parts)
        if self.data.path and absolute(self.data.path) == absolute(given_prompts_folder(self.folder)):
            sources = store.key["data"]["sources"]  # prompts that are handed over join any store
        mismatches = self._differences(store, sources)
        new_part = None if mismatches else self._new_part(store)
        if new_part:
            self.parts.append(new_part)

        if new_part or self._must_grow(store):
            self._refuse_differences(store, mismatches)
        elif mismatches:
            # Training takes a finished store as it is. Only the target must fit, and any data settings that were given.
            only_target = bool(self.training) and not self.config.data.describes_content
            self._refuse_differences(store, self._differences(store, sources, only_target, any_dtype=True))
            return False
        elif not self._would_grow(store):
            return False
        self._count_rows()
        return not store.is_finished or self._rows_left() != 0

    def _must_grow(self, store: Store) -> bool:
        if not store.is_finished:
            return not self._holds_trained_rows
        if self.training:
            return (self.data.rows or 0) > store.manifest["finished"]["rows_asked"]
        return self._falls_short(store)

    def _would_grow(self, store: Store) -> bool:
        """An unfinished store is finished if that is possible, and a run that is made longer gets more of its data."""
        if not store.is_finished:
            return True
        extension = self.training.extension if self.training else None
        if extension is None or not extension.restarts:
            return False
        return self._made_for(store, extension.checkpoint.settings["budget"]) and self._falls_short(store)

    def _falls_short(self, store: Store) -> bool:
        goal = self._goal()
        lacks_rows = len(store.rows_done) < (goal.rows or math.inf)
        has_time = store.seconds < NEARLY_ALL * (goal.seconds or math.inf)
        return lacks_rows and has_time

    def _new_part(self, store: Store) -> Part | None:
        assert self.inputs
        part = self.inputs.new_part(store, self.parts)
        if part is None:
            return None
        names = ", ".join(name for files in part.files for name in files or {})
        if self.data.rows and len(store.rows_done) >= self.data.rows:
            log.warning("The store has its data.rows=%d, so these are not added: %s. Raise it.", self.data.rows, names)
            return None
        log.info("Adding to the store: %s.", names)
        return part

    def _differences(
        self, store: Store, sources: dict[str, Any], only_target: bool = False, any_dtype: bool = False
    ) -> list[str]:
        """`any_dtype` is for a store that is only read: features in another precision serve training just as well."""
        key = store_key(self.workspace.source, self.data, sources, self.config.seed)
        if only_target or any_dtype:
            key["target"]["dtype"] = store.key["target"]["dtype"]
        # Weights that are held in memory have no files to compare, and weights in files no fingerprint until loaded.
        in_memory = self.workspace.source.in_memory or store.manifest.get("target_in_memory")
        other_revision = key["target"]["revision"] != store.key["target"]["revision"]
        if other_revision and in_memory and self.workspace.target.spec.fingerprint == store.spec.fingerprint:
            key["target"]["revision"] = store.key["target"]["revision"]
        if only_target:
            return differences(store.key["target"], key["target"], "target.")
        return differences(store.key, key)

    def _refuse_differences(self, store: Store, changes: list[str]) -> None:
        if changes:
            raise UserError(
                f"{store.folder} was made from {store.spec.name} with other settings: {'; '.join(changes)}. "
                "Give the settings that it was made with, or choose another output_dir or data.store."
            )

    def _goal(self) -> Goal:
        """When the store is full, in all. Files that were added later get an allowance of their own."""
        config = self.config
        newest = self.parts[-1] if self.parts else Part(0, [], [])
        rows = self.data.rows
        if rows is None and config.train.max_steps:
            source = self.workspace.source
            batch_tokens = resolve_training(config.train, source.device, source.spec).batch_tokens
            rows = newest.rows_before + rows_for_steps(config.train.max_steps, batch_tokens, self.data.max_new_tokens)

        ends_by_itself = rows is not None or any(source.path for source in self.data.sources)
        if config.seconds is None or (config.budget is None and ends_by_itself and not self.training):
            return Goal(rows, None)
        extension = self.training.extension if self.training else None
        allowance = extension.added_seconds if extension and extension.added_seconds else config.seconds
        seconds = max(config.seconds * self.data.share, newest.seconds_before + allowance * self.data.share)
        return Goal(rows, seconds)

    # Filling

    def _open_parts(self) -> list[Part]:
        """Those that may have rows left and can be read, the newest first."""
        done = self.store.rows_done if self.store else set()
        return [
            part
            for part in reversed(self.parts)
            if self.inputs and self.inputs.can_read(part) and part.rows != part.rows_among(done)
        ]

    def _count_rows(self) -> None:
        """Counting also reads the start of each file, so that a bad one fails before any long work."""
        assert self.inputs
        for part in self._open_parts():
            if part.rows is None:
                part.rows = self.inputs.count_rows(part)

    def _rows_left(self) -> int | None:
        """How many rows the sources have that the store lacks, if that is known."""
        done = self.store.rows_done if self.store else set()
        left = 0
        for part in self._open_parts():
            if part.rows is None:
                return None
            left += part.rows - part.rows_among(done)
        return left

    def _wanted_rows(self, done: set[int], count: int | None) -> Iterator[tuple[int, Row]]:
        """This process's share of the next `count` rows that the store lacks."""
        assert self.inputs
        processes = self.workspace.processes
        streams = [self.inputs.numbered_rows(part, self.config.seed) for part in self._open_parts()]
        lacking = ((row, content) for row, content in itertools.chain(*streams) if row not in done)
        for row, content in itertools.islice(lacking, count):
            if row % processes.count == processes.rank:
                yield row, content

    def _fill(self, taps: Callable[[], tuple[int, ...]]) -> Store:
        workspace = self.workspace
        spec = workspace.source.spec
        layers = self.store.layers if self.store else stored_layers(spec, self.data, taps())
        done = self.store.rows_done if self.store else set()
        goal = self._goal()
        rows_left = self._rows_left()
        limits = [rows_left, max(0, goal.rows - len(done)) if goal.rows else None]
        count = min((limit for limit in limits if limit is not None), default=None)
        if count is not None and not goal.seconds:
            row_tokens = min(self.data.max_new_tokens, self.data.max_length)
            needed = count * row_tokens * bytes_per_token(spec, layers, self.data.top_k)
            log.info("The new rows will take about %s.", size_in_words(needed))
            check_disk(self.folder, needed)

        builder = Builder(workspace.target, self.data, self.config.seed, layers)
        with workspace.processes.main_writes() as is_main:
            if is_main:
                self._open_for_filling(layers)
        store = Store(self.folder)
        workspace.processes.wait_for_all()
        expected = Goal(None if count is None else len(done) + count, goal.seconds)
        filler = Filler(store, builder, expected, workspace.processes.rank, workspace.processes.count)
        filler.fill(self._wanted_rows(done, count))
        with workspace.processes.main_writes() as is_main:
            if is_main:
                self._mark_finished(Store(self.folder), goal)

        store = Store(self.folder)
        if rows_left and (unread := rows_left - (len(store.rows_done) - len(done))):
            log.info("%d rows were not reached within budget, data.rows or train.max_steps.", unread)
        return store

    def _open_for_filling(self, layers: tuple[int, ...]) -> None:
        assert self.inputs
        workspace = self.workspace
        store = workspace.existing_store()
        if store and store.entries and store.rows_done != (self.store.rows_done if self.store else set()):
            raise UserError(f"Another run has just added to {self.folder}. Run the same command again.")
        if store is None or not store.entries:
            if store:
                store.discard()
            key = store_key(workspace.source, self.data, self.inputs.identity(), self.config.seed)
            Store.create(self.folder, workspace.target.spec, workspace.target.frozen, key, layers)
            store = Store(self.folder)
            store.manifest["target_in_memory"] = workspace.source.in_memory
        elif store.is_finished:
            store.remember_rows()
        # An interrupted filling keeps its start, so that all of its time is charged to the budget.
        resumes = not store.manifest["finished"]
        since = store.manifest.get("filling_since", 0.0) if resumes else store.seconds
        store.update_manifest(finished=None, filling_since=since, parts=[asdict(part) for part in self.parts])

    def _mark_finished(self, store: Store, goal: Goal) -> None:
        if not store.entries:
            return
        finished = store.counts() | {
            "rows_asked": max(goal.rows or 0, len(store.rows_done)),
            "budget": self.config.seconds,
            "added_seconds": store.seconds - store.manifest["filling_since"],
            "run": self._run_tag if self.training else None,
        }
        store.update_manifest(finished=finished)
