"""Read JSON Lines, or the items of a JSON array, without holding the file in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from draftsmith.data.readers.formats import is_message
from draftsmith.data.readers.rows import MAX_ROW_CHARACTERS, Record, row_too_deep, row_too_large
from draftsmith.errors import UserError, first_line

# What may stand between rows. Files that were joined end to end have byte-order marks in the middle.
SEPARATORS = re.compile(r"[\s,\ufeff]+")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object. Left to itself, `json` would keep the last of two equal keys without a word."""
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key occurs twice")
    return record


class _Scanner:
    """A window that slides over a file, and always holds the whole of the next row if that is within the limit."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self.path = path
        self.text = text
        self.decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
        self.window = ""
        self.position = 0
        self.line = 1

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """Pass any separators and return the next character, which is empty at the end of the file."""
        while True:
            self._refill()
            separators = SEPARATORS.match(self.window, self.position)
            if separators is None:
                return self.window[self.position : self.position + 1]
            self._move_to(separators.end())

    def skip_character(self) -> None:
        self._move_to(self.position + 1)

    def at_message_list(self) -> bool:
        """Whether the list that opens here starts with a message, which makes it one row and not an array of rows."""
        inside = self.window[self.position + 1 : self.position + MAX_ROW_CHARACTERS]
        try:
            first_item, _ = self.decoder.raw_decode(inside.lstrip())
        except (ValueError, RecursionError):
            return False
        return is_message(first_item)

    def read_row(self) -> Record:
        where = self.where
        try:
            row, end = self.decoder.raw_decode(self.window, self.position)
        except (ValueError, RecursionError) as error:
            raise self._explain(error) from None
        if end - self.position > MAX_ROW_CHARACTERS:
            raise row_too_large(where)
        self._move_to(end)
        return where, row

    def _refill(self) -> None:
        if len(self.window) - self.position > MAX_ROW_CHARACTERS:
            return
        more = self.text.read(2 * MAX_ROW_CHARACTERS)
        if more:
            self.window = self.window[self.position :] + more
            self.position = 0

    def _move_to(self, position: int) -> None:
        self.line += self.window.count("\n", self.position, position)
        self.position = position

    def _explain(self, error: ValueError | RecursionError) -> UserError:
        """Why the row that starts here could not be decoded."""
        limit = self.position + MAX_ROW_CHARACTERS
        if len(self.window) > limit and "\n" not in self.window[self.position : limit]:
            # The row may be valid, and only cut off by the end of the window.
            return row_too_large(self.where)
        if isinstance(error, RecursionError):
            return row_too_deep(self.where)
        if isinstance(error, json.JSONDecodeError):
            # Some of json's messages end in "at", ready for a position.
            problem = f"{error.msg.removesuffix(' at')} at character {error.pos - self.position + 1} of the row"
        else:
            problem = first_line(error)
        return UserError(f"{self.where}: this is not valid JSON ({problem}). Mend or remove the row.")


def read_json_rows(path: Path, text: TextIO) -> Iterator[Record]:
    """Each top-level value, with an array of rows read item by item."""
    scanner = _Scanner(path, text)
    in_array = False
    while character := scanner.peek():
        if in_array and character == "]":
            in_array = False
            scanner.skip_character()
        elif not in_array and character == "[" and not scanner.at_message_list():
            in_array = True
            scanner.skip_character()
        else:
            yield scanner.read_row()
    if in_array:
        raise UserError(f"{scanner.where}: the list is not closed. The file may be cut off.")
