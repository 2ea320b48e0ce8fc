"""Read CSV and TSV files as spreadsheets save them: with any usual delimiter, and with title lines above the header."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from draftsmith.data.readers.rows import MAX_ROW_CHARACTERS, Record, bounded_lines, row_too_large
from draftsmith.errors import UserError

HEADER_SEARCH_LINES = 20
# In the order of preference, which settles a tie.
CSV_DELIMITERS = ",;\t|"
TSV_DELIMITERS = "\t,;|"


class _HeaderGuess(NamedTuple):
    """One of the first lines, split at one delimiter."""

    title_lines: int
    delimiter: str
    columns: int
    known_columns: int


def read_table(path: Path, text: TextIO, known_columns: set[str]) -> Iterator[Record]:
    """Each row under the header, as a dict. The header is found by `known_columns`, which are in lower case."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _whole_lines(path, text)
    opening = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    guess = _find_header(path, opening, known_columns)
    rows = _split_rows(path, itertools.chain(opening[guess.title_lines :], lines), guess)

    where, cells = next(rows)
    header = [cell.strip() for cell in cells]
    names = [name or f"column {number}" for number, name in enumerate(header, 1)]
    if len({name.lower() for name in names}) < len(names):
        raise UserError(f"{where}: two columns have the same name. Rename one.")

    for where, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        # Spreadsheets pad with empty cells and nameless columns. Only filled cells and named columns must pair up.
        surplus_cells = cells[len(header) :]
        missing_columns = header[len(cells) :]
        if any(surplus_cells) or any(missing_columns):
            yield where, UserError(f"{where}: {len(cells)} cells under {len(header)} columns. Check its quotes.")
        else:
            yield where, dict(zip(names, cells, strict=False))


def _whole_lines(path: Path, text: TextIO) -> Iterator[str]:
    """A row may span lines, so nothing after an overlong one can be trusted."""
    for number, line in enumerate(bounded_lines(text), 1):
        if line is None:
            raise row_too_large(f"{path}, line {number}")
        yield line


def _find_header(path: Path, opening: list[str], known_columns: set[str]) -> _HeaderGuess:
    """The line and the delimiter that give the most known columns."""
    delimiters = TSV_DELIMITERS if ".tsv" in path.name.lower() else CSV_DELIMITERS
    guesses = []
    for title_lines, line in enumerate(opening):
        for delimiter in delimiters:
            cells = next(csv.reader([line.strip("\r\n")], delimiter=delimiter), [])
            known = sum(cell.strip().lower() in known_columns for cell in cells)
            if known:
                guesses.append(_HeaderGuess(title_lines, delimiter, len(cells), known))
    if not guesses:
        raise UserError(
            f"{path}, line 1: no header names a column that draftsmith knows. "
            "Add a header such as prompt,answer, or map yours, as in data.columns.prompt=<column>."
        )
    # A title may be a lone known word, so a line of several columns wins a tie. After that, the first guess does.
    return max(guesses, key=lambda guess: (guess.known_columns, guess.columns > 1))


def _split_rows(path: Path, lines: Iterator[str], header: _HeaderGuess) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row from the header on, with the line on which the row starts. A row may span lines."""
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=True)
    line = header.title_lines + 1
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line = header.title_lines + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: this is not valid CSV ({error}). Check its quotes.") from None
