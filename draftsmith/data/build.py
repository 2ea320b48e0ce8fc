"""Fill a store: turn rows into documents, and write them in shards."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from draftsmith.data.answers import Answerer, NumberedPrompt
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.document import Document, annotate
from draftsmith.data.readers.formats import Dropped
from draftsmith.data.render import NO_ANSWER, prompt_to_answer, written_documents
from draftsmith.data.server import ServerAnswerer
from draftsmith.data.sizes import bytes_per_token, check_disk, size_in_words
from draftsmith.data.sources import Row
from draftsmith.data.store import Store, write_shard
from draftsmith.target.target import Target
from draftsmith.terminal import log, progress

#: A shard is written when it reaches this size or age, so a kill loses no more than that.
SHARD_BYTES = 128 * 2**20
SHARD_SECONDS = 60

NumberedRows = Iterator[tuple[int, Row]]
OutOfTime = Callable[[], bool]


@dataclass(frozen=True)
class Goal:
    """When a store is full: at this many rows or seconds in all, or else at the end of its sources."""

    rows: int | None
    seconds: float | None


class Builder:
    """Makes the documents of rows. `layers` are the hidden states to keep with them."""

    def __init__(self, target: Target, config: ResolvedDataConfig, seed: int, layers: tuple[int, ...]) -> None:
        self.target = target
        self.config = config
        self.seed = seed
        self.layers = layers
        #: For each row that gave no document and is in no shard yet, the reason.
        self.dropped: dict[int, str] = {}

    def rows(self, rows: NumberedRows, out_of_time: OutOfTime) -> Iterator[list[Document]]:
        """The documents of each row that is kept, as they are finished."""
        for documents in self._documents(rows, out_of_time):
            first = documents[0]
            if not first.supervised_tokens:
                self.dropped[first.row] = NO_ANSWER
            elif self.layers and first.signals is None:
                yield [annotate(self.target, document, self.layers, self.config.top_k) for document in documents]
            else:
                yield documents

    def _documents(self, rows: NumberedRows, out_of_time: OutOfTime) -> Iterator[list[Document]]:
        """Only answers that the local target writes come with their signals."""
        answered: list[list[Document]] = []
        prompts = self._prompts(rows, answered)
        if not self.config.regenerate and all(source.path for source in self.config.sources):
            for _ in prompts:
                yield answered.pop()
                if out_of_time():
                    return
            return
        for document in self._answer(filter(None, prompts), out_of_time):
            yield [document]
            while answered:
                yield answered.pop()
        yield from answered

    def _prompts(self, rows: NumberedRows, answered: list[list[Document]]) -> Iterator[NumberedPrompt | None]:
        """The prompts to answer. A row that brings its own answers goes to `answered`, and yields None."""
        chat = self.target.chat
        max_length = self.config.max_length
        for row, content in rows:
            try:
                if isinstance(content, Dropped):
                    raise content
                if content is None:
                    yield row, None
                elif self.config.regenerate:
                    yield row, prompt_to_answer(chat, content, max_length)
                else:
                    answered.append(written_documents(chat, content, row, max_length, self.target.stop_tokens))
                    yield None
            except Dropped as dropped:
                self.dropped[row] = str(dropped)

    def _answer(self, prompts: Iterator[NumberedPrompt], out_of_time: OutOfTime) -> Iterator[Document]:
        target = self.target
        if self.config.server.url:
            server = ServerAnswerer(target.chat, target.stop_tokens, self.config, target.spec.model, self.seed)
            return server.answer(prompts, out_of_time)
        return Answerer(target, self.config, self.layers, self.seed).answer(prompts, out_of_time)


class Filler:
    """Adds one process's rows to a store, until they run out or the goal's time does."""

    def __init__(self, store: Store, builder: Builder, goal: Goal, rank: int = 0, processes: int = 1) -> None:
        self.store = store
        self.builder = builder
        self.goal = goal
        self.rank = rank
        self.processes = processes
        self.token_bytes = bytes_per_token(store.spec, builder.layers, builder.config.top_k)
        self.started = time.monotonic()
        # These count all processes, by taking the others to be as fast as this one.
        self.rows_done = len(store.rows_done)
        self.new_tokens = 0
        self.first_share = self._share_done()
        self.checked_disk = False
        self.unwritten: list[Document] = []
        self.unwritten_tokens = 0
        self.written_at = self.started

    def fill(self, rows: NumberedRows) -> None:
        try:
            with progress("data") as show:
                for documents in self.builder.rows(rows, lambda: self._share_of_time() >= 1):
                    self._add(documents)
                    speed = self.new_tokens / (time.monotonic() - self.started)
                    show(self._share_done(), f"{self.rows_done:,} rows, {speed:,.0f} tokens/s")
                    if self._shard_is_due():
                        self._check_disk_once()
                        self._write_shard()
        finally:
            self._write_shard()

    def _add(self, documents: list[Document]) -> None:
        tokens = sum(len(document.tokens) for document in documents)
        self.unwritten += documents
        self.unwritten_tokens += tokens
        self.rows_done += self.processes
        self.new_tokens += tokens * self.processes

    def _share_of_time(self) -> float:
        if not self.goal.seconds:
            return 0.0
        return (self.store.seconds + time.monotonic() - self.started) / self.goal.seconds

    def _share_done(self) -> float:
        share_of_rows = self.rows_done / self.goal.rows if self.goal.rows else 0.0
        return max(self._share_of_time(), share_of_rows)

    def _shard_is_due(self) -> bool:
        is_large = self.unwritten_tokens * self.token_bytes > SHARD_BYTES
        return is_large or time.monotonic() - self.written_at > SHARD_SECONDS

    def _check_disk_once(self) -> None:
        """Under a time budget, only the pace so far tells how large the store will be."""
        share_made = self._share_done() - self.first_share
        if self.checked_disk or share_made <= 0:
            return
        self.checked_disk = True
        needed = self.new_tokens * self.token_bytes * (1 - self.first_share) / share_made
        log.info("At this pace the new rows take about %s.", size_in_words(needed))
        check_disk(self.store.folder, needed)

    def _write_shard(self) -> None:
        # Taken first, so that a write that fails is not tried again on the way out.
        documents = self.unwritten
        dropped = self.builder.dropped
        self.unwritten = []
        self.unwritten_tokens = 0
        self.builder.dropped = {}
        if documents or dropped:
            write_shard(self.store.folder, documents, dropped, self.rank, time.monotonic() - self.written_at)
        self.written_at = time.monotonic()
