"""A shard: one safetensors file, in which documents lie end to end."""

import functools
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.data.document import Document
from draftsmith.data.report import DataReport
from draftsmith.errors import explained
from draftsmith.files import atomic
from draftsmith.target.signals import TargetSignals
from draftsmith.target.vision.image import Image
from draftsmith.target.vision.spans import ImageSpan, Spans, images_in, spans_in
from draftsmith.transfers import Background

#: The names in a shard of the three tensors of `TargetSignals`, and of the loss mask.
SIGNAL_TENSORS = ("features", "teacher_ids", "teacher_logprobs")
LOSS_MASK_TENSOR = "written"
#: Each document has a checksum of its span in each of these, so that reading it need not read the whole shard.
CHECKED_TENSORS = ("tokens", LOSS_MASK_TENSOR, *SIGNAL_TENSORS)
DAMAGE = (SafetensorError, OSError, ValueError, LookupError, TypeError)


class StoredSpan(NamedTuple):
    """An `ImageSpan` of a document. The image's file is the shard's tensor that is named after its digest."""

    start: int
    digest: str
    path: str | None
    first: int
    length: int
    grid_width: int
    bidirectional: bool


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
    images: tuple[StoredSpan, ...] = ()


class ShardNotes(BaseModel):
    """What a shard says of its rows, and of the process that wrote it."""

    #: For each row that gave no document, the reason.
    dropped: dict[int, str]
    cut: list[int] = []
    digests: dict[int, int] = {}
    #: By the document's number.
    images: dict[int, tuple[StoredSpan, ...]] = {}
    remarks: DataReport = DataReport()
    rank: int
    seconds: float


def checksum(values: Tensor | np.ndarray) -> int:
    """It has 63 bits, to fit a tensor of integers."""
    array = _as_array(values) if isinstance(values, Tensor) else values
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data) >> 1


def _as_array(tensor: Tensor) -> np.ndarray:
    """NumPy is much the quicker at small slices. It lacks bfloat16, which it gets as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


@contextmanager
def opened(path: Path, fix: str = "Delete it and run `draftsmith data` again.") -> Iterator[Any]:
    # Files are opened for each read, so that mapped pages do not pile up in the process.
    with explained(f"{path} is cut off or damaged", fix, *DAMAGE), safe_open(path, "pt") as file:
        yield file


def read_index(path: Path) -> tuple[list[Entry], ShardNotes]:
    with opened(path) as shard:
        metadata = shard.metadata()
        index = shard.get_tensor("index")
        if "checksum" in metadata and metadata["checksum"] != _index_checksum(index, metadata["notes"]):
            raise ValueError("its checksum differs")
        notes = ShardNotes(**json.loads(metadata["notes"]))
        cut = set(notes.cut)
        return [
            Entry._make([*fields, path.name, number, fields[0] in cut, notes.images.get(number, ())])
            for number, fields in enumerate(index.tolist())
        ], notes


def read_images(folder: Path, entry: Entry) -> Spans:
    with opened(folder / entry.shard) as shard:
        images = {span.digest: Image(shard.get_tensor(span.digest).numpy().tobytes()) for span in entry.images}
        if any(image.digest != digest for digest, image in images.items()):
            raise ValueError("an image's checksum differs")
    return {span.start: ImageSpan(images[span.digest], *span[3:]) for span in entry.images}


def read_spans(folder: Path, entries: Iterable[Entry], signals: tuple[str, ...]) -> Iterator[list[np.ndarray]]:
    """Each document's tokens, loss mask and named `signals`, checked if its shard has checksums."""
    names = ("tokens", LOSS_MASK_TENSOR, *signals)
    for file, neighbours in itertools.groupby(entries, key=lambda entry: entry.shard):
        with opened(folder / file) as shard:
            arrays = [_as_array(shard.get_tensor(name)) for name in names]  # mapped, and not yet read
            checksums = shard.get_tensor("checksums").numpy() if "checksums" in set(shard.keys()) else None
            for entry in neighbours:
                spans = [array[entry.start : entry.start + entry.length].copy() for array in arrays]
                if checksums is not None:
                    expected = [checksums[entry.number, CHECKED_TENSORS.index(name)] for name in names]
                    if list(map(checksum, spans)) != expected:
                        raise ValueError("its checksum differs")
                yield spans


def write_shard(
    folder: Path,
    documents: list[Document],
    dropped: dict[int, str],
    rank: int,
    seconds: float,
    report: DataReport | None = None,
) -> Path:
    """`index` has a row for each document: the first four fields of its `Entry`."""
    tensors = _end_to_end(documents)
    index, checksums, start = [], [], 0
    for document in documents:
        length = len(document.tokens)
        index.append([document.row, start, length, document.supervised_tokens])
        checksums.append([checksum(tensor[start : start + length]) for tensor in tensors.values()])
        start += length
    tensors["checksums"] = torch.tensor(checksums, dtype=torch.long)
    tensors["index"] = torch.tensor(index, dtype=torch.long).reshape(-1, 4)
    images = {image.digest: image.data for document in documents for image in images_in(document.tokens)}
    tensors |= {digest: torch.frombuffer(bytearray(data), dtype=torch.uint8) for digest, data in images.items()}
    notes = ShardNotes(
        images={number: spans for number, document in enumerate(documents) if (spans := _stored_spans(document))},
        dropped=dropped,
        cut=[document.row for document in documents if document.cut],
        digests={document.row: document.digest for document in documents if document.digest is not None},
        remarks=report or DataReport(),
        rank=rank,
        seconds=seconds,
    )
    text = json.dumps(dict(notes), default=vars)
    path = _free_path(folder, first_row=min([*(document.row for document in documents), *dropped]))
    with atomic(path) as scratch:
        save_file(tensors, scratch, {"notes": text, "checksum": _index_checksum(tensors["index"], text)})
    return path


def _stored_spans(document: Document) -> tuple[StoredSpan, ...]:
    spans = spans_in(document.tokens).items()
    return tuple(StoredSpan(start, span.image.digest, span.image.path, *span[1:]) for start, span in spans)


def _end_to_end(documents: list[Document]) -> dict[str, Tensor]:
    """In the order of `CHECKED_TENSORS`."""
    tensors = {
        "tokens": torch.tensor([token for document in documents for token in document.tokens], dtype=torch.int32),
        LOSS_MASK_TENSOR: torch.tensor([bit for document in documents for bit in document.loss_mask], dtype=torch.bool),
    }
    # The last token has no signals. A row is repeated in their place, so that all tensors share offsets.
    if signals := [piece for one in documents if one.signals for piece in (one.signals, one.signals.rows(-1))]:
        features, ids, logprobs = TargetSignals.join(signals)
        tensors |= dict(zip(SIGNAL_TENSORS, (features.bfloat16(), ids, logprobs), strict=True))
    return tensors


def _index_checksum(index: Tensor, notes: str) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([index.tolist(), notes]).encode())


def _free_path(folder: Path, first_row: int) -> Path:
    """The row of a long text may lead several shards."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (folder / f"shard-{first_row:09d}{suffix}.safetensors" for suffix in suffixes)
    return next(path for path in paths if not path.exists())


class ShardWriter(Background):
    """Collects documents until a shard is due, and saves them on a thread, one shard at a time."""

    def __init__(self, shard_bytes: float, shard_seconds: float) -> None:
        """A shard is due at this size or age, so a kill loses no more than that."""
        super().__init__()
        self.shard_bytes = shard_bytes
        self.shard_seconds = shard_seconds
        self.unwritten: list[Document] = []
        self.unwritten_bytes = 0
        self._oldest_at = 0.0

    def add(self, documents: list[Document], size: int) -> None:
        if not self.unwritten:
            self._oldest_at = time.monotonic()
        self.unwritten += documents
        self.unwritten_bytes += size

    @property
    def is_due(self) -> bool:
        is_old = bool(self.unwritten) and time.monotonic() - self._oldest_at >= self.shard_seconds
        return is_old or self.unwritten_bytes >= self.shard_bytes

    def write(self, save: Callable[[list[Document]], object]) -> None:
        """Start to `save` the unwritten documents, once the shard before them is on disk."""
        self.run(functools.partial(save, self.unwritten))
        self.unwritten = []
        self.unwritten_bytes = 0
