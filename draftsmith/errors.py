"""Mistakes that a user can fix."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MIN_SIMILARITY = 0.55  # of a suggestion to the word that was typed, from 0 to 1 as difflib measures it


class UserError(ValueError):
    """Names a cause and its fix. The command line prints it without a traceback."""


def with_advice(error: UserError | OSError) -> str:
    """The system's errors name a cause, but no fix."""
    advice = ". Check the path, its permissions and free disk space." if isinstance(error, OSError) else ""
    return f"{error}{advice}"


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=MIN_SIMILARITY)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def require_choice(key: str, value: str, choices: Iterable[str]) -> None:
    """Refuse a setting that is not one of its choices, and list them."""
    known = list(choices)
    if value not in known:
        raise UserError(f"{key}={value} is not known.{suggest(str(value), known)} Choose from: {', '.join(known)}.")


def require_at_least(least: float, values: dict[str, float | None]) -> None:
    """Refuse any of the named settings that is below `least`, or is NaN.

    None passes, as a setting that was left open. So does infinity, with which `train.clip=inf` lifts a limit.
    """
    for key, value in values.items():
        # NaN fails every comparison, so `value < least` would let it through.
        if value is not None and not value >= least:
            raise UserError(f"{key} must be at least {least}, not {value}.")


def require_at_most(most: float, values: dict[str, float | None]) -> None:
    """Refuse any of the named settings that is above `most`, or is NaN. None passes."""
    for key, value in values.items():
        if value is not None and not value <= most:
            raise UserError(f"{key} must be at most {most}, not {value}.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message. One without text gives its type."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextmanager
def explained(problem: str, fix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's errors of these `kinds`, or by default of any, into a `UserError` that quotes them."""
    kinds = kinds or (Exception,)
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        raise UserError(f"{problem} ({first_line(error)}). {fix}") from error
