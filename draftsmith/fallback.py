"""Use a fast path while it runs and agrees with its reference. Otherwise warn once, and take the plain path."""

from collections.abc import Callable
from typing import TypeVar

import torch

from draftsmith.errors import first_line
from draftsmith.terminal import log

#: Compares a fast path with its reference. It returns how they differ, or None if they agree.
Check = Callable[[], str | None]
Result = TypeVar("Result")


def find_fault(check: Check, failures: type[Exception] = Exception) -> str | None:
    """What `check` found wrong, if anything. Raising one of `failures` is a fault too."""
    try:
        return check()
    except torch.OutOfMemoryError:
        raise  # That is no fault of the fast path, and the user can mend it.
    except failures as error:  # Compilers, drivers and unsupported models fail in every way there is.
        return _describe(error)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


class FastPath:
    """An optional faster way to compute something, which is given up for good at its first fault.

    `warning` says what the user goes without, as in "Running without CUDA graphs, which failed". The fault is
    appended in brackets. With `working=False` the path is off from the start, and nothing is said.
    """

    def __init__(self, warning: str, working: bool = True) -> None:
        self.warning = warning
        self.working = working

    def passes(self, check: Check, failures: type[Exception] = Exception) -> bool:
        """Run `check`, unless the path is given up already, and tell whether the path may be used."""
        if not self.working:
            return False
        fault = find_fault(check, failures)
        if fault:
            self._give_up(fault)
        return self.working

    def guard(self, fast: Callable[..., Result], plain: Callable[..., Result]) -> Callable[..., Result]:
        """A function that calls `fast` until that raises, and `plain` with the same arguments from then on."""

        def call(*arguments: object) -> Result:
            if self.working:
                try:
                    return fast(*arguments)
                except torch.OutOfMemoryError:
                    raise  # The plain path needs at least as much memory.
                except Exception as error:
                    self._give_up(_describe(error))
            return plain(*arguments)

        return call

    def _give_up(self, fault: str) -> None:
        log.warning("%s (%s).", self.warning, fault)
        self.working = False
