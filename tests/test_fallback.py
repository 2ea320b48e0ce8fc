"""A fast path is given up at its first fault, with one warning."""

import pytest
import torch

from draftsmith.fallback import FastPath

WARNING = "Running without the shortcut, which failed"


def raising(error):
    def function(*arguments):
        raise error

    return function


@pytest.mark.parametrize(
    ("check", "fault"), [(lambda: "it is 3% off", "it is 3% off"), (raising(OSError("no cc\nmore")), "OSError: no cc")]
)
def test_a_failed_check_is_reported_once_and_is_final(check, fault, caplog):
    path = FastPath(WARNING)
    assert path.passes(lambda: None)
    assert not path.passes(check)
    assert not path.passes(check)
    assert not path.passes(lambda: None)
    assert caplog.messages == [f"{WARNING} ({fault})."]


def test_an_error_that_is_not_an_expected_failure_is_raised():
    with pytest.raises(KeyError):
        FastPath(WARNING).passes(raising(KeyError()), failures=RuntimeError)


def test_guarded_functions_fall_back_together(caplog):
    path = FastPath(WARNING)
    sound = path.guard(lambda x: ("fast", x), lambda x: ("plain", x))
    broken = path.guard(raising(ValueError()), lambda x: ("plain", x))
    assert [sound(1), broken(2), broken(3), sound(4)] == [("fast", 1), ("plain", 2), ("plain", 3), ("plain", 4)]
    assert len(caplog.messages) == 1


def test_running_out_of_memory_is_no_fault_of_the_fast_path():
    path = FastPath(WARNING)
    with pytest.raises(torch.OutOfMemoryError):
        path.guard(raising(torch.OutOfMemoryError()), lambda: None)()
    assert path.working
