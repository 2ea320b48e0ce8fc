"""Turns finished sequences into training documents, and writes them without holding up the engine."""

import threading
import time

from prometheus_client import Counter

from draftsmith.data.document import Document
from draftsmith.decode.sequence import Sequence
from draftsmith.errors import first_line
from draftsmith.serve.recording import SHARD_OVERHEAD, Recording
from draftsmith.terminal import log

#: A shard is written when it reaches this size or age, so a kill loses no more than that.
SHARD_BYTES = 32 * 2**20
SHARD_SECONDS = 10.0
#: A small recording has smaller shards, so that making room removes only a little of it.
FEWEST_SHARDS = 8

#: Why an answer may not be recorded. The log says each once, and the metrics count them all.
REASONS = {
    "too_short": None,
    "too_long": "its prompt fills data.max_length. Raise that to record such answers",
    "too_large": "it is larger than the whole recording may be. Raise serve.record_gb",
    "slow_disk": "the disk does not keep up",
    "in_use": "the recording is full, and nothing is removed from it while training reads it",
    "write_failed": "writing failed",
}


class Recorder:
    """Collects documents on the engine's thread. Each shard is written by a thread of its own, one at a time."""

    def __init__(self, recording: Recording, max_length: int, outcomes: Counter) -> None:
        """A conversation is cut at `max_length` tokens. `outcomes` counts what becomes of each."""
        self.recording = recording
        self.max_length = max_length
        self.outcomes = outcomes
        self.shard_bytes = min(SHARD_BYTES, recording.room / FEWEST_SHARDS)
        self._unwritten: list[Document] = []
        self._unwritten_bytes = 0
        self._oldest_at = 0.0
        self._writer: threading.Thread | None = None
        self._explained: set[str] = set()

    def add(self, sequence: Sequence) -> None:
        tokens = sequence.tokens[: self.max_length]
        loss_mask = [position >= sequence.prompt_length for position in range(len(tokens))]
        document = Document(self.recording.next_row, tokens, loss_mask)
        size = self.recording.document_bytes(len(tokens))
        room = self.recording.room - SHARD_OVERHEAD
        if not document.supervised_tokens:
            return self._skip("too_long" if len(tokens) < len(sequence.tokens) else "too_short")
        if size > room:
            return self._skip("too_large")
        if self._unwritten_bytes + size > room:
            self.flush()  # only a recording of a few conversations gets here
        if self._unwritten_bytes > 8 * SHARD_BYTES:
            return self._skip("slow_disk")

        signals = sequence.signals()
        assert signals is not None
        document.signals = signals.rows(0, len(tokens) - 1)
        if not self._unwritten:
            self._oldest_at = time.monotonic()
        self._unwritten.append(document)
        self._unwritten_bytes += size
        self.recording.next_row += 1
        return self.write_if_due()

    def write_if_due(self) -> None:
        is_due = self._unwritten_bytes >= self.shard_bytes or time.monotonic() - self._oldest_at >= SHARD_SECONDS
        if self._unwritten and is_due and not (self._writer and self._writer.is_alive()):
            # A thread that lived on would keep OpenMP workers, which slows the engine's own.
            self._writer = threading.Thread(target=self._write, args=[self._take_unwritten()], name="recorder")
            self._writer.start()

    def flush(self) -> None:
        """Return when all that was added is on disk."""
        if self._writer:
            self._writer.join()
        if self._unwritten:
            self._write(self._take_unwritten())

    def _take_unwritten(self) -> list[Document]:
        documents = self._unwritten
        self._unwritten = []
        self._unwritten_bytes = 0
        return documents

    def _write(self, documents: list[Document]) -> None:
        try:
            written = self.recording.write(documents)
        except Exception as error:  # A full disk must not end the serving.
            self._skip("write_failed", len(documents), f" ({first_line(error.__cause__ or error)})")
            return
        if written:
            self.outcomes.labels("written").inc(len(documents))
        else:
            self._skip("in_use", len(documents))

    def _skip(self, reason: str, count: int = 1, detail: str = "") -> None:
        self.outcomes.labels(reason).inc(count)
        if REASONS[reason] and reason not in self._explained:
            self._explained.add(reason)
            log.warning("An answer was not recorded, as %s%s. /metrics counts such answers.", REASONS[reason], detail)
