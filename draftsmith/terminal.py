"""Messages and progress bars, on standard error so that results can be piped."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger("draftsmith")
# Markup is off because paths, prompts and model output pass through here.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Text without the control characters that would drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


@contextmanager
def progress(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yield `show(share done, note)`. Without a terminal it logs a line at every tenth."""
    columns = [TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()]
    columns.append(TextColumn("{task.fields[note]}", markup=False))
    drawn = console.is_terminal and os.environ.get("RANK", "0") == "0"
    with Progress(
        *columns, console=console, disable=not drawn, refresh_per_second=1, speed_estimate_period=3600
    ) as bar:
        task, logged = bar.add_task(title, total=1.0, note=""), 0

        def show(done: float, note: str) -> None:
            nonlocal logged
            bar.update(task, completed=min(done, 1.0), note=note)
            if not drawn and int(done * 10) > logged:
                logged, left = int(done * 10), bar.tasks[0].time_remaining
                log.info("%s %3.0f%%%s  %s", title, min(done, 1) * 100, f", {left:.0f} s left" if left else "", note)

        yield show
