"""What all readers share: the type of a record, dropped rows, and the limit on a row's size."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from draftsmith.errors import UserError

Record = tuple[str, Any]
"""Where a row stands, such as `chats.jsonl, line 3`, and its content.

The content may be a function that gives it, so that rows which are passed over are never parsed. That of a broken row
is a UserError, which says why in a clause.
"""

# Bounds the memory that one row can take, so that a file without line ends is never read whole.
MAX_ROW_CHARACTERS = 2**20
BASE64 = re.compile(r"(;base64,|iVBORw0K|/9j/)[\w+/\\]*")
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split or remove it"
TOO_DEEP = "the row's lists or objects are nested too deeply. Flatten or remove the row"


class Dropped(Exception):
    """A row that cannot be used. The message is the reason under which it is counted."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        super().__init__(reason)
        #: What a user needs to find and mend the row.
        self.detail = detail


def from_python(row: Mapping[str, Any], is_arrow: bool) -> Any:
    """A row of Python objects as a JSON file would give it, or the error if it is too large."""
    try:
        row = {key: _plain(value, is_arrow) for key, value in row.items()}
        return row if length_of(row, with_images=False) <= MAX_ROW_CHARACTERS else UserError(TOO_LARGE)
    except RecursionError:
        return UserError(TOO_DEEP)


def _plain(value: Any, is_arrow: bool) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls. A template would write those out."""
    if isinstance(value, np.ndarray) and value.dtype == object:  # as pandas has Arrow's lists
        return _plain(value.tolist(), is_arrow=True)
    if isinstance(value, Mapping):
        return {key: _plain(item, is_arrow) for key, item in value.items() if item is not None or not is_arrow}
    return [_plain(item, is_arrow) for item in value] if isinstance(value, list | tuple) else value


def length_of(value: object, with_images: bool = True) -> int:
    """About the length of a record's content as JSON. Bytes and base64 are taken to be images."""
    if isinstance(value, functools.partial):
        value = value.args
    if isinstance(value, dict | list | tuple):
        return 1 + sum(length_of(item, with_images) for item in (value.items() if isinstance(value, dict) else value))
    if isinstance(value, bytes):
        return len(value) * with_images
    return len(str(value) if with_images else BASE64.sub("", str(value)))
