"""The package's log, and its libraries', as a command prints them."""

import io
import logging
import os
import sys

from draftsmith.terminal import console, log, printable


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
