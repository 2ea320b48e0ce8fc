"""`data.features=stream`: make data and train in turns.

A turn fills each process's replay buffer with rows of its own, and trains on them a few times. They are the rows that
the store has and training has not reached, and then new ones. When neither are left, training goes round the store.
"""

import gc
import itertools
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from draftsmith.data.buffer import ReplayBuffer, buffer_bytes, default_buffer_tokens
from draftsmith.data.build import NumberedRows
from draftsmith.data.fill import StoreWriter
from draftsmith.data.shards import Entry, read_index
from draftsmith.data.sizes import size_in_words
from draftsmith.data.store import Store, as_ranges, in_ranges
from draftsmith.errors import UserError
from draftsmith.heads.base import Head
from draftsmith.memory import free_memory, release_freed_memory
from draftsmith.run.budget import MOST_DATA_SHARE, Pace
from draftsmith.run.data_job import DataJob
from draftsmith.run.workspace import Workspace
from draftsmith.terminal import log
from draftsmith.train.batches import Shares, global_batches
from draftsmith.train.dataset import TrainingData
from draftsmith.train.plan import Progress, TrainingPlan, resolve_training
from draftsmith.transfers import CPU

#: No row is begun that is expected to end beyond this share of the buffer.
FILL = 0.9
#: Where there is time for more, rows come round again, which spreads their repeats out.
MOST_REPLAYS = 4
#: No turn begins in this last share of the time, in which the learning rate is too low to learn new rows.
LAST_SHARE = 0.05
#: A kill loses less than a minute, whether it comes in training or in writing.
SAVE_SECONDS = 50
SHARD_SECONDS = 30


class Feed:
    """Fills the replay buffer with new rows, whose tokens go to the store. Without a `job`, there are none."""

    def __init__(self, workspace: Workspace, job: DataJob | None, head: Head, locks: ExitStack) -> None:
        """`locks` keeps other runs from adding to the store."""
        self.workspace = workspace
        self.processes = processes = workspace.processes
        self.job = job
        source, config = workspace.source, job.config if job else workspace.settings.config
        layers = tuple(sorted({*head.taps, source.spec.num_layers}))
        token_bytes = buffer_bytes(source.spec, len(layers), config.data.top_k)
        capacity = config.data.buffer_tokens or default_buffer_tokens(token_bytes, source.device, processes.count)
        capacity = processes.as_on_main(capacity)
        size = size_in_words(capacity * token_bytes)
        if capacity * token_bytes > free_memory(CPU):
            raise UserError(f"A replay buffer of {size} does not fit in memory. Lower data.buffer_tokens.")
        log.info("Streaming through a replay buffer of %s tokens, or %s.", f"{capacity:,}", size)
        if job:
            locks.enter_context(job.locked())
            self.goal = replace(job.goal, spare_disk=job.spare_disk(head))
            self.builder, self.rows, self.last_row = job.begin(layers, stored_layers=())
        self.buffer = ReplayBuffer(Store(workspace.store_folder), workspace.target, layers, capacity)
        processes.wait_for_all()
        train = resolve_training(config.train, source.device, source.spec, type(head))
        #: Estimates at first. Each turn replaces them with what it measured.
        self.pace = Pace.measure(head, train, source.device, runs_target=False)
        #: Whether the last rows were ended by the time, so that what is left of it is for training on them.
        self.met_deadline = False
        self._has_rows = True

    @property
    def store(self) -> Store:
        return self.buffer.store

    def data_share(self, rate: float) -> float:
        return (self.job and self.job.data.share) or self.pace.data_share(rate)

    def write(self, seconds_left: float | None, waiting: list[Entry]) -> None:
        """Add rows until the buffer is full beside those `waiting`, or data has had its share of `seconds_left`."""
        assert self.job
        before = self.store.seconds
        waiting_tokens = sum(
            entry.length for entry in waiting if entry.row % self.processes.count == self.processes.rank
        )
        goal = replace(self.goal, rows=self.last_row, seconds=None)
        if seconds_left is not None:
            left = max(seconds_left, 1e-3)
            goal = replace(
                goal,
                seconds=before + left * MOST_DATA_SHARE,
                seconds_at_rate=lambda rate: before + left * self.data_share(rate),
            )
        processes = self.processes
        writer = StoreWriter(self.store, self.builder, goal, processes.rank, processes.count, SHARD_SECONDS)
        room = FILL * self.buffer.capacity - waiting_tokens
        # Until some rows have shown their length, few are begun. So the first ones may leave much room.
        for _ in range(1 if self.store.entries else 2):
            if not writer.must_stop:
                writer.fill(self._rows_that_fit(writer, room), self.buffer.keep)
        if writer.supervised_tokens:
            self.pace = replace(self.pace, writing=writer.supervised_tokens / (time.monotonic() - writer.started))
        endings = processes.from_all((self._has_rows, writer.is_out_of_time, writer.disk_is_low))
        has_rows, self.met_deadline, disk_is_low = map(any, zip(*endings, strict=True))
        self.buffer.store = Store(self.workspace.store_folder)
        gc.collect()  # The engine's cache makes way for training.
        release_freed_memory()
        if self.met_deadline or disk_is_low or not has_rows:
            self.finish(disk_is_low)

    def _rows_that_fit(self, writer: StoreWriter, room: float) -> NumberedRows:
        counts, processes = self.store.counts(), self.processes.count
        while True:
            rows, tokens = writer.rows_done - len(self.store.dropped), counts["tokens"] + writer.new_tokens
            length = tokens / rows if rows else self.builder.config.max_length
            if writer.new_tokens / processes + self.builder.rows_under_way * length >= room:
                return
            if (row := next(self.rows, None)) is None:
                self._has_rows = False
                return
            yield row

    def finish(self, disk_is_low: bool = False) -> None:
        """No more rows are to come."""
        job, self.job = self.job, None
        if job:
            self.buffer.store = job.finish(self.goal, self.last_row, self.store.seconds, disk_is_low)

    def tokens_to_come(self, seconds_left: float | None = None) -> float:
        """The supervised tokens that are yet to be written, roughly."""
        if not self.job:
            return 0.0
        limits = []
        if self.last_row:
            counts = self.store.counts()
            limits.append((self.last_row / max(1, counts["rows_read"]) - 1) * counts["supervised_tokens"])
        if seconds_left is not None:
            rate = self.pace.writing
            limits.append(max(0.0, seconds_left) * self.data_share(rate) * rate * self.processes.count)
        return min(limits)


class Stream(TrainingData):
    """`training` is this process's part of the turn. `Progress` says which rows that has, so a resumed run goes on."""

    def __init__(self, feed: Feed, plan: TrainingPlan, progress: Progress, validation: list[Entry]) -> None:
        super().__init__(feed.store, feed.buffer, feed.workspace.source.device, validation)
        self.feed = feed
        notes = (read_index(self.store.folder / entry.shard)[1] for entry in validation)
        self._validation_digests = {content for note in notes for content in note.digests.values()}
        self._read_store(progress)
        #: When this process began to train on the turn, and at which step.
        self._began: tuple[float, int] | None = None
        if not self._load_turn(progress):
            self._begin_turn(plan, progress, is_written=any(feed.processes.from_all(feed.buffer.has_documents)))

    @property
    def training_documents(self) -> int:
        return len(self.all_training)

    @property
    def epoch_documents(self) -> float:
        if not self.feed.job:
            return self.training_documents
        return max(self.training_documents, self.feed.last_row or math.inf)

    def save_seconds(self, progress: Progress) -> float:
        return SAVE_SECONDS

    def prepare(self, plan: TrainingPlan, progress: Progress) -> None:
        """Begin the next turn, if one has ended."""
        feed = self.feed
        if progress.turn_end is None or progress.step < progress.turn_end:
            return
        if self._began:
            since, first_step = self._began
            tokens = (progress.step - first_step) * plan.config.batch_tokens / feed.processes.count
            feed.pace = replace(feed.pace, training=tokens / (time.monotonic() - since))
        if progress.share > 1 - LAST_SHARE and not plan.schedule.max_steps:
            progress.turn_end = None
            return

        feed.buffer.clear()
        is_written = False
        while feed.job:
            waiting = self._waiting(progress)
            sizes = [sum(entry.length for entry in share) for share in self._by_process(waiting)]
            if (is_written and waiting) or max(sizes) >= FILL * feed.buffer.capacity:
                break
            feed.write(_seconds_left(plan, progress), waiting)
            is_written = True
            self._read_store(progress)
        self._begin_turn(plan, progress, is_written)

    def batches(self, plan: TrainingPlan, progress: Progress, processes: int) -> Iterator[Shares]:
        self._began = time.monotonic(), progress.step
        tokens = math.ceil(plan.config.batch_tokens / processes)
        endless = [
            global_batches(share, tokens, plan.seed, 0) if share else itertools.repeat([]) for share in self._turn
        ]
        end = None if progress.turn_end is None else progress.turn_end - progress.turn_start
        return map(list, itertools.islice(zip(*endless, strict=True), progress.step - progress.turn_start, end))

    def _read_store(self, progress: Progress) -> None:
        self.store = store = self.feed.store
        training, held_out = store.split()
        # A prompt of `data.validation_path` may turn up among those that were not read when it was chosen.
        self.all_training = [one for one in training if store.digests.get(one.row) not in self._validation_digests]
        if not self._validation_digests and held_out != self.held_out:  # Earlier scores are of other documents.
            self.held_out, progress.best = held_out, 0.0

    def _waiting(self, progress: Progress) -> list[Entry]:
        """The documents that training has not reached."""
        reached = in_ranges(progress.rows_reached)
        return [entry for entry in self.all_training if entry.row not in reached]

    def _by_process(self, entries: list[Entry]) -> Shares:
        count = self.feed.processes.count
        return [[entry for entry in entries if entry.row % count == rank] for rank in range(count)]

    def _load_turn(self, progress: Progress) -> bool:
        """Whether the store has any of its rows."""
        rows = in_ranges(progress.rows_reached) - in_ranges(progress.rows_before_turn)
        entries = [entry for entry in self.all_training if entry.row in rows]
        self._turn = self._by_process(entries)
        self.training = self._turn[self.feed.processes.rank] or entries
        return bool(entries)

    def _begin_turn(self, plan: TrainingPlan, progress: Progress, is_written: bool) -> None:
        """Rows that were just written are in the buffer. Of others, it takes as many as fit."""
        feed = self.feed
        if not (waiting := self._waiting(progress)):
            progress.rows_reached, waiting = [], self.all_training
        rows = set()
        for share in self._by_process(waiting):
            starts = itertools.accumulate((entry.length for entry in share), initial=0)
            room = (2 if is_written else FILL) * feed.buffer.capacity
            rows |= {entry.row for entry, start in zip(share, starts, strict=False) if start < room}
        later_rows = {entry.row for entry in waiting} - rows
        progress.rows_before_turn = progress.rows_reached
        progress.rows_reached = as_ranges(self.store.rows_done - later_rows)
        self._load_turn(progress)

        is_all = not feed.job and len(waiting) == len(self.all_training)
        progress.turn_start, progress.turn_end = progress.step, None
        if later_rows or not (is_all or feed.met_deadline):
            tokens = sum(entry.supervised_tokens for share in self._turn for entry in share)
            replays = feed.processes.as_on_main(self._replays(plan, progress, waiting))
            progress.turn_end = progress.step + math.ceil(replays * tokens / plan.config.batch_tokens)

    def _replays(self, plan: TrainingPlan, progress: Progress, waiting: list[Entry]) -> float:
        """How often each document of the turn is trained on."""
        feed, schedule = self.feed, plan.schedule
        pace = feed.pace
        tokens = sum(entry.supervised_tokens for entry in waiting)
        if schedule.max_steps:  # No rate is read, so the run is reproducible.
            tokens_left = (schedule.max_steps - progress.step) * plan.config.batch_tokens
            return min(max(1, tokens_left / (tokens + feed.tokens_to_come())), MOST_REPLAYS)
        if feed.job:
            share = feed.data_share(pace.writing)
            replays = (1 - share) / share * pace.training / pace.writing
        else:
            replays = (_seconds_left(plan, progress) or 0) * pace.training * feed.processes.count / tokens
            replays = min(replays, MOST_REPLAYS)
        return max(1, min(replays, schedule.max_epochs))


def _seconds_left(plan: TrainingPlan, progress: Progress) -> float | None:
    return plan.schedule.seconds and plan.schedule.seconds - progress.seconds
