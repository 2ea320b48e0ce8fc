"""How much memory a device has free, and what to change when it runs out."""

import ctypes
import functools
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from draftsmith.errors import UserError, first_line

#: For each kind of work: what it is called, and the settings that make it smaller.
ADVICE = {
    "target": (
        "running the target",
        "Set target.quantization=int8, spread it over several GPUs with target.device_map=auto, or free the device.",
    ),
    "data": ("making data", "Lower data.batch_size or data.max_length. Finished rows are kept."),
    "start": ("fitting the head's start", "Set train.fitted_start=false, or data.features=stored."),
    "train": (
        "training",
        "Raise train.accumulation, which gives the same weights. data.features=stored frees the target's memory, and "
        "with several GPUs train.fsdp=true shards the head. The last checkpoint is kept.",
    ),
}


def free_memory(device: torch.device) -> int:
    """In bytes, with what torch holds and does not use. A Mac's GPU shares the host's memory."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """None with another C library. Finding that out reads Python's whole executable, so it is done once."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """For the rest of the process, threads get no glibc heaps of their own, whose ends `malloc_trim` leaves alone."""
    if glibc := _glibc():
        m_arena_max = -8  # from malloc.h
        glibc.mallopt(m_arena_max, 1)


def release_freed_memory() -> None:
    """Hand back to the system what glibc keeps in the holes of its heaps. Other allocators do so by themselves."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


@contextmanager
def out_of_memory_advice(work: str) -> Iterator[None]:
    """Running out of memory becomes a `UserError` with the advice for `work`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an exception of its own for it.
        says_so = type(error) is RuntimeError and re.search("out of memory|can't allocate memory", str(error))
        if not (says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        doing, advice = ADVICE[work]
        raise UserError(f"Out of memory while {doing}. {advice} ({first_line(error)})") from error
