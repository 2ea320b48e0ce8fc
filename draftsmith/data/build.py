"""Fill a store: read rows, have them answered, and write shards."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftsmith.data.answers import Answerer
from draftsmith.data.answers import NumberedPrompt as Job
from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document, annotate
from draftsmith.data.readers.formats import Dropped
from draftsmith.data.render import prompt_to_answer, written_documents
from draftsmith.data.server import ServerAnswerer
from draftsmith.data.sources import Row, mix, source_identity
from draftsmith.data.store import Store, write_shard
from draftsmith.errors import UserError
from draftsmith.files import digest
from draftsmith.target.source import ModelSource, choose_device, choose_dtype
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import Target
from draftsmith.terminal import log, progress

SHARD_BYTES = 128 * 2**20
SHARD_SECONDS = 60


@dataclass
class Goal:
    """When a store is full: after this many rows or seconds in all, or at the end of its sources."""

    rows: int | None
    seconds: float | None
    expected_rows: int | None = None


def store_key(checkpoint: ModelSource, config: DataConfig, seed: int) -> dict[str, Any]:
    """All that shapes the content of a store, apart from its layers and its amount."""
    settings = checkpoint.settings
    target = {
        "revision": checkpoint.revision(),
        "dtype": str(choose_dtype(settings.dtype, choose_device(settings.device), checkpoint.config)),
        "template": digest(checkpoint.tokenizer.chat_template),
        "template_args": settings.template_args,
        "vocabulary": digest(checkpoint.tokenizer.get_vocab()),
    }
    names = ("regenerate", "max_length", "max_new_tokens", "temperature", "features", "top_k")
    data = {name: getattr(config, name) for name in names} | {"answered_by_server": bool(config.server.url)}
    sources = {str(index): source_identity(source) for index, source in enumerate(config.sources)}
    return {"target": target, "data": data | {"sources": sources}, "seed": seed}


def stored_layers(spec: TargetSpec, config: DataConfig, taps: tuple[int, ...]) -> tuple[int, ...]:
    """Those of a new store: the head's own, and all that the other built-in heads read by default."""
    return tuple(sorted({*spec.default_taps, spec.num_layers, *taps})) if config.features == "stored" else ()


def bytes_per_token(spec: TargetSpec, layers: tuple[int, ...], top_k: int) -> int:
    return 5 + (2 * len(layers) * spec.hidden_size + 6 * top_k if layers else 0)


def check_disk(folder: Path, needed: float) -> None:
    free = shutil.disk_usage(next(path for path in [folder, *folder.resolve().parents] if path.exists())).free
    if needed > free:
        raise UserError(
            f"The data needs about {needed / 1e9:.1f} GB more, and {folder} has {free / 1e9:.1f} GB free. "
            "Use data.features=online, fewer data.rows, or data.store=<folder on a larger disk>."
        )


class Builder:
    """Makes this process's share of the rows that a store lacks."""

    def __init__(self, target: Target, config: DataConfig, seed: int, layers: tuple[int, ...]) -> None:
        self.target, self.config, self.seed, self.layers = target, config, seed, layers
        self.dropped: dict[int, str] = {}

    def _jobs(self, rows: Iterator[tuple[int, Row]], written: list[list[Document]]) -> Iterator[Job | None]:
        """Prompts to answer. A row that brings its own answers goes to `written`, and yields None."""
        chat, length = self.target.chat, int(self.config.max_length or 0)
        for row, content in rows:
            try:
                if isinstance(content, Dropped):
                    raise content
                if content is None or self.config.regenerate:
                    yield row, None if content is None else prompt_to_answer(chat, content, length)
                else:
                    written.append(written_documents(chat, content, row, length, self.target.stop_tokens))
                    yield None
            except Dropped as dropped:
                self.dropped[row] = str(dropped)

    def _answered(self, jobs: Iterator[Job], out_of_time: Callable[[], bool]) -> Iterator[Document]:
        target, config = self.target, self.config
        if config.server.url:
            return ServerAnswerer(target.chat, target.stop_tokens, config, target.spec.name, self.seed).answer(
                jobs, out_of_time
            )
        return Answerer(target, config, self.layers, self.seed).answer(jobs, out_of_time)

    def _unannotated(
        self, rows: Iterator[tuple[int, Row]], out_of_time: Callable[[], bool]
    ) -> Iterator[list[Document]]:
        written: list[list[Document]] = []
        jobs = self._jobs(rows, written)
        if self.config.regenerate or not all(source.path for source in self.config.sources):
            for document in self._answered(filter(None, jobs), out_of_time):
                yield [document]
                while written:
                    yield written.pop()
            yield from written
            return
        for _ in jobs:
            yield written.pop()
            if out_of_time():
                return

    def rows(self, rows: Iterator[tuple[int, Row]], out_of_time: Callable[[], bool]) -> Iterator[list[Document]]:
        """The documents of each row that is kept."""
        for documents in self._unannotated(rows, out_of_time):
            if not documents[0].supervised_tokens:
                self.dropped[documents[0].row] = "no answer of two tokens or more"
            elif self.layers and documents[0].signals is None:
                yield [annotate(self.target, document, self.layers, self.config.top_k) for document in documents]
            else:
                yield documents

    def fill(self, store: Store, goal: Goal, rank: int = 0, world: int = 1) -> None:
        done, started = store.rows_done, time.monotonic()
        numbered = itertools.islice(enumerate(mix(self.config.sources, self.seed)), goal.rows)
        mine = ((row, content) for row, content in numbered if row % world == rank and row not in done)
        size, total = bytes_per_token(store.spec, self.layers, self.config.top_k), goal.rows or goal.expected_rows
        waiting: list[Document] = []
        flushed, made, tokens, waiting_tokens, estimated = started, 0, 0, 0, False

        def time_share() -> float:
            return (store.seconds + time.monotonic() - started) / goal.seconds if goal.seconds else 0.0

        def flush() -> None:
            nonlocal flushed, waiting, waiting_tokens
            documents, dropped, waiting, waiting_tokens, self.dropped = waiting, self.dropped, [], 0, {}
            if documents or dropped:
                write_shard(store.folder, documents, dropped, rank, time.monotonic() - flushed)
            flushed = time.monotonic()

        try:
            with progress("data") as show:
                first_share = max(time_share(), len(done) / total if total else 0)
                for documents in self.rows(mine, lambda: time_share() >= 1):
                    length = sum(len(document.tokens) for document in documents)
                    waiting += documents
                    made, tokens, waiting_tokens = made + 1, tokens + length, waiting_tokens + length
                    share = max(time_share(), (len(done) + made * world) / total if total else 0)
                    speed = tokens * world / (time.monotonic() - started)
                    show(share, f"{len(done) + made * world:,} rows, {speed:,.0f} tokens/s")
                    if waiting_tokens * size > SHARD_BYTES or time.monotonic() - flushed > SHARD_SECONDS:
                        if not estimated and share > first_share:
                            needed, estimated = tokens * world * size * (1 - first_share) / (share - first_share), True
                            log.info("At this pace the data takes about %.1f GB.", needed / 1e9)
                            check_disk(store.folder, needed)
                        flush()
        finally:
            flush()
