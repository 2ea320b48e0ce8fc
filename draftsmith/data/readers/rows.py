"""What all readers share: the type of a record, dropped rows, and the limit on a row's size."""

from collections.abc import Iterator
from typing import Any, TextIO

from draftsmith.errors import UserError

Record = tuple[str, Any]
"""Where a row stands, such as `chats.jsonl, line 3`, and its content.

The content of a broken row is the UserError that says why, if the rows after it can still be read.
"""

# Bounds the memory that one row can take, so that a file without line ends is never read whole.
MAX_ROW_CHARACTERS = 2**20


class Dropped(Exception):
    """A row that cannot be used. The message is the reason under which it is counted."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        super().__init__(reason)
        #: What a user needs to find and mend the row.
        self.detail = detail


def row_too_large(where: str) -> UserError:
    return UserError(f"{where}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split or remove it.")


def row_too_deep(where: str) -> UserError:
    return UserError(f"{where}: the row's lists or objects are nested too deeply. Flatten or remove the row.")


def within_limits(where: str, row: object) -> Any:
    """A row that is already a Python object, or the error if it is too large."""
    try:
        size = len(str(row))
    except RecursionError:
        return row_too_deep(where)
    return row_too_large(where) if size > MAX_ROW_CHARACTERS else row


def _without_filler(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls. A template would write those out."""
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_filler(item) for item in value]
    return value


def from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    return {key: _without_filler(value) for key, value in row.items()}


def bounded_lines(text: TextIO) -> Iterator[str | None]:
    """The lines of a file, with their line ends. An overlong one is None, which comes before all of it is read."""
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(MAX_ROW_CHARACTERS)
