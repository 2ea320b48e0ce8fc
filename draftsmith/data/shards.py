"""A shard: one safetensors file, in which documents lie end to end."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.data.document import Document
from draftsmith.data.remarks import Remarks
from draftsmith.errors import UserError, first_line
from draftsmith.files import atomic
from draftsmith.target.signals import TargetSignals

#: The names in a shard of the three tensors of `TargetSignals`, and of the loss mask.
SIGNAL_TENSORS = ("features", "teacher_ids", "teacher_logprobs")
LOSS_MASK_TENSOR = "written"
#: Each document has a checksum of its span in each of these, so that reading it need not read the whole shard.
CHECKED_TENSORS = ("tokens", LOSS_MASK_TENSOR, *SIGNAL_TENSORS)
SHARD_FIX = "Delete it and run `draftsmith data` again"


class Entry(NamedTuple):
    """Where a document lies. Sorting entries gives an order that does not depend on how they were batched."""

    row: int
    start: int
    length: int
    supervised_tokens: int
    shard: str
    #: Its place among the shard's documents.
    number: int = 0
    #: Whether a deadline ended its answer.
    cut: bool = False


@dataclass
class Contents:
    """What a shard holds, apart from the documents themselves."""

    entries: list[Entry]
    dropped: dict[int, str]
    digests: dict[int, int]
    remarks: Remarks
    rank: int
    seconds: float


def checksum(tensor: Tensor) -> int:
    """It has 63 bits, to fit a tensor of integers."""
    raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
    return xxhash.xxh3_64_intdigest(raw.numpy().data) >> 1


class Mismatch(Exception):
    """Bytes that are not those that were written."""

    def __init__(self) -> None:
        super().__init__("its checksum differs")


@contextmanager
def opened(path: Path, fix: str = SHARD_FIX) -> Iterator[Any]:
    # Files are opened for each read, so that mapped pages do not pile up in the process.
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError, Mismatch, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is cut off or damaged ({first_line(error)}). {fix}.") from error


def read_contents(path: Path) -> Contents:
    with opened(path) as shard:
        metadata = shard.metadata()
        index = shard.get_tensor("index")
        if "checksum" in metadata and metadata["checksum"] != _contents_checksum(index, metadata["notes"]):
            raise Mismatch
        notes = json.loads(metadata["notes"])
        cut = set(notes.get("cut", []))
        return Contents(
            entries=[
                Entry._make([*fields, path.name, number, fields[0] in cut])
                for number, fields in enumerate(index.tolist())
            ],
            dropped={int(row): reason for row, reason in notes["dropped"].items()},
            digests={int(row): digest for row, digest in notes.get("digests", {}).items()},
            remarks=Remarks.from_json(notes["remarks"]) if "remarks" in notes else Remarks(),
            rank=notes["rank"],
            seconds=notes["seconds"],
        )


def read_spans(folder: Path, entry: Entry, names: tuple[str, ...]) -> list[Tensor]:
    """A document's rows of these tensors, checked if the shard has checksums."""
    with opened(folder / entry.shard) as shard:
        spans = [shard.get_slice(name)[entry.start : entry.start + entry.length].clone() for name in names]
        if "checksums" in set(shard.keys()):
            expected = dict(zip(CHECKED_TENSORS, shard.get_slice("checksums")[entry.number].tolist(), strict=False))
            if any(checksum(span) != expected[name] for name, span in zip(names, spans, strict=True)):
                raise Mismatch
    return spans


def write_shard(
    folder: Path,
    documents: list[Document],
    dropped: dict[int, str],
    rank: int,
    seconds: float,
    remarks: Remarks | None = None,
) -> None:
    """`index` has a row for each document: the first four fields of its `Entry`."""
    starts = itertools.accumulate((len(document.tokens) for document in documents), initial=0)
    index = [
        [document.row, start, len(document.tokens), document.supervised_tokens]
        for document, start in zip(documents, starts, strict=False)
    ]
    tensors = _end_to_end(documents)
    checksums = [
        [checksum(tensors[name][start : start + length]) for name in CHECKED_TENSORS if name in tensors]
        for _, start, length, _ in index
    ]
    tensors["checksums"] = torch.tensor(checksums, dtype=torch.long)
    tensors["index"] = torch.tensor(index, dtype=torch.long).reshape(-1, 4)
    notes = {
        "dropped": dropped,
        "cut": [document.row for document in documents if document.cut],
        "digests": {document.row: document.digest for document in documents if document.digest is not None},
        "remarks": vars(remarks or Remarks()),
        "rank": rank,
        "seconds": seconds,
    }
    text = json.dumps(notes)
    first_row = min([*(document.row for document in documents), *dropped])
    with atomic(_free_path(folder, first_row)) as scratch:
        save_file(tensors, scratch, {"notes": text, "checksum": _contents_checksum(tensors["index"], text)})


def _end_to_end(documents: list[Document]) -> dict[str, Tensor]:
    tensors = {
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
    return tensors


def _contents_checksum(index: Tensor, notes: str) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([index.tolist(), notes]).encode())


def _free_path(folder: Path, first_row: int) -> Path:
    """A row may lead two shards: a long text's, or one whose answer was cut and then finished."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (folder / f"shard-{first_row:09d}{suffix}.safetensors" for suffix in suffixes)
    return next(path for path in paths if not path.exists())
