"""Moving tensors between the host and an accelerator without leaving either idle."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")

Item = TypeVar("Item")
Result = TypeVar("Result")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that the host does not wait for. MPS must wait, as it may read a source that has been freed meanwhile."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """`to_device` for an array."""
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else to_device(pinned_for(tensor, device), device)


def index_for(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """`rows` as an index on the device of `tensor`. Indexing with the list itself would wait for the device."""
    return to_device(torch.tensor(rows, dtype=torch.long), tensor.device)


def select_rows(rows: Tensor, chosen: np.ndarray) -> Tensor:
    """`rows[chosen]` for flags on the host. Indexing with them would wait for the device."""
    return rows if chosen.all() else rows.index_select(0, send(np.flatnonzero(chosen), rows.device))


def to_host(*tensors: Tensor) -> list[Tensor]:
    """The tensors on the CPU, by one transfer and so one wait."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    joined = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors]).cpu()
    pieces = joined.split([tensor.nbytes for tensor in tensors])
    # A piece may start at any byte, and its copy is aligned for any type.
    return [piece.clone().view(like.dtype).view(like.shape) for piece, like in zip(pieces, tensors, strict=True)]


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """What gives the tensor on the CPU. It waits only for the work that was launched before this call."""
    if not tensor.is_cuda:
        return tensor.cpu
    on_host = tensor.to(CPU, non_blocking=True)
    arrived = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        arrived.synchronize()
        return on_host

    return wait


def pinned_for(tensor: Tensor, device: torch.device) -> Tensor:
    """In page-locked memory if `device` is a CUDA one, which can then copy it while it computes."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor
    # Any thread may call this, and must not start CUDA on another process's GPU.
    with torch.cuda.device(device):
        return tensor.pin_memory()


def prefetched(items: Iterable[Item], load: Callable[[Item], Result]) -> Iterator[Result]:
    """`load` of each item, in order. A thread loads the next while the caller works on one."""
    with ThreadPoolExecutor(1) as thread:
        loading: Future[Result] | None = None
        for item in items:
            loaded, loading = loading, thread.submit(load, item)
            if loaded:
                yield loaded.result()
        if loading:
            yield loading.result()


class Background:
    """Runs writes on a thread, in order. At most one is under way, which bounds the memory that waits for the disk.

    A failure is raised by the next `run`, or on leaving the `with` block. Where `device` is the CPU, writes run at
    once: no accelerator would idle, and what they write need not be copied first.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._at_once = device is not None and device.type == "cpu"
        self._running: Future[object] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    @property
    def is_busy(self) -> bool:
        return self._running is not None and not self._running.done()

    def run(self, write: Callable[[], object]) -> None:
        self.wait()
        if self._at_once:
            write()
            return
        # A thread that lived on would keep OpenMP workers, which slows the engine's own.
        thread = ThreadPoolExecutor(1, "writes")
        self._running = thread.submit(write)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        if running := self._running:
            running.exception()  # This waits. After Ctrl-C here, the next call waits again.
            self._running = None
            running.result()
