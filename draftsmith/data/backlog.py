"""The rows that a store's sources have and the store lacks."""

import itertools
from collections.abc import Iterator

from draftsmith.data.parts import Inputs, Part
from draftsmith.data.sources import Row


class Backlog:
    """Making one counts the rows. That also reads the start of each file, so a bad one fails before any long work."""

    def __init__(self, inputs: Inputs, parts: list[Part], done: set[int]) -> None:
        self.inputs = inputs
        #: All of the store's parts, those that are complete or whose files are gone included.
        self.parts = parts
        #: The rows that the store has.
        self.done = done
        # The newest come first, as they are most like the traffic to come.
        self._open = [part for part in reversed(parts) if inputs.can_read(part) and part.rows != part.rows_among(done)]
        for part in self._open:
            if part.rows is None:
                part.rows = inputs.count_rows(part)

    @property
    def size(self) -> int | None:
        """None if the sources are endless, or too large to count."""
        size = 0
        for part in self._open:
            if part.rows is None:
                return None
            size += part.rows - part.rows_among(self.done)
        return size

    def rows(self, seed: int) -> Iterator[tuple[int, Row]]:
        """Each with its number."""
        numbered = itertools.chain.from_iterable(self.inputs.numbered_rows(part, seed) for part in self._open)
        return ((row, content) for row, content in numbered if row not in self.done)
