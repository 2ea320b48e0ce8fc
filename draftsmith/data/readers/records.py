"""Read records from files, folders, globs and hub data sets, each with the place it came from."""

import csv
import glob
import gzip
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from draftsmith.data.config import Source
from draftsmith.data.readers.formats import is_message, known_columns
from draftsmith.errors import UserError, first_line

MAX_ROW_CHARACTERS = 2**20
Record = tuple[str, Any]  # where it stands, and its content


def row_too_large(where: str) -> UserError:
    return UserError(f"{where}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split or remove it.")


def _lines(path: Path, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_large(f"{path}, line {number}")
        yield line


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key occurs twice")
    return record


def _json_values(path: Path, text: TextIO) -> Iterator[Record]:
    """JSON Lines, or the items of one array, without holding the file in memory."""
    decoder, gap = json.JSONDecoder(object_pairs_hook=_unique_keys), re.compile(r"[\s,\ufeff]*")
    buffer, at, line, in_array = "", 0, 1, False
    while True:
        if len(buffer) - at <= MAX_ROW_CHARACTERS and (more := text.read(2 * MAX_ROW_CHARACTERS)):
            buffer, at = buffer[at:] + more, 0
        if skipped := gap.match(buffer, at).group():  # type: ignore[union-attr]
            at, line = at + len(skipped), line + skipped.count("\n")
            continue
        where = f"{path}, line {line}"
        if at == len(buffer):
            if in_array:
                raise UserError(f"{where}: the list is not closed. The file may be cut off.")
            return
        # In JSON Lines a row may itself be a list, of messages.
        if buffer[at] == ("]" if in_array else "[") and (in_array or not _is_message_list(decoder, buffer, at)):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = decoder.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            if len(buffer) - at > MAX_ROW_CHARACTERS and "\n" not in buffer[at : at + MAX_ROW_CHARACTERS]:
                raise row_too_large(where) from None
            problem = getattr(error, "msg", first_line(error))
            raise UserError(f"{where}: this is not valid JSON ({problem}). Mend or remove the row.") from None
        if end - at > MAX_ROW_CHARACTERS:
            raise row_too_large(where)
        yield where, value
        at, line = end, line + buffer.count("\n", at, end)


def _is_message_list(decoder: json.JSONDecoder, buffer: str, at: int) -> bool:
    try:
        first, _ = decoder.raw_decode(buffer[at + 1 : at + MAX_ROW_CHARACTERS].lstrip())
    except (ValueError, RecursionError):
        return False
    return is_message(first)


def _table(path: Path, text: TextIO, source: Source) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines, known = _lines(path, text), known_columns(source.columns)
    opening = list(itertools.islice(lines, 20))
    # The header is the line, and the delimiter the character, that give the most columns we know.
    candidates = [
        (sum(cell.strip().lower() in known for cell in cells), len(cells) > 1, -number, -order, delimiter)
        for number, line in enumerate(opening)
        for order, delimiter in enumerate("\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
        for cells in [next(csv.reader([line.strip("\r\n")], delimiter=delimiter), [])]
    ]
    if not candidates or not max(candidates)[0]:
        raise UserError(
            f"{path}, line 1: no header names a column that draftsmith knows. "
            "Add a header such as prompt,answer, or map yours, as in data.columns.prompt=<column>."
        )
    _, _, skipped, _, delimiter = max(candidates)
    reader = csv.reader(
        itertools.chain(opening[-skipped:], lines), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    header, line = list[str](), 1 - skipped
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", reader.line_num + 1 - skipped
            if not header:
                header = [cell.strip() for cell in cells]
                if len({cell.lower() for cell in header if cell}) < sum(map(bool, header)):
                    raise UserError(f"{where}: two columns have the same name. Rename one.")
            elif any(cell.strip() for cell in cells):
                if any(cells[len(header) :]) or any(header[len(cells) :]):
                    raise UserError(f"{where}: {len(cells)} cells under {len(header)} columns. Check its quotes.")
                yield where, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: this is not valid CSV ({error}). Check its quotes.") from None


def _text(path: Path, text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(_lines(path, text), 1):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.strip("\n")}


def _through_datasets(label: str, open_rows: Callable[[Any], Any]) -> Iterator[Record]:
    import datasets

    try:
        for number, row in enumerate(open_rows(datasets), 1):
            if len(str(row)) > MAX_ROW_CHARACTERS:
                raise row_too_large(f"{label}, row {number}")
            yield f"{label}, row {number}", row
    except UserError:
        raise
    except Exception as error:  # datasets, Arrow and the hub client each raise their own kinds.
        raise UserError(
            f"Could not read {label}. Check the path, or the data set's name, subset and split. ({first_line(error)})"
        ) from error


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")


KINDS = ("jsonl", "ndjson", "json", "csv", "tsv", "txt", "parquet", "arrow")


def _read_file(path: Path, source: Source) -> Iterator[Record]:
    kind = _kind(path)
    if kind not in KINDS:
        raise UserError(f"{path} has an ending that draftsmith does not read. Use one of: {', '.join(KINDS)}.")
    if kind in ("parquet", "arrow"):
        options = {"data_files": glob.escape(str(path)), "split": "train", "streaming": True}
        yield from _through_datasets(str(path), lambda datasets: datasets.load_dataset(kind, **options))
        return
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            encoding = "utf-16" if raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            text = io.TextIOWrapper(raw, encoding=encoding, errors="surrogateescape")
            if kind in ("csv", "tsv"):
                yield from _table(path, text, source)
            else:
                yield from _text(path, text) if kind == "txt" else _json_values(path, text)
    except (OSError, EOFError, UnicodeError) as error:
        raise UserError(f"Could not read {path}: {first_line(error)}. Check that the file is whole.") from error


def source_files(source: Source) -> list[Path] | None:
    """The local files of a source, or None for a hub data set."""
    name = str(source.path)
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts)]
        if any(file.name == "state.json" for file in found):  # saved by datasets, with its own JSON beside the rows
            found = [file for file in found if file.suffix == ".arrow"]
        if source.split:
            found = [file for file in found if source.split in str(file.relative_to(path))]
    elif re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and _kind(path) not in KINDS:
        return None
    else:
        found = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if files := sorted(file for file in found if file.is_file() and _kind(file) in KINDS):
        return files
    raise UserError(f"No data file was found at {name}. Check the path; draftsmith reads {', '.join(KINDS)}.")


def read_records(source: Source, files: list[Path] | None = None) -> Iterator[Record]:
    """The records of a source. With `files`, exactly those are read, in that order."""
    if files is None:
        files = source_files(source)
    if files is None:
        options = {"name": source.subset, "split": source.split or "train", "streaming": source.streaming}
        label = f"{source.path!r} as a file or as a hub data set"
        return _through_datasets(label, lambda datasets: datasets.load_dataset(source.path, **options))
    return itertools.chain.from_iterable(_read_file(file, source) for file in files)
