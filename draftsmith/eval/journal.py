"""Work that goes on after an interruption."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from draftsmith.files import append_line, read_lines, write_lines
from draftsmith.terminal import log, progress

Record = TypeVar("Record")


def run_journaled(path: Path, count: int, work: Callable[[int], Record], title: str, unit: str) -> list[Record]:
    """`work(0)` to `work(count - 1)`. Each result is a line of the journal at `path`, and is not computed twice."""
    finished = read_lines(path)
    # Writing it back drops a last line that a kill cut off.
    write_lines(path, finished)
    if finished:
        log.info("Resuming after %d finished %s.", len(finished), unit)
    with progress(title) as show:
        for index in range(len(finished), count):
            finished.append(work(index))
            append_line(path, finished[-1])
            show(len(finished) / count, f"{len(finished)} of {count} {unit}")
    return finished
