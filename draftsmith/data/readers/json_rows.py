"""Read JSON Lines, or the items of a JSON array, without holding the file in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from draftsmith.data.readers.messages import is_message
from draftsmith.data.readers.rows import MAX_ROW_CHARACTERS, Record, row_too_deep, row_too_large
from draftsmith.errors import UserError, first_line

# What may stand between rows. Files that were joined end to end have byte-order marks in the middle.
SEPARATORS = re.compile(r"[\s,\ufeff]+")
AFTER_A_ROW = re.compile(r"[^\S\n]*(?:[\n,{\[\ufeff]|\Z)")
SPACE = re.compile(r"\s*")
# A line that continues a row which is laid out over several.
CONTINUATION = tuple(" \t}]")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object. Left to itself, `json` would keep the last of two equal keys without a word."""
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key occurs twice")
    return record


class _Scanner:
    """A window that slides over a file, and always holds the whole of the next row if that is within the limit."""

    def __init__(self, path: Path, text: TextIO, one_a_line: bool) -> None:
        self.one_a_line = one_a_line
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

    def at_array_of_rows(self) -> bool:
        """Whether the list that opens here holds rows. One that starts with a message is itself a row."""
        space = SPACE.match(self.window, self.position + 1)
        assert space
        if self.window.startswith("]", space.end()):
            return True
        try:
            first_item, _ = self.decoder.raw_decode(self.window, space.end())
        except (ValueError, RecursionError):
            return not self.one_a_line or "\n" in space.group()
        # In JSON Lines, a list of numbers is a row of token ids, or a line of a log.
        return not is_message(first_item) and not (self.one_a_line and isinstance(first_item, int))

    def read_row(self, alone: bool) -> Record:
        """Raises if the row is not JSON, and then stays at its start. A row that is `alone` is in no array."""
        where = self.where
        try:
            row, end = self.decoder.raw_decode(self.window, self.position)
            # A line of a log that starts with its date must not pass for a number.
            if alone and not AFTER_A_ROW.match(self.window, end):
                raise json.JSONDecodeError("Extra data", self.window, end)
        except (ValueError, RecursionError) as error:
            raise self._explain(error) from None
        is_too_large = end - self.position > MAX_ROW_CHARACTERS
        self._move_to(end)
        return where, row_too_large(where) if is_too_large else row

    def skip_broken_row(self) -> None:
        """Go on to the next line that could start a row."""
        while self.position < len(self.window):
            line_end = self.window.find("\n", self.position)
            self._move_to(len(self.window) if line_end < 0 else line_end + 1)
            self._refill()
            is_continued = self.window.startswith(CONTINUATION, self.position) and not self.one_a_line
            if line_end >= 0 and not is_continued:
                break
        # To place an error, json counts the lines from the window's start.
        self.window = self.window[self.position :]
        self.position = 0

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
        if len(self.window) > limit and self.window.find("\n", self.position, limit) < 0:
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


def read_json_rows(path: Path, text: TextIO, one_a_line: bool) -> Iterator[Record]:
    """Each top-level value, with an array of rows read item by item. `one_a_line` is for JSON Lines."""
    scanner = _Scanner(path, text, one_a_line)
    in_array = False
    while character := scanner.peek():
        if in_array and character == "]":
            in_array = False
            scanner.skip_character()
        elif not in_array and character == "[" and scanner.at_array_of_rows():
            in_array = True
            scanner.skip_character()
        else:
            try:
                record = scanner.read_row(alone=not in_array)
            except UserError as error:
                if in_array:
                    raise  # In an array, nothing shows where the next row starts.
                yield scanner.where, error
                scanner.skip_broken_row()
            else:
                yield record
    if in_array:
        raise UserError(f"{scanner.where}: the list is not closed. The file may be cut off.")
