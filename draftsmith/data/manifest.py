"""A store's `manifest.json`: what its rows were made from, and how far filling it has come."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from draftsmith.errors import UserError
from draftsmith.files import read_json, write_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
#: Each part has this many row numbers.
PART_ROWS = 10**10


@dataclass
class Part:
    """The files that a store took in at one time.

    A row is known by its number in a shuffled stream, and one more file would change every number. So each part
    has a stream and a range of row numbers of its own.
    """

    first_row: int
    #: For each source, the digest of each file by its name. None for a hub data set or synthetic prompts.
    files: list[dict[str, str] | None]
    #: For each source, its `path`.
    paths: list[str | None]
    #: The bytes in each file, by its digest.
    sizes: dict[str, int] = field(default_factory=dict)
    #: How many rows and seconds the store had before. A part gets its own share of the budget.
    rows_before: int = 0
    seconds_before: float = 0.0
    #: How many rows it has, if they have been counted.
    rows: int | None = None
    #: Whether its stream is shuffled as a whole, and not only within a window.
    shuffled: bool = False


class Finished(BaseModel, extra="allow"):
    """The last filling, which ran to its end. The store's other counts at that time are kept beside these."""

    rows_read: int
    rows_asked: int
    #: All of the store's time until then.
    seconds: float = 0.0
    #: The run's whole budget, in seconds.
    budget: float | None = None
    #: The time that it took, and whether that counts against the budget. None is all of the store's time.
    added_seconds: float | None = None
    charged: bool = False
    #: The time that the measured speeds gave it.
    planned_seconds: float | None = None


class Manifest(BaseModel, extra="allow"):
    """Keys that a later release has added are kept."""

    format_version: int = FORMAT_VERSION
    #: As `target_record` writes it, which may add an `origin`.
    target: dict[str, Any]
    target_in_memory: bool = False
    #: All that shapes the content of a row. It never changes.
    key: dict[str, Any]
    #: The indices into `hidden_states` that are stored. There are none with `data.features=stream` or `online`.
    layers: tuple[int, ...]
    #: Of each part, at most one row in so many is held out, and rows of at least so many tokens if that allows it.
    held_out_every: int = 32
    held_out_tokens: int = 0
    #: None while rows are being added, or if that was interrupted.
    finished: Finished | None
    #: The store's seconds when the last filling began.
    filling_since: float = 0.0
    #: The ids of the runs that have added rows, the latest last.
    filled_by: list[str | None] = []
    #: Oldest first.
    parts: list[Part] = []
    #: For each earlier `Store.identity`, the rows that the store had then, as ranges.
    earlier_rows: dict[str, list[tuple[int, int]]] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_json(folder / MANIFEST, FORMAT_VERSION))
        except ValidationError as error:
            fault = error.errors()[0]
            problem = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
            raise UserError(f"{folder / MANIFEST} is damaged ({problem}). Restore it, or check the path.") from None

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.model_dump(mode="json"))
