"""Read records from files and hub data sets, each with the place it came from."""

import functools
import glob
import gzip
import heapq
import io
import itertools
import json
import random
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from draftsmith.data.config import Source
from draftsmith.data.readers.columns import prompt_columns
from draftsmith.data.readers.finding import KINDS, kind_of, source_files
from draftsmith.data.readers.json_rows import parse_line, read_json_values, spans_lines
from draftsmith.data.readers.recorded import read_shard
from draftsmith.data.readers.rows import BASE64, MAX_ROW_CHARACTERS, TOO_LARGE, Record, from_python, length_of
from draftsmith.data.readers.tables import read_table
from draftsmith.data.store import SHARDS
from draftsmith.errors import UserError, explained

FILE_ERRORS = (OSError, EOFError, UnicodeError, zlib.error)
MARKDOWN_FENCE = re.compile(r"\s*```\w*[ \t]*\n")
#: Of a line that has images in base64 beside its text.
MAX_LINE_CHARACTERS = MAX_ROW_CHARACTERS + 2**25
#: The rows that shuffling holds in memory, in its first pass over the files and in each later one.
FIRST_PASS_ROWS = 10_000
PASS_ROWS = 100_000
#: With images inside, far fewer rows fill this.
PASS_CHARACTERS = 2**31
LATEST = (-1.0, 0)
#: datasets gives rows several times as fast in batches.
BATCH_ROWS = 256

#: A record, and the folder that its images' paths count from. A hub's data set has none, and so opens no file here.
Located = tuple[str, Any, Path | None]


def read_records(source: Source, seed: int | None = None) -> Iterator[Located]:
    """With a `seed`, all of the source's records are shuffled."""
    files = source_files(source)
    if files is None:
        label = f"{source.path!r} as a file or as a hub data set"
        options = {"name": source.subset, "split": source.split or "train", "streaming": source.streaming}
        return ((*record, None) for record in _read_with_datasets(label, str(source.path), seed, **options))

    def in_order() -> Iterator[Located]:
        for file in files:
            yield from ((*record, file.parent) for record in _read_file(file, source))

    return in_order() if seed is None else _shuffled(in_order, seed)


def _shuffled(read: Callable[[], Iterator[Located]], seed: int) -> Iterator[Located]:
    """Each record draws a random rank, and each pass takes those of the next lowest ranks.

    So any start of the stream is a fair sample of a sorted file, in bounded memory. Stores number their rows by this
    order, which therefore must not change. It does not depend on the size of a pass.
    """
    last_rank = (1.0, 0)
    for size in itertools.chain([FIRST_PASS_ROWS], itertools.repeat(PASS_ROWS)):
        rng = random.Random(f"{seed}/shuffle")
        # Ranks are negated, so that the heap's first record is the last to come.
        taken: list[tuple[tuple[float, int], int, Located]] = []
        held = 0
        too_late = LATEST
        for index, record in enumerate(read()):
            if too_late < (rank := (-rng.random(), -index)) < last_rank:
                length = length_of(record[1])
                heapq.heappush(taken, (rank, length, record))
                held += length
                while len(taken) > size or held > PASS_CHARACTERS:
                    too_late, length, _ = heapq.heappop(taken)
                    held -= length
        yield from (record for *_, record in sorted(taken, reverse=True))
        if too_late == LATEST:
            return
        last_rank = taken[0][0]


def _read_file(path: Path, source: Source) -> Iterator[Record]:
    kind = kind_of(path)
    if path.match(SHARDS):
        yield from read_shard(path)
    elif kind in ("parquet", "arrow"):
        pattern = glob.escape(str(path))  # datasets takes every name for a glob
        yield from _read_with_datasets(str(path), kind, None, data_files=pattern, split="train", streaming=True)
    elif kind in KINDS:
        with (
            explained(f"Could not read {path}", "Check that the file is whole.", *FILE_ERRORS),
            gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw,
        ):
            # Bytes that are not in the encoding are let through, to be reported with their row.
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="surrogateescape")
            yield from _read_text(path, kind, text, source)
    else:
        raise UserError(f"{path} has an ending that draftsmith does not read. Use one of: {', '.join(KINDS)}.")


def _read_text(path: Path, kind: str, text: TextIO, source: Source) -> Iterator[Record]:
    opening = text.read(MAX_ROW_CHARACTERS)
    text.seek(0)
    if MARKDOWN_FENCE.match(opening):
        raise UserError(f"{path} starts with a Markdown fence. Remove the lines with ``` around the rows.")
    if kind in ("csv", "tsv"):
        return read_table(path, kind, text, prompt_columns(source.columns))
    if kind == "txt":
        return _read_lines(path, text, lambda line: {"text": line.rstrip()})
    return read_json_values(path, text) if spans_lines(opening, kind) else _read_lines(path, text, parse_line)


def _read_lines(path: Path, text: TextIO, parse: Callable[[str], Any]) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        is_long = len(line) > MAX_ROW_CHARACTERS
        if is_long and not line.endswith("\n") and BASE64.search(line):
            line += text.readline(MAX_LINE_CHARACTERS + 1 - len(line))
        if is_long and (len(line) > MAX_LINE_CHARACTERS or length_of(line, with_images=False) > MAX_ROW_CHARACTERS):
            yield f"{path}, line {number}", UserError(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_CHARACTERS)
        elif (line := line.lstrip("\ufeff")).strip():  # Files that were joined end to end have byte-order marks inside.
            yield f"{path}, line {number}", functools.partial(parse, line)


def _read_with_datasets(label: str, path: str, seed: int | None, **options: Any) -> Iterator[Record]:
    """The rows of `datasets.load_dataset(path, **options)`. Messages call the source `label`."""
    import datasets  # It is slow to import, and most sources do not need it.

    with explained(f"Could not read {label}", "Check the path, or the data set's name, subset and split."):
        table = datasets.load_dataset(path, **options)
        table = table if seed is None else table.shuffle(seed=abs(seed))
        if "Image(" in str(table.features):  # datasets would open or fetch whatever path a row has
            table = (table.to_iterable_dataset() if isinstance(table, datasets.Dataset) else table).decode(False)
        batches = table.iter(BATCH_ROWS)
        rows = (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
        for number, row in enumerate(rows, 1):
            where = f"{label}, {'row' if seed is None else 'shuffled row'} {number}"
            yield where, functools.partial(from_python, row, is_arrow=True)
