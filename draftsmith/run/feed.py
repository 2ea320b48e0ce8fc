"""The writing half of `data.features=stream`: new rows, a replay buffer's worth at a time."""

import gc
import time
from contextlib import ExitStack
from dataclasses import replace

from draftsmith.data.buffer import ReplayBuffer, buffer_bytes, default_buffer_tokens
from draftsmith.data.build import NumberedRows
from draftsmith.data.fill import StoreWriter
from draftsmith.data.shards import Entry
from draftsmith.data.sizes import size_in_words
from draftsmith.data.store import Store
from draftsmith.errors import UserError
from draftsmith.heads.base import Head
from draftsmith.memory import free_memory, release_freed_memory
from draftsmith.run.budget import MOST_DATA_SHARE, Pace
from draftsmith.run.data_job import DataJob
from draftsmith.run.workspace import Workspace
from draftsmith.terminal import log
from draftsmith.train.config import ResolvedTrainConfig
from draftsmith.transfers import CPU

#: No row is begun that is expected to end beyond this share of the buffer.
FILL = 0.9
#: With the answers that are under way, a kill loses less than a minute.
SHARD_SECONDS = 30


class Feed:
    """Fills the replay buffer with new rows, whose tokens go to the store. Without a `job`, there are none."""

    def __init__(
        self, workspace: Workspace, job: DataJob | None, head: Head, train: ResolvedTrainConfig, locks: ExitStack
    ) -> None:
        """`head` and `train` give the first estimate of a step's time. `locks` keeps other runs out of the store."""
        self.workspace = workspace
        self.processes = processes = workspace.processes
        self.job = job
        source, config = workspace.source, workspace.config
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
        store = job.begin(layers, stored_layers=()) if job else workspace.read_store()
        self.buffer = ReplayBuffer(store, workspace.target, layers, capacity)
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
        job, processes, before = self.job, self.processes, self.store.seconds
        waiting_tokens = sum(entry.length for entry in waiting if entry.row % processes.count == processes.rank)
        goal = replace(job.goal, rows=job.last_row, seconds=None)
        if seconds_left is not None:
            left = max(seconds_left, 1e-3)
            most = before + left * MOST_DATA_SHARE
            goal = replace(goal, seconds=most, seconds_at_rate=lambda rate: before + left * self.data_share(rate))
        writer = StoreWriter(self.store, job.builder, goal, processes.rank, processes.count, SHARD_SECONDS)
        room = FILL * self.buffer.capacity - waiting_tokens
        release_freed_memory()  # The steps have left it, and the KV cache would come on top.
        # Until some rows have shown their length, few are begun. So the first ones may leave much room.
        writer.fill(self._rows_that_fit(job, writer, room), self.buffer.keep)
        if not self.store.entries and not writer.must_stop:
            writer.fill(self._rows_that_fit(job, writer, room), self.buffer.keep)
        if writer.supervised_tokens:
            self.pace = replace(self.pace, writing=writer.supervised_tokens / (time.monotonic() - writer.started))
        endings = processes.from_all((self._has_rows, writer.is_out_of_time, writer.disk_is_low))
        has_rows, self.met_deadline, disk_is_low = map(any, zip(*endings, strict=True))
        self.buffer.store = self.workspace.read_store()
        gc.collect()  # The engine's cache makes way for training.
        release_freed_memory()
        if self.met_deadline or disk_is_low or not has_rows:
            self.finish(disk_is_low)

    def _rows_that_fit(self, job: DataJob, writer: StoreWriter, room: float) -> NumberedRows:
        counts, processes = self.store.counts(), self.processes.count
        while True:
            rows, tokens = writer.rows_done - len(self.store.dropped), counts["tokens"] + writer.new_tokens
            length = tokens / rows if rows else job.data.max_length
            if writer.new_tokens / processes + job.builder.rows_under_way * length >= room:
                return
            if (row := next(job.rows, None)) is None:
                self._has_rows = False
                return
            yield row

    def finish(self, disk_is_low: bool = False) -> None:
        """No more rows are to come."""
        job, self.job = self.job, None
        if job:
            self.buffer.store = job.finish(self.store.seconds, disk_is_low)

    def tokens_to_come(self, seconds_left: float | None = None) -> float:
        """The supervised tokens that are yet to be written, roughly."""
        if not self.job:
            return 0.0
        limits = []
        if last_row := self.job.last_row:
            counts = self.store.counts()
            limits.append((last_row / max(1, counts["rows_read"]) - 1) * counts["supervised_tokens"])
        if seconds_left is not None:
            rate = self.pace.writing
            limits.append(max(0.0, seconds_left) * self.data_share(rate) * rate * self.processes.count)
        return min(limits)
