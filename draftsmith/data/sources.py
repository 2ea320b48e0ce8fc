"""One seeded stream of rows from a weighted mix of sources."""

import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from draftsmith.data.config import Source
from draftsmith.data.readers.formats import Conversation, Dropped, to_conversation
from draftsmith.data.readers.records import read_records, source_files
from draftsmith.errors import UserError
from draftsmith.files import digest, file_digest

Row = Conversation | Dropped | None  # None asks the target to invent a prompt
SHUFFLED_ROWS = 1000
CHECK_SECONDS = 3.0


def read_conversations(source: Source) -> Iterator[Conversation | Dropped]:
    return (to_conversation(where, record, source.columns) for where, record in read_records(source))


def _shuffled(rows: Iterator[Row], chance: random.Random) -> Iterator[Row]:
    waiting = list(itertools.islice(rows, SHUFFLED_ROWS))
    chance.shuffle(waiting)
    for row in rows:
        index = chance.randrange(len(waiting))
        yield waiting[index]
        waiting[index] = row
    yield from waiting


def mix(sources: list[Source], seed: int) -> Iterator[Row]:
    """Draw rows by weight. It ends when every file has, so that invented prompts cannot swamp a small file."""
    chance = random.Random(seed)
    live = [(s, _shuffled(read_conversations(s), chance) if s.path else itertools.repeat(None)) for s in sources]
    endless = not any(source.path for source in sources)
    while endless or any(source.path for source, _ in live):
        index = chance.choices(range(len(live)), [source.weight for source, _ in live])[0]
        try:
            yield next(live[index][1])
        except StopIteration:
            del live[index]


def check_sources(sources: list[Source]) -> int | None:
    """Read for a few seconds, so that a bad file fails before any long work. Returns the rows, if all were seen."""
    total: int | None = 0
    for source in sources:
        count, deadline = 0, time.monotonic() + CHECK_SECONDS / len(sources)
        for _ in read_conversations(source) if source.path else []:
            count += 1
            if time.monotonic() > deadline:
                total = None
                break
        if source.path and not count:
            raise UserError(f"{source.path} has no rows. Check the file.")
        total = total + count if source.path and total is not None else None
    return total


def source_identity(source: Source) -> dict[str, Any]:
    """Files count by their content, so a store outlives moving them."""
    files = source_files(source) if source.path else None
    path = f"content {digest([file_digest(file) for file in files])}" if files else source.path or "invented"
    return {key: value for key, value in asdict(source).items() if key != "streaming"} | {"path": path}
