"""What all readers share: the type of a record, and the limit on a row's size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from draftsmith.errors import UserError

Record = tuple[str, Any]
"""Where a row stands, such as `chats.jsonl, line 3`, and its content."""

# Bounds the memory that one row can take, so that a file without line ends is never read whole.
MAX_ROW_CHARACTERS = 2**20


def row_too_large(where: str) -> UserError:
    return UserError(f"{where}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split or remove it.")


def row_too_deep(where: str) -> UserError:
    return UserError(f"{where}: the row's lists or objects are nested too deeply. Flatten or remove the row.")


def check_row_size(where: str, row: object) -> None:
    """Apply the limit to a row that is already a Python object."""
    try:
        size = len(str(row))
    except RecursionError:
        raise row_too_deep(where) from None
    if size > MAX_ROW_CHARACTERS:
        raise row_too_large(where)


def bounded_lines(path: Path, text: TextIO) -> Iterator[str]:
    """The lines of a file, with their line ends. An overlong one is refused before all of it is read."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_large(f"{path}, line {number}")
        yield line
