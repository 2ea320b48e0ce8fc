"""CUDA graphs, which launch a whole pass at once.

At batch size 1, launching a pass's kernels one by one takes longer than running them.
"""

import os
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftsmith.transfers import to_device

Inputs = Sequence[Tensor | None]
Outputs = tuple[Tensor, ...]
Function = Callable[..., Outputs]
Replay = Callable[[], Outputs]

SHORTEST_SPAN = 512
#: Each graph keeps its own inputs and outputs, such as logits. Beyond this, the least recently used are dropped.
MOST_KEPT_BYTES = 2**31

#: The time that this process has spent on capturing graphs.
_capture_seconds = 0.0


def steady_clock() -> float:
    """A clock that stands still during a capture. That happens once for each shape, and is no cost of a round."""
    return time.perf_counter() - _capture_seconds


def captures(device: torch.device) -> bool:
    """Whether graphs may be used on this device. `DRAFTSMITH_GRAPHS=0` turns them off."""
    return device.type == "cuda" and os.environ.get("DRAFTSMITH_GRAPHS") != "0"


def bucket(size: int, least: int = 1) -> int:
    """`size` rounded up to a multiple of `least`, in two steps for each doubling, so that few graphs are needed."""
    step = max(least, 2 ** (size.bit_length() - 2)) if size > 1 else least
    return size + -size % step


def span_bucket(columns: int) -> int:
    """How much of a cache a captured pass reads: 512, 768, 1024, 1536 and so on."""
    return max(SHORTEST_SPAN, bucket(columns))


@dataclass
class GraphPool:
    """The memory and the stream that several graphs take turns with. The first capture makes them."""

    memory: "torch.cuda._POOL_HANDLE | None" = None
    stream: torch.cuda.Stream | None = None


def record(function: Function, inputs: Inputs, pool: GraphPool, device: torch.device) -> Replay:
    """Capture `function` on these very tensors. Each replay reads them again, and overwrites the same outputs."""
    with torch.cuda.device(device):
        if pool.stream is None:
            pool.memory = torch.cuda.graph_pool_handle()
            pool.stream = torch.cuda.Stream()
        stream = pool.stream
        # Libraries set up for each stream on first use, which they cannot do while it is being captured.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)

        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream even when a capture fails.
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool=pool.memory, stream=stream, capture_error_mode="thread_local"),
        ):
            outputs = function(*inputs)

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay


def run_eagerly(function: Function, inputs: Inputs, device: torch.device) -> Outputs:
    return function(*(None if tensor is None else to_device(tensor, device) for tensor in inputs))


class Graph(NamedTuple):
    inputs: Inputs
    replay: Replay
    kept_bytes: int


class Graphs:
    """One graph for each key and set of input shapes.

    A function may use only its inputs, what its key settles, and tensors that stay in place. Running it twice must do
    no harm.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        #: The least recently used comes first.
        self.recorded: dict[Hashable, Graph] = {}
        self._pool = GraphPool()

    def run(self, key: Hashable, function: Function, inputs: Inputs) -> Outputs:
        """`function(*inputs)` on the device. The first call with this key and these shapes records it."""
        key = (key, *(None if tensor is None else tensor.shape for tensor in inputs))
        graph = self.recorded.pop(key, None) or self._record(function, inputs)
        self.recorded[key] = graph
        for buffer, tensor in zip(graph.inputs, inputs, strict=True):
            if buffer is not None and tensor is not None:
                buffer.copy_(tensor, non_blocking=True)
        # The next replay overwrites the outputs.
        return tuple(output.clone() for output in graph.replay())

    def _record(self, function: Function, inputs: Inputs) -> Graph:
        global _capture_seconds
        started = time.perf_counter()
        buffers = [None if tensor is None else tensor.to(self.device, copy=True) for tensor in inputs]
        # A cache is allocated at its first write, which must not be in the graph's memory.
        kept_bytes = sum(tensor.nbytes for tensor in (*buffers, *function(*buffers)) if tensor is not None)
        replay = record(function, buffers, self._pool, self.device)
        while sum(graph.kept_bytes for graph in self.recorded.values()) > MOST_KEPT_BYTES:
            del self.recorded[next(iter(self.recorded))]
        _capture_seconds += time.perf_counter() - started
        return Graph(buffers, replay, kept_bytes)
