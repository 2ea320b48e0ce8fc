"""Mistakes that a user can fix."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Names a cause and its fix. The command line prints it without a traceback."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.55)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def require_choice(key: str, value: str, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        raise UserError(f"{key}={value} is not known.{suggest(str(value), known)} Choose from: {', '.join(known)}.")


def require_at_least(least: float, values: dict[str, float | None]) -> None:
    for key, value in values.items():
        if value is not None and not value >= least:
            raise UserError(f"{key} must be at least {least}, not {value}.")


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
