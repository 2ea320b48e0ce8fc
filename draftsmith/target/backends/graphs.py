"""CUDA graphs, which launch a whole pass at once.

At batch size 1, launching a pass's kernels one by one takes longer than running them.
"""

import functools
import os
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftsmith.fallback import FastPath

Outputs = tuple[Tensor, ...]
Function = Callable[..., Outputs]
Replay = Callable[[], Outputs]

SHORTEST_SPAN = 512
#: How far a replay may be from a plain run, absolutely and relatively. This catches a wrong graph, not rounding.
TOLERANCE = 0.02


#: The time that this process has spent on capturing graphs.
_capture_seconds = 0.0


def steady_clock() -> float:
    """A clock that stands still during a capture. That happens once for each shape, and is no cost of a round."""
    return time.perf_counter() - _capture_seconds


def captures(device: torch.device) -> bool:
    """Whether graphs are used on this device. `DRAFTSMITH_GRAPHS=0` turns them off."""
    return device.type == "cuda" and os.environ.get("DRAFTSMITH_GRAPHS") != "0"


def coarse(size: int, least: int) -> int:
    """`size` rounded up to a multiple of `least`, in two steps for each doubling, so that few graphs are needed."""
    step = max(least, 2 ** (size.bit_length() - 2)) if size > 1 else least
    return size + -size % step


def coarse_span(end: int) -> int:
    """How much of a cache a captured pass reads: 512, 768, 1024, 1536 and so on."""
    return max(SHORTEST_SPAN, coarse(end, 1))


@dataclass
class Workspace:
    """The memory pool and the stream that several graphs take turns with. The first capture makes them."""

    pool: "torch.cuda._POOL_HANDLE | None" = None
    stream: torch.cuda.Stream | None = None


def record(function: Function, inputs: list[Tensor], shared: Workspace) -> Replay:
    """Capture `function` on these very tensors. Each replay reads them again, and overwrites the same outputs."""
    with torch.cuda.device(inputs[0].device):
        if shared.stream is None:
            shared.pool = torch.cuda.graph_pool_handle()
            shared.stream = torch.cuda.Stream()
        stream = shared.stream
        # Libraries set up for each stream on first use, which they cannot do while it is being captured.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)

        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream even when a capture fails.
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool=shared.pool, stream=stream, capture_error_mode="thread_local"),
        ):
            outputs = function(*inputs)

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay


class _Recording(NamedTuple):
    """A graph, and the tensors that it reads its inputs from."""

    buffers: list[Tensor]
    replay: Replay


class Graphs:
    """One graph for each key and set of input shapes.

    A function may use only its inputs, what its key settles, and tensors that stay in place. Running it twice must do
    no harm. If one cannot be captured, no more are, and they run as they are.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recorded: dict[Hashable, _Recording] = {}
        self._workspace = Workspace()
        self._capturing = FastPath("Running without CUDA graphs, which failed", working=captures(device))

    @property
    def working(self) -> bool:
        """Whether new functions are captured."""
        return self._capturing.working

    def forget(self) -> None:
        """Call this when a tensor that the graphs use has moved. Their memory pool ends with the last of them."""
        self.recorded = {}
        self._workspace = Workspace()

    def run(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> Outputs:
        """`function(*inputs)` on the device. The first call with this key and these shapes also records it."""
        key = (key, *(tensor.shape for tensor in inputs))
        if key in self.recorded:
            buffers, replay = self.recorded[key]
            for buffer, tensor in zip(buffers, inputs, strict=True):
                buffer.copy_(tensor, non_blocking=True)
            # The next replay overwrites the outputs.
            return tuple(output.clone() for output in replay())

        buffers = [tensor.to(self.device, copy=True) for tensor in inputs]
        outputs = function(*buffers)
        if not self.working:
            return outputs
        try_recording = functools.partial(self._record, key, function, buffers, outputs)
        if self._capturing.passes(try_recording, failures=RuntimeError):
            return outputs
        return function(*buffers)  # again, as a faulty replay may have written to the cache

    def _record(self, key: Hashable, function: Function, buffers: list[Tensor], expected: Outputs) -> str | None:
        """Keep a graph of `function` if its replay gives `expected`. Otherwise say what is wrong."""
        global _capture_seconds
        started = time.perf_counter()
        replay = record(function, buffers, self._workspace)
        agrees = all(_agree(replayed, plain) for replayed, plain in zip(replay(), expected, strict=True))
        _capture_seconds += time.perf_counter() - started
        if not agrees:
            return "a replay gave other results"
        self.recorded[key] = _Recording(buffers, replay)
        return None


def _agree(replayed: Tensor, plain: Tensor) -> bool:
    if replayed.shape != plain.shape:
        return False
    return torch.allclose(replayed, plain, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
