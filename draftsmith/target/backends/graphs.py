"""CUDA graphs, which launch a whole pass at once. At batch size 1, launching its kernels one by one takes longer than
running them."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from draftsmith.errors import first_line
from draftsmith.terminal import log

Outputs = tuple[Tensor, ...]
Function = Callable[..., Outputs]
Replay = Callable[[], Outputs]


def captures(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("DRAFTSMITH_GRAPHS") != "0"


def coarse_span(end: int) -> int:
    """How much of a cache a captured pass reads: 512, 768, 1024, 1536 and so on, so that few graphs are needed."""
    return max(512, end + -end % 2 ** max(8, end.bit_length() - 2))


def record(function: Function, inputs: list[Tensor], shared: dict[str, Any]) -> Replay:
    """Capture `function` on these very tensors. Graphs with the same `shared` take turns with their scratch memory."""
    with torch.cuda.device(inputs[0].device):
        if not shared:
            shared.update(pool=torch.cuda.graph_pool_handle(), stream=torch.cuda.Stream())
        # Libraries set up for each stream on first use, which they cannot do while it is being captured.
        shared["stream"].wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(shared["stream"]):
            function(*inputs)
        torch.cuda.current_stream().wait_stream(shared["stream"])
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream even when a capture fails.
        with torch.cuda.stream(shared["stream"]), torch.cuda.graph(graph, capture_error_mode="thread_local", **shared):
            outputs = function(*inputs)

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=0.02, atol=0.02, equal_nan=True)


class Graphs:
    """One graph for each key and set of input shapes.

    A function may use only its inputs, what its key settles, and tensors that stay in place. Running it twice must do
    no harm. If one cannot be captured, all run as they are.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.working = device, captures(device)
        self.recorded: dict[Hashable, tuple[list[Tensor], Replay]] = {}
        self.shared: dict[str, Any] = {}

    def forget(self) -> None:
        """Call this when a tensor that the graphs use has moved. Their memory pool ends with the last of them."""
        self.recorded, self.shared = {}, {}

    def run(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> Outputs:
        key = (key, *(tensor.shape for tensor in inputs))
        if key in self.recorded:
            buffers, replay = self.recorded[key]
            for buffer, tensor in zip(buffers, inputs, strict=True):
                buffer.copy_(tensor, non_blocking=True)
            # The next replay overwrites the outputs.
            return tuple(output.clone() for output in replay())
        buffers = [tensor.to(self.device, copy=True) for tensor in inputs]
        outputs = function(*buffers)
        if self.working:
            try:
                replay = record(function, buffers, self.shared)
                if not all(_agree(*pair) for pair in zip(replay(), outputs, strict=True)):
                    raise RuntimeError("a replay gave other results")
                self.recorded[key] = buffers, replay
            except RuntimeError as error:
                log.warning("Running without CUDA graphs, which failed (%s).", first_line(error))
                self.working = False
                return function(*buffers)
        return outputs
