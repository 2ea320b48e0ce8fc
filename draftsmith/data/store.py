"""The store on disk: a manifest, the target's shared matrices, and shards of documents."""

import copy
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.data.document import Document
from draftsmith.errors import UserError, first_line
from draftsmith.files import atomic, digest, read_json, write_json
from draftsmith.target.record import recorded_target, target_record
from draftsmith.target.signals import TargetSignals
from draftsmith.target.spec import SharedEmbeddings, TargetSpec

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FROZEN = "frozen.safetensors"
SHARDS = "shard-*.safetensors"
#: The names in a shard of the three tensors of `TargetSignals`, and of the loss mask.
SIGNAL_TENSORS = ("features", "teacher_ids", "teacher_logprobs")
LOSS_MASK_TENSOR = "written"

#: The files that a store takes in at one time are a part, and each part has this many row numbers.
PART_ROWS = 10**10
HELD_OUT_EVERY = 32
MOST_HELD_OUT_ROWS = 32


class Entry(NamedTuple):
    """Where a document lies. Sorting entries gives an order that does not depend on how they were batched."""

    row: int
    start: int
    length: int
    supervised_tokens: int
    shard: str


class TokenStats(NamedTuple):
    """A document without its features, for choosing a vocabulary or a softmax sample."""

    tokens: Tensor  # [length]
    loss_mask: Tensor  # [length]
    candidates: Tensor  # [positions * top_k]: the teacher's tokens, end to end; none if they are not stored
    chances: Tensor  # [positions * top_k]: their probabilities


class Store:
    """A folder of training documents. A row of the input gives one document, or several, or is dropped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_json(folder / MANIFEST, FORMAT_VERSION)
        if missing := {"key", "layers", "finished"} - self.manifest.keys():
            raise UserError(f"{folder / MANIFEST} lacks {', '.join(sorted(missing))}. Restore it, or check the path.")
        self.spec = recorded_target(self.manifest, folder)
        #: All that shapes the content of a row. It never changes.
        self.key: dict[str, Any] = self.manifest["key"]
        #: The indices into `hidden_states` that are stored. There are none with `data.features=online`.
        self.layers: tuple[int, ...] = tuple(self.manifest["layers"])
        self.entries: list[Entry] = []
        #: For each row that gave no document, the reason.
        self.dropped: dict[int, str] = {}
        seconds_by_rank: Counter[int] = Counter()
        for path in sorted(folder.glob(SHARDS)):
            with self._open(path.name) as shard:
                notes = json.loads(shard.metadata()["notes"])
                index = shard.get_tensor("index").tolist()
            self.entries += [Entry._make([*fields, path.name]) for fields in index]
            self.dropped |= {int(row): reason for row, reason in notes["dropped"].items()}
            seconds_by_rank[notes["rank"]] += notes["seconds"]
        self.entries.sort()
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
            save_file(tensors, scratch)
        manifest = {"format_version": FORMAT_VERSION, **target_record(spec, folder), "key": key, "layers": layers}
        write_json(folder / MANIFEST, manifest | {"finished": None})

    def update_manifest(self, **changes: Any) -> None:
        self.manifest |= changes
        write_json(self.folder / MANIFEST, self.manifest)

    def discard(self) -> None:
        """Remove a store that holds no document, so that other settings can be tried in its place."""
        for path in [*self.folder.glob(SHARDS), self.folder / MANIFEST]:
            path.unlink()

    @property
    def rows_done(self) -> set[int]:
        return {entry.row for entry in self.entries} | self.dropped.keys()

    @property
    def is_finished(self) -> bool:
        """Whether the last filling ran to its end, and no shard has been lost since."""
        finished = self.manifest["finished"]
        return bool(finished) and finished["rows_read"] == len(self.rows_done)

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
    def identity(self) -> str:
        """Names the documents that it holds now. A checkpoint records that of its data."""
        return digest([self.key, [(entry.row, entry.length) for entry in self.entries]])

    def remember_rows(self) -> None:
        """Note which rows it holds before it grows, so that `as_of` can give them to the runs that use them."""
        earlier = self.manifest.get("earlier_rows", {}) | {self.identity: _as_ranges(self.rows_done)}
        self.update_manifest(earlier_rows=earlier)

    def as_of(self, identity: str) -> "Store | None":
        """The store as it was when it had that `identity`, if it still holds those documents."""
        if identity == self.identity:
            return self
        ranges = self.manifest.get("earlier_rows", {}).get(identity, [])
        rows = {row for start, end in ranges for row in range(start, end)}
        earlier = copy.copy(self)
        earlier.entries = [entry for entry in self.entries if entry.row in rows]
        earlier.dropped = {row: reason for row, reason in self.dropped.items() if row in rows}
        return earlier if earlier.identity == identity else None

    def split(self) -> tuple[list[Entry], list[Entry]]:
        """Entries to train on, and entries held out: the last rows of each part. A single row serves as both."""
        rows = sorted({entry.row for entry in self.entries})
        held_out_rows: set[int] = set()
        for _, part in itertools.groupby(rows, key=lambda row: row // PART_ROWS):
            part_rows = list(part)
            count = min(MOST_HELD_OUT_ROWS, len(part_rows) // HELD_OUT_EVERY)
            if not held_out_rows:
                count = max(1, count)
            held_out_rows.update(part_rows[len(part_rows) - count :])
        training = [entry for entry in self.entries if entry.row not in held_out_rows]
        held_out = [entry for entry in self.entries if entry.row in held_out_rows]
        # Scoring may take only the first few, and the newest part is most like the traffic to come.
        held_out.sort(key=lambda entry: -(entry.row // PART_ROWS))
        return training or held_out, held_out

    def frozen(self) -> SharedEmbeddings:
        with self._open(FROZEN) as file:
            embedding = file.get_tensor("embedding")
            tied = "unembedding" not in set(file.keys())
            return SharedEmbeddings(embedding, embedding if tied else file.get_tensor("unembedding"))

    def read(self, entry: Entry, annotated: bool = True) -> Document:
        """The document, with its signals if they are stored and `annotated` asks for them."""
        span = slice(entry.start, entry.start + entry.length)
        with self._open(entry.shard) as shard:
            tokens = shard.get_slice("tokens")[span].tolist()
            loss_mask = shard.get_slice(LOSS_MASK_TENSOR)[span].tolist()
            if not annotated or not self.layers:
                return Document(entry.row, tokens, loss_mask)
            signals = TargetSignals(*(shard.get_slice(name)[span][:-1].clone() for name in SIGNAL_TENSORS))
        return Document(entry.row, tokens, loss_mask, signals)

    def token_stats(self, entry: Entry) -> TokenStats:
        span = slice(entry.start, entry.start + entry.length)
        with self._open(entry.shard) as shard:
            tokens = shard.get_slice("tokens")[span].long()
            loss_mask = shard.get_slice(LOSS_MASK_TENSOR)[span].clone()
            if not self.layers:
                return TokenStats(tokens, loss_mask, tokens[:0], torch.empty(0))
            ids = shard.get_slice("teacher_ids")[span][:-1]  # [positions, top_k]
            logprobs = shard.get_slice("teacher_logprobs")[span][:-1]  # [positions, top_k]
            has_teacher = logprobs.any(1)  # a prompt's positions hold zeros
            candidates = ids[has_teacher].flatten().long()
            return TokenStats(tokens, loss_mask, candidates, logprobs[has_teacher].flatten().float().exp())

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        # Files are opened for each read, so that mapped pages do not pile up in the process.
        try:
            with safe_open(self.folder / name, "pt") as file:
                yield file
        except (SafetensorError, OSError) as error:
            fix = "Make the store again elsewhere" if name == FROZEN else "Delete it and run `draftsmith data` again"
            raise UserError(f"{self.folder / name} is cut off or damaged ({first_line(error)}). {fix}.") from error


def _as_ranges(rows: Iterable[int]) -> list[list[int]]:
    """Runs of consecutive numbers, each as its start and its end."""
    ranges: list[list[int]] = []
    for row in sorted(rows):
        if ranges and ranges[-1][1] == row:
            ranges[-1][1] += 1
        else:
            ranges.append([row, row + 1])
    return ranges


def write_shard(folder: Path, documents: list[Document], dropped: dict[int, str], rank: int, seconds: float) -> None:
    """The documents lie end to end. `index` has a row for each: the first four fields of its `Entry`."""
    starts = itertools.accumulate((len(document.tokens) for document in documents), initial=0)
    index = [
        [document.row, start, len(document.tokens), document.supervised_tokens]
        for document, start in zip(documents, starts, strict=False)
    ]
    tensors = {
        "index": torch.tensor(index, dtype=torch.long).reshape(-1, 4),
        "tokens": torch.tensor([token for document in documents for token in document.tokens], dtype=torch.int32),
        LOSS_MASK_TENSOR: torch.tensor([bit for document in documents for bit in document.loss_mask], dtype=torch.bool),
    }
    signals = []
    for document in documents:
        if document.signals:
            # The last token has no signals. A row is repeated in their place, so that all tensors share offsets.
            signals += [document.signals, document.signals.rows(-1)]
    if signals:
        tensors |= dict(zip(SIGNAL_TENSORS, TargetSignals.join(signals), strict=True))
    first_row = min([*(document.row for document in documents), *dropped])
    notes = json.dumps({"dropped": dropped, "rank": rank, "seconds": seconds})
    with atomic(folder / f"shard-{first_row:09d}.safetensors") as scratch:
        save_file(tensors, scratch, {"notes": notes})
