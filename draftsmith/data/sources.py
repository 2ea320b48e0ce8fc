"""One seeded stream of rows from a weighted mix of sources."""

import itertools
import random
import time
from collections.abc import Iterator

import xxhash

from draftsmith.data.config import DataConfig, Source
from draftsmith.data.readers.formats import Conversation, Dropped, to_conversation
from draftsmith.data.readers.records import read_records
from draftsmith.errors import UserError
from draftsmith.target.messages import images_of

Row = Conversation | Dropped | None  # None asks the target for a synthetic prompt

WINDOW_ROWS = 1000
CHECK_SECONDS = 3.0


def read_conversations(
    source: Source, skip_broken: bool | None = None, seed: int | None = None
) -> Iterator[Conversation | Dropped]:
    """A broken row raises, or with `skip_broken` is dropped. That is None where the user has no such choice."""
    for where, record, folder in read_records(source, seed):
        try:
            row = to_conversation(where, record, source.columns, folder)
        except UserError as error:
            if skip_broken is None:
                raise
            row = broken_row(error, skip_broken)
        yield row


def broken_row(error: UserError, skip: bool) -> Dropped:
    if not skip:
        raise UserError(f"{error} To count such rows and go on, add data.on_error=skip.") from None
    return Dropped("broken", detail=str(error))


def mix(sources: list[Source], seed: int, skip_broken: bool = False, whole: bool = True) -> Iterator[Row]:
    """Draw rows by weight. It ends when every file has, so that synthetic prompts cannot swamp a small file.

    Each source is shuffled as a `whole`, and then within a window.
    """
    rng = random.Random(seed)
    streams: list[tuple[Source, Iterator[Row]]] = []
    for source in sources:
        rows = read_conversations(source, skip_broken, seed if whole else None)
        streams.append((source, _shuffled_in_window(rows, rng) if source.path else itertools.repeat(None)))
    is_endless = not any(source.path for source in sources)
    while is_endless or any(source.path for source, _ in streams):
        (index,) = rng.choices(range(len(streams)), [source.weight for source, _ in streams])
        try:
            yield next(streams[index][1])
        except StopIteration:
            del streams[index]


def _shuffled_in_window(rows: Iterator[Row], rng: random.Random) -> Iterator[Row]:
    window = list(itertools.islice(rows, WINDOW_ROWS))
    rng.shuffle(window)
    for row in rows:
        index = rng.randrange(len(window))
        yield window[index]
        window[index] = row
    yield from window


def count_rows(sources: list[Source], skip_broken: bool) -> int | None:
    """Read for a few seconds, so that a bad file fails before any long work. None unless all rows were seen."""
    total = 0
    saw_all = all(source.path for source in sources)
    for source in sources:
        deadline = time.monotonic() + CHECK_SECONDS / len(sources)
        for _ in read_conversations(source, skip_broken) if source.path else ():
            total += 1
            if time.monotonic() > deadline:
                saw_all = False
                break
    return total if saw_all else None


def has_images(source: Source) -> bool:
    """Whether any of its first rows has one."""
    rows = itertools.islice(read_conversations(source, skip_broken=True), WINDOW_ROWS)
    return any(isinstance(row, Conversation) and images_of(row.messages) for row in rows)


def refuse_empty_sources(sources: list[Source]) -> None:
    for source in sources:
        if source.path and next(read_records(source), None) is None:
            raise UserError(f"{source.path} has no rows. Check the file.")


def row_digest(conversation: Conversation, config: DataConfig) -> int:
    """Shards hold these, so they must not change. Rows whose answers the target replaces alike count as the same."""
    answers_matter = not config.regenerate or config.temperature > 0
    return xxhash.xxh3_64_intdigest(conversation.as_bytes(answered=answers_matter))
