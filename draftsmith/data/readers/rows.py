"""What all readers share: the type of a record, dropped rows, and the limit on a row's size."""

from collections.abc import Iterator
from typing import Any, TextIO

from draftsmith.errors import UserError

Record = tuple[str, Any]
"""Where a row stands, such as `chats.jsonl, line 3`, and its content.

The content may be a function that gives it, so that rows which are passed over are never parsed. That of a broken row
is a UserError, which says why in a clause.
"""

# Bounds the memory that one row can take, so that a file without line ends is never read whole.
MAX_ROW_CHARACTERS = 2**20
BYTES_PER_CHARACTER = 32
TOO_LARGE = (
    f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split or remove it, or give its images as files"
)
TOO_DEEP = "the row's lists or objects are nested too deeply. Flatten or remove the row"


class Dropped(Exception):
    """A row that cannot be used. The message is the reason under which it is counted."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        super().__init__(reason)
        #: What a user needs to find and mend the row.
        self.detail = detail


def within_limits(row: object) -> Any:
    """A row that is already a Python object, or the error if it is too large."""
    try:
        return UserError(TOO_LARGE) if _size(row) > MAX_ROW_CHARACTERS else row
    except RecursionError:
        return UserError(TOO_DEEP)


def _size(value: object) -> int:
    """About its length as JSON. Bytes are images as a rule, and count for less."""
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.items() if isinstance(value, dict) else value)) + 1
    return len(value) // BYTES_PER_CHARACTER if isinstance(value, bytes) else len(str(value))


def from_arrow(row: dict[str, Any]) -> Any:
    return within_limits({key: _without_filler(value) for key, value in row.items()})


def _without_filler(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls. A template would write those out."""
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_filler(item) for item in value]
    return value


def bounded_lines(text: TextIO) -> Iterator[str | None]:
    """The lines of a file, with their line ends. An overlong one is None, which comes before all of it is read."""
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(MAX_ROW_CHARACTERS)
