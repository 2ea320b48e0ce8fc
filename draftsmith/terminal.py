"""Messages and progress bars, on standard error so that results can be piped."""

import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger("draftsmith")
# Markup is off because paths, prompts and model output pass through here.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
PACE_WINDOW_SECONDS = 3600  # the time left is estimated over this long, as work arrives in bursts


def printable(text: str) -> str:
    """Text without the control characters that would drive a terminal."""
    return CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)


class _Messages(logging.Handler):
    """Prints the package's log on standard error, warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        try:
            if record.levelno >= logging.WARNING:
                console.print(f"Warning: {message}", style="yellow")
            else:
                console.print(message)
        except (OSError, SystemExit):  # a full disk or a closed pipe, at which rich exits, must not end the work
            self.handleError(record)


def set_up_messages() -> None:
    """Print the package's log, and keep its libraries quiet. For commands only: a program has its own logging."""
    from transformers.utils import logging as transformers_logging

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot show
    log.handlers = [_Messages()]
    log.propagate = False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers_logging.set_verbosity_error()
    if not console.is_terminal:
        transformers_logging.disable_progress_bar()


@contextmanager
def progress(title: str, start: float = 0.0) -> Iterator[Callable[[float, str], None]]:
    """Yield `show(share done, note)`. Without a terminal it logs a line at every tenth."""
    drawn = console.is_terminal and os.environ.get("RANK", "0") == "0"
    bar = Progress(
        TextColumn(title),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        disable=not drawn,
        refresh_per_second=1,
        speed_estimate_period=PACE_WINDOW_SECONDS,
    )
    with bar:
        task = bar.add_task(title, total=1.0, note="")
        bar.update(task, completed=start)
        logged_tenths = int(start * 10)

        def show(done: float, note: str) -> None:
            nonlocal logged_tenths
            completed = min(done, 1.0)
            bar.update(task, completed=completed, note=note)
            tenths = int(done * 10)
            if drawn or tenths <= logged_tenths:
                return
            logged_tenths = tenths
            seconds_left = bar.tasks[0].time_remaining
            time_left = f", {seconds_left:.0f} s left" if seconds_left else ""
            log.info("%s %3.0f%%%s  %s", title, completed * 100, time_left, note)

        yield show
