"""The store on disk: a manifest, the target's shared matrices, and shards of documents."""

import copy
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.data.document import Document
from draftsmith.data.remarks import Remarks
from draftsmith.data.shards import (
    LOSS_MASK_TENSOR,
    SIGNAL_TENSORS,
    Entry,
    Mismatch,
    checksum,
    opened,
    read_contents,
    read_spans,
    write_shard,
)
from draftsmith.errors import UserError
from draftsmith.files import atomic, digest, read_json, write_json
from draftsmith.target.record import recorded_target, target_record
from draftsmith.target.signals import TargetSignals
from draftsmith.target.spec import SharedEmbeddings, TargetSpec

__all__ = ["Entry", "Store", "write_shard"]

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FROZEN = "frozen.safetensors"
SHARDS = "shard-*.safetensors"

#: The files that a store takes in at one time are a part, and each part has this many row numbers.
PART_ROWS = 10**10
HELD_OUT_EVERY = 32
MOST_HELD_OUT_ROWS = 32
#: A store of up to this size is checked whole before training. Any store is checked as it is read.
CHECKED_AHEAD_BYTES = 2**31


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
        #: For each row that gave no document, the reason.
        self.dropped: dict[int, str] = {}
        #: For each row from a file, what tells it from its duplicates.
        self.digests: dict[int, int] = {}
        self.remarks = Remarks()
        # With the cut answers that have been finished since, on which earlier runs may still train.
        self._all_entries: list[Entry] = []
        seconds_by_rank: defaultdict[int, float] = defaultdict(float)
        for path in sorted(folder.glob(SHARDS)):
            contents = read_contents(path)
            self._all_entries += contents.entries
            self.dropped |= contents.dropped
            self.digests |= contents.digests
            self.remarks.add(contents.remarks)
            seconds_by_rank[contents.rank] += contents.seconds
        self._all_entries.sort()
        self.entries = _furthest(self._all_entries)
        for entry in self.entries:
            self.dropped.pop(entry.row, None)  # a cut answer stays, if the attempt to finish it failed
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
    def cut_entries(self) -> list[Entry]:
        """The answers that a deadline ended. They are finished when the store grows."""
        return [entry for entry in self.entries if entry.cut]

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
        cut_lengths = {str(entry.row): entry.length for entry in self.cut_entries}
        cut = self.manifest.get("earlier_cut", {}) | {self.identity: cut_lengths}
        self.update_manifest(earlier_rows=earlier, earlier_cut=cut)

    def as_of(self, identity: str) -> "Store | None":
        """The store as it was when it had that `identity`, if it still holds those documents."""
        if identity == self.identity:
            return self
        ranges = self.manifest.get("earlier_rows", {}).get(identity, [])
        rows = {row for start, end in ranges for row in range(start, end)}
        earlier = copy.copy(self)
        cut_lengths = self.manifest.get("earlier_cut", {}).get(identity, {})
        earlier.entries = _furthest(
            [
                entry
                for entry in self._all_entries
                if entry.row in rows and cut_lengths.get(str(entry.row)) == (entry.length if entry.cut else None)
            ]
        )
        earlier.dropped = {row: reason for row, reason in self.dropped.items() if row in rows}
        return earlier if earlier.identity == identity else None

    def split(self) -> tuple[list[Entry], list[Entry]]:
        """Entries to train on, and entries held out: the last whole rows of each part.

        A single row serves as both, and so do cut answers where there is no other.
        """
        rows = sorted({entry.row for entry in self.entries})
        cut_rows = {entry.row for entry in self.cut_entries}
        held_out_rows: set[int] = set()
        for _, part in itertools.groupby(rows, key=lambda row: row // PART_ROWS):
            part_rows = list(part)
            count = min(MOST_HELD_OUT_ROWS, len(part_rows) // HELD_OUT_EVERY)
            if not held_out_rows:
                count = max(1, count)
            whole_rows = [row for row in part_rows if row not in cut_rows]
            held_out_rows.update(whole_rows[max(0, len(whole_rows) - count) :])
        training = [entry for entry in self.entries if entry.row not in held_out_rows]
        held_out = [entry for entry in self.entries if entry.row in held_out_rows]
        # Scoring may take only the first few, and the newest part is most like the traffic to come.
        held_out.sort(key=lambda entry: -(entry.row // PART_ROWS))
        return training or held_out, held_out or training

    def frozen(self) -> SharedEmbeddings:
        with opened(self.folder / FROZEN, fix="Make the store again elsewhere") as file:
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
            checksums = file.metadata() or {}
            if any(checksums[name] != str(checksum(tensors[name])) for name in tensors.keys() & checksums.keys()):
                raise Mismatch
            return SharedEmbeddings(tensors["embedding"], tensors.get("unembedding", tensors["embedding"]))

    def read(self, entry: Entry, annotated: bool = True) -> Document:
        """The document, with its signals if they are stored and `annotated` asks for them."""
        signal_names = SIGNAL_TENSORS if annotated and self.layers else ()
        tokens, loss_mask, *signals = read_spans(self.folder, entry, ("tokens", LOSS_MASK_TENSOR, *signal_names))
        document = Document(entry.row, tokens.tolist(), loss_mask.tolist(), cut=entry.cut)
        if signals:
            document.signals = TargetSignals(*(signal[:-1] for signal in signals))
        return document

    def token_stats(self, entry: Entry) -> TokenStats:
        teacher_names = ("teacher_ids", "teacher_logprobs") if self.layers else ()
        tokens, loss_mask, *teacher = read_spans(self.folder, entry, ("tokens", LOSS_MASK_TENSOR, *teacher_names))
        if not teacher:
            return TokenStats(tokens.long(), loss_mask, tokens[:0].long(), torch.empty(0))
        ids, logprobs = (tensor[:-1] for tensor in teacher)  # [positions, top_k]
        has_teacher = logprobs.any(1)  # a prompt's positions hold zeros
        candidates = ids[has_teacher].flatten().long()
        return TokenStats(tokens.long(), loss_mask, candidates, logprobs[has_teacher].flatten().float().exp())

    def check_if_small(self) -> None:
        """Find damage before any long work, where that takes only seconds."""
        if sum(path.stat().st_size for path in self.folder.glob(SHARDS)) <= CHECKED_AHEAD_BYTES:
            for entry in self.entries:
                self.read(entry)


def _furthest(entries: list[Entry]) -> list[Entry]:
    """Without the cut answers that a later filling has finished, or taken further. The entries are sorted."""
    kept = []
    for _, group in itertools.groupby(entries, key=lambda entry: entry.row):
        versions = list(group)
        whole = [entry for entry in versions if not entry.cut]
        kept += whole or [max(versions, key=lambda entry: entry.length)]
    return kept


def _as_ranges(rows: Iterable[int]) -> list[list[int]]:
    """Runs of consecutive numbers, each as its start and its end."""
    ranges: list[list[int]] = []
    for row in sorted(rows):
        if ranges and ranges[-1][1] == row:
            ranges[-1][1] += 1
        else:
            ranges.append([row, row + 1])
    return ranges
