"""Turns finished sequences into training documents, and writes them without holding up the engine."""

import json
from typing import Any

from prometheus_client import Counter

from draftsmith.data.document import Document
from draftsmith.data.recording import SHARD_OVERHEAD, Recording
from draftsmith.data.shards import ShardWriter
from draftsmith.engine.capture import Capture
from draftsmith.engine.sequence import Sequence
from draftsmith.errors import first_line
from draftsmith.terminal import log

#: A shard is written when it reaches this size or age, so a kill loses no more than that.
SHARD_BYTES = 32 * 2**20
SHARD_SECONDS = 10.0
#: A small recording has smaller shards, so that making room removes only a little of it.
FEWEST_SHARDS = 8

#: The outcomes that the log explains, each once. The metrics count them all, and also `written` and `too_short`.
REASONS = {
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
        #: What the engine must keep of each sequence.
        self.capture = Capture(recording.layers, recording.top_k)
        self._writer = ShardWriter(min(SHARD_BYTES, recording.room / FEWEST_SHARDS), SHARD_SECONDS)
        #: For each unwritten row, its prompt as a line of JSON.
        self._prompts: dict[int, str] = {}
        self._unsaid = dict(REASONS)

    def add(self, sequence: Sequence, prompt: dict[str, Any]) -> None:
        try:
            self._add(sequence, json.dumps(prompt) + "\n")
        except Exception as error:  # This is the engine's thread, and no recording is worth the server.
            self._count("write_failed", detail=f" ({first_line(error)})")

    def _add(self, sequence: Sequence, prompt: str) -> None:
        tokens = sequence.tokens[: self.max_length]
        loss_mask = [position >= sequence.prompt_length for position in range(len(tokens))]
        document = Document(self.recording.next_row, tokens, loss_mask)
        size = self.recording.document_bytes(tokens) + len(prompt)
        room = self.recording.room - SHARD_OVERHEAD
        if not document.supervised_tokens:
            return self._count("too_long" if len(tokens) < len(sequence.tokens) else "too_short")
        if size > room:
            return self._count("too_large")
        if self._writer.unwritten_bytes + size > room:
            self.flush()  # only a recording of a few conversations gets here
        if self._writer.unwritten_bytes > 8 * SHARD_BYTES:
            return self._count("slow_disk")

        signals = sequence.signals()
        assert signals is not None
        document.signals = signals.rows(0, len(tokens) - 1)
        self._prompts[document.row] = prompt
        self._writer.add([document], size)
        self.recording.next_row += 1
        return self.write_if_due()

    def write_if_due(self) -> None:
        if self._writer.is_due and not self._writer.is_busy:
            self._writer.write(self._write)

    def flush(self) -> None:
        """Return when all that was added is on disk."""
        if self._writer.unwritten:
            self._writer.write(self._write)
        self._writer.wait()

    def _write(self, documents: list[Document]) -> None:
        prompts = "".join(self._prompts.pop(document.row) for document in documents)
        try:
            outcome = "written" if self.recording.write(documents, prompts) else "in_use"
            self._count(outcome, len(documents))
        except Exception as error:  # A full disk must not end the serving.
            self._count("write_failed", len(documents), f" ({first_line(error.__cause__ or error)})")

    def _count(self, outcome: str, count: int = 1, detail: str = "") -> None:
        self.outcomes.labels(outcome).inc(count)
        if reason := self._unsaid.pop(outcome, None):
            log.warning("An answer was not recorded, as %s%s. /metrics counts such answers.", reason, detail)
