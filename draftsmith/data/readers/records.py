"""Read records from files and hub data sets, each with the place it came from."""

import glob
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from draftsmith.data.config import Source
from draftsmith.data.readers.columns import known_columns
from draftsmith.data.readers.finding import KINDS, kind_of, source_files
from draftsmith.data.readers.json_rows import read_json_rows
from draftsmith.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    Record,
    bounded_lines,
    from_arrow,
    row_too_large,
    within_limits,
)
from draftsmith.data.readers.tables import read_table
from draftsmith.errors import UserError, first_line

__all__ = ["MAX_ROW_CHARACTERS", "Record", "read_records", "source_files"]

UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


def read_records(source: Source, files: list[Path] | None = None) -> Iterator[Record]:
    """The records of a source. With `files`, exactly those are read, in that order."""
    if files is None:
        files = source_files(source)
    if files is None:
        return _read_with_datasets(
            f"{source.path!r} as a file or as a hub data set",
            str(source.path),
            name=source.subset,
            split=source.split or "train",
            streaming=source.streaming,
        )
    return itertools.chain.from_iterable(_read_file(file, source) for file in files)


def _read_file(path: Path, source: Source) -> Iterator[Record]:
    kind = kind_of(path)
    if kind not in KINDS:
        raise UserError(f"{path} has an ending that draftsmith does not read. Use one of: {', '.join(KINDS)}.")
    if kind in ("parquet", "arrow"):
        pattern = glob.escape(str(path))  # datasets takes every name for a glob
        yield from _read_with_datasets(str(path), kind, data_files=pattern, split="train", streaming=True)
        return
    try:
        with _open_text(path) as text:
            if kind in ("csv", "tsv"):
                yield from read_table(path, text, known_columns(source.columns))
            elif kind == "txt":
                yield from _read_lines(path, text)
            else:
                yield from read_json_rows(path, text, one_a_line=kind != "json")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"Could not read {path}: {first_line(error)}. Check that the file is whole.") from error


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Open a plain or gzipped file. Bytes that are not UTF-8 are let through, to be reported with their row."""
    compressed = path.suffix.lower() == ".gz"
    with gzip.open(path) if compressed else path.open("rb") as raw:
        encoding = "utf-16" if raw.peek(2)[:2] in UTF16_MARKS else "utf-8-sig"
        yield io.TextIOWrapper(raw, encoding=encoding, errors="surrogateescape")


def _read_lines(path: Path, text: TextIO) -> Iterator[Record]:
    """A text file has one row on each line."""
    for number, line in enumerate(bounded_lines(text), 1):
        where = f"{path}, line {number}"
        if line is None:
            yield where, row_too_large(where)
        elif line.strip():
            yield where, {"text": line.rstrip()}


def _read_with_datasets(label: str, path: str, **options: Any) -> Iterator[Record]:
    """The rows of `datasets.load_dataset(path, **options)`. Messages call the source `label`."""
    import datasets  # It is slow to import, and most sources do not need it.

    try:
        for number, row in enumerate(datasets.load_dataset(path, **options), 1):
            where = f"{label}, row {number}"
            yield where, within_limits(where, from_arrow(row))
    except Exception as error:  # datasets, Arrow and the hub client each raise their own kinds.
        raise UserError(
            f"Could not read {label}. Check the path, or the data set's name, subset and split. ({first_line(error)})"
        ) from error
