"""What all readers share: the type of a record, dropped rows, and the limit on a row's size."""

import functools
import re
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
#: Beside those, images in base64 may take this many.
MAX_IMAGE_CHARACTERS = 2**25
BASE64 = re.compile(r"(;base64,|iVBORw0K|/9j/)[\w+/\\]*")
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split or remove it"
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
        return row if length_of(row, with_images=False) <= MAX_ROW_CHARACTERS else UserError(TOO_LARGE)
    except RecursionError:
        return UserError(TOO_DEEP)


def length_of(value: object, with_images: bool = True) -> int:
    """About the length of a record's content as JSON. Bytes and base64 are taken to be images."""
    if isinstance(value, functools.partial):
        value = value.args
    if isinstance(value, dict | list | tuple):
        return 1 + sum(length_of(item, with_images) for item in (value.items() if isinstance(value, dict) else value))
    if isinstance(value, bytes):
        return len(value) * with_images
    return len(str(value) if with_images else BASE64.sub("", str(value)))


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
        is_within = len(line) <= MAX_ROW_CHARACTERS
        if not is_within and not line.endswith("\n") and BASE64.search(line):
            line += text.readline(MAX_IMAGE_CHARACTERS)
            is_whole = len(line) <= MAX_ROW_CHARACTERS + MAX_IMAGE_CHARACTERS
            is_within = is_whole and length_of(line, with_images=False) <= MAX_ROW_CHARACTERS
        if is_within:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(MAX_ROW_CHARACTERS)
