"""The store on disk: a manifest, the target's shared matrices, and shards of documents."""

import bisect
import copy
import itertools
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from draftsmith import migrations
from draftsmith.data.document import Document
from draftsmith.data.manifest import MANIFEST, PART_ROWS, Manifest
from draftsmith.data.report import DataReport
from draftsmith.data.shards import SIGNAL_TENSORS, Entry, checksum, opened, read_images, read_index, read_spans
from draftsmith.files import atomic, digest
from draftsmith.target.signals import TargetSignals
from draftsmith.target.spec import SharedEmbeddings, TargetSpec, recorded_target, target_record
from draftsmith.target.vision.spans import with_spans

FROZEN = "frozen.safetensors"
SHARDS = "shard-*.safetensors"

#: What a new store holds out of each part: so many rows, or more if they are short, but at most one in eight.
HELD_OUT_ROWS = 32
HELD_OUT: dict[str, Any] = {"held_out_every": 8, "held_out_tokens": 4096}
#: Before training, damage is looked for this long. The rest of a larger store is checked as it is read.
CHECK_SECONDS = 1.0


class TokenStats(NamedTuple):
    """A document without its features, for choosing a vocabulary or a softmax sample."""

    tokens: Tensor  # [length]
    loss_mask: Tensor  # [length]
    candidates: Tensor  # [positions * top_k]: the teacher's tokens, end to end; none if they are not stored
    chances: Tensor  # [positions * top_k]: their probabilities

    @classmethod
    def of(cls, tokens: np.ndarray, loss_mask: np.ndarray, ids: np.ndarray, logprobs: np.ndarray) -> "TokenStats":
        taught = np.flatnonzero(logprobs.any(1))  # a prompt's positions hold zeros
        candidates = ids[taught].ravel().astype(np.int64)
        chances = np.exp(logprobs[taught].ravel(), dtype=np.float32)
        return cls(*map(torch.from_numpy, (tokens.astype(np.int64), loss_mask, candidates, chances)))


class Store:
    """A folder of training documents. A row of the input gives one document, or several, or is dropped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.spec = recorded_target(dict(self.manifest), folder)
        self.key = migrations.store_key(self.manifest.key)
        self.layers = self.manifest.layers
        self.signal_names = SIGNAL_TENSORS if self.layers else ()
        #: For each row that gave no document, the reason.
        self.dropped: dict[int, str] = {}
        #: For each row from a file, its hash, for finding duplicates.
        self.digests: dict[int, int] = {}
        self.report = DataReport()
        self._written: list[Entry] = []
        seconds_by_rank: defaultdict[int, float] = defaultdict(float)
        for path in sorted(folder.glob(SHARDS)):
            entries, notes = read_index(path)
            self._written += entries
            self.dropped |= notes.dropped
            self.digests |= notes.digests
            self.report.add(notes.remarks)
            seconds_by_rank[notes.rank] += notes.seconds
        self._written.sort()
        self.entries: list[Entry] = migrations.one_answer_a_row(self._written)
        self.dropped = migrations.drops_without_answer(self.dropped, self.entries)
        #: The wall time that making it took. Processes work side by side, so the slowest counts.
        self.seconds = float(max(seconds_by_rank.values(), default=0))

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / MANIFEST).exists()

    @staticmethod
    def create(
        folder: Path, spec: TargetSpec, frozen: SharedEmbeddings, key: dict[str, Any], layers: tuple[int, ...]
    ) -> None:
        tensors = {"embedding": frozen.embedding.cpu().contiguous()}
        if not torch.equal(frozen.embedding, frozen.unembedding):
            tensors["unembedding"] = frozen.unembedding.cpu().contiguous()
        with atomic(folder / FROZEN) as scratch:
            save_file(tensors, scratch, {name: str(checksum(tensor)) for name, tensor in tensors.items()})
        Manifest(**target_record(spec, folder), key=key, layers=layers, finished=None, **HELD_OUT).write(folder)

    def update_manifest(self, **changes: Any) -> None:
        self.manifest = Manifest(**dict(self.manifest) | changes)
        self.manifest.write(self.folder)

    def write_manifest_in(self, folder: Path) -> None:
        """For a store that is to hold some of these shards."""
        Manifest(**dict(self.manifest) | target_record(self.spec, folder)).write(folder)

    def discard(self) -> None:
        """Remove a store that holds no document, so that other settings can be tried in its place."""
        for path in [*self.folder.glob(SHARDS), self.folder / MANIFEST]:
            path.unlink()

    @property
    def rows_done(self) -> set[int]:
        return {entry.row for entry in self.entries} | self.dropped.keys()

    @property
    def cut_entries(self) -> list[Entry]:
        """The answers that a deadline ended."""
        return [entry for entry in self.entries if entry.cut]

    @property
    def is_finished(self) -> bool:
        """Whether the last filling ran to its end, and no shard has been lost since."""
        finished = self.manifest.finished
        return finished is not None and finished.rows_read == len(self.rows_done)

    def counts(self) -> dict[str, Any]:
        kept = len({entry.row for entry in self.entries})
        return {
            "rows_read": kept + len(self.dropped),
            "rows_kept": kept,
            "rows_dropped": dict(Counter(self.dropped.values())),
            "tokens": sum(entry.length for entry in self.entries),
            "supervised_tokens": sum(entry.supervised_tokens for entry in self.entries),
            "seconds": round(self.seconds, 1),
        }

    @property
    def is_streamed(self) -> bool:
        return self.key.get("data", {}).get("features") == "stream"

    @property
    def identity(self) -> str:
        """Names the documents that it holds now. A checkpoint records that of its data."""
        if self.is_streamed:  # It grows during training, whose progress lists the rows.
            return digest(self.manifest.key)
        documents = [(entry.row, entry.length, *(span.digest for span in entry.images)) for entry in self.entries]
        return digest([self.manifest.key, documents])

    def remember_rows(self) -> None:
        """Note which rows it holds before it grows, so that `as_of` can give them to the runs that use them."""
        self.update_manifest(earlier_rows=self.manifest.earlier_rows | {self.identity: as_ranges(self.rows_done)})

    def as_of(self, identity: str) -> "Store | None":
        """The store as it was when it had that `identity`, if it still holds those documents."""
        if identity == self.identity:
            return self
        rows = in_ranges(self.manifest.earlier_rows.get(identity, []))
        written = [entry for entry in self._written if entry.row in rows]
        earlier = copy.copy(self)
        earlier.entries = migrations.answers_as_of(written, dict(self.manifest), identity)
        earlier.dropped = {row: reason for row, reason in self.dropped.items() if row in rows}
        return earlier if earlier.identity == identity else None

    def split(self) -> tuple[list[Entry], list[Entry]]:
        """Entries to train on, and entries held out: the last whole rows of each part.

        A streamed store must choose before it has its last rows, and holds out some of its first.
        A single row serves as both, and so do cut answers where there is no other.
        """
        tokens = Counter[int]()
        for entry in self.entries:
            tokens[entry.row] += entry.supervised_tokens
        cut_rows = {entry.row for entry in self.cut_entries}
        every = self.manifest.held_out_every
        held_out_rows: set[int] = set()
        for _, part in itertools.groupby(sorted(tokens), key=lambda row: row // PART_ROWS):
            part_rows = list(part)
            last_rows = [row for row in reversed(part_rows) if row not in cut_rows]
            if self.is_streamed:
                held_out_rows |= {row for row in last_rows if row % PART_ROWS in range(0, every * HELD_OUT_ROWS, every)}
                continue
            totals = [0, *itertools.accumulate(tokens[row] for row in last_rows)]
            count = max(HELD_OUT_ROWS, bisect.bisect_left(totals, self.manifest.held_out_tokens))
            count = min(count, len(part_rows) // every)
            held_out_rows.update(last_rows[: count if held_out_rows else max(1, count)])
        training = [entry for entry in self.entries if entry.row not in held_out_rows]
        held_out = [entry for entry in self.entries if entry.row in held_out_rows]
        # Scoring may take only the first few, and the newest part is most like the traffic to come.
        held_out.sort(key=lambda entry: -(entry.row // PART_ROWS))
        return training or held_out, held_out or training

    def frozen(self) -> SharedEmbeddings:
        with opened(self.folder / FROZEN, fix="Make the store again elsewhere.") as file:
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
            checksums = file.metadata() or {}
            if any(checksums[name] != str(checksum(tensors[name])) for name in tensors.keys() & checksums.keys()):
                raise ValueError("its checksum differs")
            return SharedEmbeddings(tensors["embedding"], tensors.get("unembedding", tensors["embedding"]))

    def read(self, entry: Entry, annotated: bool = True) -> Document:
        """The document, with its signals if they are stored and `annotated` asks for them."""
        ((tokens, loss_mask, *signals),) = read_spans(self.folder, [entry], self.signal_names if annotated else ())
        document = Document(entry.row, tokens.tolist(), loss_mask.tolist(), cut=entry.cut)
        if entry.images:
            document.tokens = with_spans(document.tokens, read_images(self.folder, entry))
        if signals:
            features, ids, logprobs = (torch.from_numpy(signal[:-1]) for signal in signals)
            document.signals = TargetSignals(features.view(torch.bfloat16), ids, logprobs)
        return document

    def check_ahead(self) -> None:
        """Find damage before any long work, in as much of the store as can be read in a moment."""
        deadline = time.monotonic() + CHECK_SECONDS
        spans = read_spans(self.folder, sorted(self.entries, key=lambda entry: entry.shard), self.signal_names)
        while time.monotonic() < deadline and next(spans, None):
            pass


def as_ranges(rows: set[int]) -> list[tuple[int, int]]:
    """Runs of consecutive numbers, each as its start and its end."""
    starts = sorted(row for row in rows if row - 1 not in rows)
    ends = sorted(row + 1 for row in rows if row + 1 not in rows)
    return list(zip(starts, ends, strict=True))


def in_ranges(ranges: list[tuple[int, int]]) -> set[int]:
    return {row for start, end in ranges for row in range(start, end)}
