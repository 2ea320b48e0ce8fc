"""Fill a store: write documents in shards, as they are made."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from draftsmith.data.build import Builder, NumberedRows
from draftsmith.data.document import Document
from draftsmith.data.report import DataReport
from draftsmith.data.shards import ShardWriter, write_shard
from draftsmith.data.sizes import bytes_per_token, free_disk, row_tokens, size_in_words
from draftsmith.data.store import Store
from draftsmith.memory import out_of_memory_advice
from draftsmith.terminal import log, progress

SHARD_BYTES = 128 * 2**20
SHARD_SECONDS = 60


@dataclass(frozen=True)
class Goal:
    """When a store is full: at this many rows or seconds in all, or else at the end of its sources."""

    rows: int | None
    seconds: float | None
    #: The bytes of the disk that must stay free, for the training that follows.
    spare_disk: int = 0
    #: If set, it takes the place of `seconds` as rows come. It is given a process's supervised tokens a second.
    seconds_at_rate: Callable[[float], float] | None = None


class StoreWriter:
    """Adds one process's rows to a store, until they run out, or the goal's time or the disk's room does."""

    def __init__(
        self, store: Store, builder: Builder, goal: Goal, rank: int, processes: int, shard_seconds: float | None = None
    ) -> None:
        self.store = store
        self.builder = builder
        self.goal = goal
        self.rank = rank
        self.processes = processes
        self.token_bytes = bytes_per_token(store.spec, store.layers, builder.config.top_k)
        self.started = time.monotonic()
        # These count all processes, by taking the others to be as fast as this one.
        self.rows_done = len(store.rows_done)
        self.new_tokens = 0
        #: Of this process alone.
        self.supervised_tokens = 0
        self.last_row: int | None = None
        self.goal_seconds = goal.seconds
        self.longest_row = row_tokens(builder.config)
        self.disk_is_low = False
        self.writer = ShardWriter(SHARD_BYTES, shard_seconds or SHARD_SECONDS)
        self.written_at = self.started

    @property
    def is_out_of_time(self) -> bool:
        return self._share_of_time() >= 1

    @property
    def must_stop(self) -> bool:
        return self.disk_is_low or self.is_out_of_time

    def fill(self, rows: NumberedRows, keep: Callable[[list[Document]], None] | None = None) -> None:
        """`keep` takes the documents with their signals, and the store then gets only their tokens."""
        with out_of_memory_advice("data"), progress("data") as show:
            try:
                for documents in self.builder.rows(rows, lambda: self.must_stop):
                    if keep:
                        keep(documents)
                        documents = [replace(document, signals=None) for document in documents]
                    self._add(documents)
                    speed = self.new_tokens / (time.monotonic() - self.started)
                    share_of_rows = self.rows_done / self.goal.rows if self.goal.rows else 0.0
                    show(max(self._share_of_time(), share_of_rows), f"{self.rows_done:,} rows, {speed:,.0f} tokens/s")
                    if self.writer.is_due:
                        self._write_shard()
                    self.disk_is_low = self.disk_is_low or self._lacks_room()
            finally:
                self._write_shard()
                self.writer.wait()

    def _add(self, documents: list[Document]) -> None:
        lengths = [len(document.tokens) for document in documents]
        self.writer.add(documents, sum(lengths) * self.token_bytes)
        self.longest_row = max(self.longest_row, *lengths)
        if documents[0].row != self.last_row:
            self.rows_done += self.processes
        self.last_row = documents[0].row
        self.new_tokens += sum(lengths) * self.processes
        self.supervised_tokens += sum(document.supervised_tokens for document in documents)
        # Rows that the deadline has cut come all at once, and must not move it.
        if self.goal.seconds_at_rate and not self.is_out_of_time:
            self.goal_seconds = self.goal.seconds_at_rate(self.supervised_tokens / (time.monotonic() - self.started))

    def _share_of_time(self) -> float:
        if not self.goal_seconds:
            return 0.0
        return (self.store.seconds + time.monotonic() - self.started) / self.goal_seconds

    def _lacks_room(self) -> bool:
        """Stop while there is still room for all that every process has begun."""
        begun_bytes = self.writer.unwritten_bytes + self.builder.rows_under_way * self.longest_row * self.token_bytes
        # A shard may be on its way to the disk too.
        needed = (begun_bytes + SHARD_BYTES) * self.processes + self.goal.spare_disk
        free = free_disk(self.store.folder)
        if free < needed:
            log.warning(
                f"The disk has only {size_in_words(free)} free, so the data ends here, at {self.rows_done} rows. "
                "For more, make room and run `draftsmith data`, or start anew with data.features=stream."
            )
        return free < needed

    def _write_shard(self) -> None:
        if not self.writer.unwritten and not self.builder.dropped:
            return
        seconds = time.monotonic() - self.written_at
        self.written_at += seconds
        dropped, self.builder.dropped = self.builder.dropped, {}
        report, self.builder.report = self.builder.report, DataReport()
        self.writer.write(lambda shard: write_shard(self.store.folder, shard, dropped, self.rank, seconds, report))
