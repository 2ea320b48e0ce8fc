"""Read CSV and TSV files as spreadsheets save them: with any usual delimiter, and with titles above the header."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from draftsmith.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Dropped, Record
from draftsmith.errors import UserError

MOST_TITLE_LINES = 20
#: In the order of preference, which settles a tie.
DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}


def read_table(path: Path, kind: str, text: TextIO, prompt_columns: set[str]) -> Iterator[Record]:
    """Each row under the header, as a dict. The header names one of `prompt_columns`, which are in lower case."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _whole_lines(path, text)
    opening = list(itertools.islice(lines, MOST_TITLE_LINES + 1))
    titles, delimiter = _find_header(path, opening, DELIMITERS[kind], prompt_columns)
    rows = _split_rows(path, itertools.chain(opening[titles:], lines), titles, delimiter)

    where, header = next(rows)
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if len({name.lower() for name in names}) < len(names):
        raise UserError(f"{where}: two columns have the same name. Rename one.")

    for where, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        # Spreadsheets pad with empty cells and nameless columns. Only filled cells and named columns must pair up.
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            yield where, UserError(f"{len(cells)} cells under {len(header)} columns. Check its quotes")
        elif cells[0].lstrip("\ufeff") == header[0] and cells[1:] == header[1:]:
            yield where, Dropped("the header again")
        else:
            yield where, dict(zip(names, cells, strict=False))


def _whole_lines(path: Path, text: TextIO) -> Iterator[str]:
    """A row may span lines, so nothing after an overlong one can be trusted."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}.")
        yield line


def _find_header(path: Path, opening: list[str], delimiters: str, prompt_columns: set[str]) -> tuple[int, str]:
    """The number of lines above the header, and its delimiter.

    It is the first line that names a prompt's column. Only titles may stand above it, which have fewer cells.
    """
    # After a line with an open quote, the next one is inside a cell.
    outside = next((count for count, line in enumerate(opening, 1) if line.count('"') % 2), len(opening))
    widths = {delimiter: [len(_filled_cells(line, delimiter)) for line in opening] for delimiter in delimiters}
    headers = [
        (titles, delimiter)
        for titles, delimiter in itertools.product(range(outside), delimiters)
        if not prompt_columns.isdisjoint(_filled_cells(opening[titles], delimiter))
        and all(width < widths[delimiter][titles] for width in widths[delimiter][:titles])
    ]
    if not headers:
        raise UserError(
            f"{path}, line 1: no header names a column of prompts. Remove any lines above the header, add one such "
            "as prompt,answer, or name your column, as in data.columns.prompt=<column>."
        )
    first, delimiter = headers[0]
    # A title may be a lone word such as "Conversations", above a table with another delimiter.
    for titles, other in headers if widths[delimiter][first] == 1 else []:
        if titles > first and max(widths[other][titles + 1 : titles + 2], default=0) > 1:
            raise UserError(
                f"{path}: line {first + 1} and line {titles + 1} could each be the header. "
                "Remove the title, or put the later line in quotes."
            )
    return first, delimiter


def _filled_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells if cell.strip()]


def _split_rows(path: Path, lines: Iterator[str], titles: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row from the header on, with the line on which the row starts. A row may span lines."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = titles + 1
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line = titles + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: this is not valid CSV ({error}). Check its quotes.") from None
