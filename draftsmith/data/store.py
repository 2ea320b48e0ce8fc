"""The store on disk: a manifest, the target's frozen matrices, and shards of documents."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from draftsmith.data.document import Document
from draftsmith.errors import UserError, first_line
from draftsmith.files import atomic, read_json, write_json
from draftsmith.target.record import recorded_target, target_record
from draftsmith.target.signals import TargetSignals
from draftsmith.target.spec import SharedEmbeddings, TargetSpec

FORMAT_VERSION = 1
HELD_OUT_ROWS = 32


class Entry(NamedTuple):
    """Where a document lies. Sorting entries gives an order that does not depend on how they were batched."""

    row: int
    start: int
    length: int
    supervised_tokens: int
    shard: str


class TokenStats(NamedTuple):
    """A document without its features. `candidates` are all of the teacher's, end to end, if they are stored."""

    tokens: torch.Tensor
    written: torch.Tensor
    candidates: torch.Tensor
    chances: torch.Tensor


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_json(folder / "manifest.json", FORMAT_VERSION)
        self.spec = recorded_target(self.manifest, folder)
        self.key: dict[str, Any] = self.manifest["key"]
        self.layers: tuple[int, ...] = tuple(self.manifest["layers"])
        self.entries: list[Entry] = []
        self.dropped: dict[int, str] = {}
        spent: Counter[int] = Counter()
        for path in sorted(folder.glob("shard-*.safetensors")):
            with self._open(path.name) as shard:
                notes = json.loads(shard.metadata()["notes"])
                self.entries += [Entry(*fields, path.name) for fields in shard.get_tensor("index").tolist()]  # type: ignore[call-arg]
            self.dropped |= {int(row): reason for row, reason in notes["dropped"].items()}
            spent[notes["rank"]] += notes["seconds"]
        self.entries.sort()
        self.seconds = float(max(spent.values(), default=0))

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / "manifest.json").exists()

    @staticmethod
    def create(
        folder: Path, spec: TargetSpec, frozen: SharedEmbeddings, key: dict[str, Any], layers: tuple[int, ...]
    ) -> None:
        tensors = {"embedding": frozen.embedding.cpu().contiguous()}
        if not torch.equal(frozen.embedding, frozen.unembedding):
            tensors["unembedding"] = frozen.unembedding.cpu().contiguous()
        with atomic(folder / "frozen.safetensors") as scratch:
            save_file(tensors, scratch)
        manifest = {"format_version": FORMAT_VERSION, **target_record(spec, folder), "key": key, "layers": layers}
        write_json(folder / "manifest.json", manifest | {"finished": None})

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        # Files are opened for each read, so that mapped pages do not pile up in the process.
        try:
            with safe_open(self.folder / name, "pt") as file:
                yield file
        except (SafetensorError, OSError) as error:
            fix = (
                "Delete it and run `draftsmith data` again" if "shard" in name else "Delete the store and make it again"
            )
            raise UserError(f"{self.folder / name} is cut off or damaged ({first_line(error)}). {fix}.") from error

    @property
    def rows_done(self) -> set[int]:
        return {entry.row for entry in self.entries} | self.dropped.keys()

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

    def mark(self, finished: dict[str, Any] | None) -> None:
        self.manifest["finished"] = finished
        write_json(self.folder / "manifest.json", self.manifest)

    def discard(self) -> None:
        """Remove a store that holds no document, so that other settings can be tried in its place."""
        for path in [*self.folder.glob("shard-*.safetensors"), self.folder / "manifest.json"]:
            path.unlink()

    def frozen(self) -> SharedEmbeddings:
        with self._open("frozen.safetensors") as file:
            embedding, names = file.get_tensor("embedding"), file.keys()
            return SharedEmbeddings(embedding, file.get_tensor("unembedding") if "unembedding" in names else embedding)

    def read(self, entry: Entry, annotated: bool = True) -> Document:
        with self._open(entry.shard) as shard:
            span = slice(entry.start, entry.start + entry.length)
            document = Document(entry.row, *(shard.get_slice(name)[span].tolist() for name in ("tokens", "written")))
            if annotated and self.layers:
                parts = (shard.get_slice(name)[span][:-1].clone() for name in TargetSignals._fields)
                document.signals = TargetSignals(*parts)
        return document

    def token_stats(self, entry: Entry) -> TokenStats:
        with self._open(entry.shard) as shard:
            span = slice(entry.start, entry.start + entry.length)
            tokens, written = shard.get_slice("tokens")[span].long(), shard.get_slice("written")[span].clone()
            if not self.layers:
                return TokenStats(tokens, written, tokens[:0], torch.empty(0))
            ids, logprobs = (shard.get_slice(name)[span][:-1] for name in ("teacher_ids", "teacher_logprobs"))
            known = logprobs.any(1)
            return TokenStats(tokens, written, ids[known].flatten().long(), logprobs[known].flatten().float().exp())

    def split(self) -> tuple[list[Entry], list[Entry]]:
        """Entries to train on, and entries held out. A single row serves as both."""
        rows = sorted({entry.row for entry in self.entries})
        first_held = rows[-min(HELD_OUT_ROWS, max(1, len(rows) // 32))]
        held_out = [entry for entry in self.entries if entry.row >= first_held]
        return [entry for entry in self.entries if entry.row < first_held] or held_out, held_out


def write_shard(folder: Path, documents: list[Document], dropped: dict[int, str], rank: int, seconds: float) -> None:
    index, start = [], 0
    for document in documents:
        index.append([document.row, start, len(document.tokens), document.supervised_tokens])
        start += len(document.tokens)
    tensors = {
        "index": torch.tensor(index, dtype=torch.long).reshape(-1, 4),
        "tokens": torch.tensor([token for document in documents for token in document.tokens], dtype=torch.int32),
        "written": torch.tensor([flag for document in documents for flag in document.loss_mask], dtype=torch.bool),
    }
    # A last row is repeated as filler, so that all tensors share their offsets.
    pieces = [part for d in documents if d.signals for part in (d.signals, d.signals.rows(-1))]
    tensors |= TargetSignals.join(pieces)._asdict() if pieces else {}
    first_row = min([document.row for document in documents] + list(dropped))
    with atomic(folder / f"shard-{first_row:09d}.safetensors") as scratch:
        save_file(tensors, scratch, {"notes": json.dumps({"dropped": dropped, "rank": rank, "seconds": seconds})})
