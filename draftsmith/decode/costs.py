"""Measure what verifying and drafting cost on this machine."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.grow import MAX_BRANCHES
from draftsmith.decode.tree import Drafter, Node, TreeLimits
from draftsmith.target.session import Session
from draftsmith.target.target import Target

# The tree sizes that are timed. A CPU runs out of arithmetic far sooner than an accelerator.
CPU_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24)
ACCELERATOR_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
# Passes are timed after a context as long as a short chat. Drafting is timed for a tree of ordinary size.
CONTEXT_LENGTH = 256
TIMED_TREE = TreeLimits(size=16, branches=MAX_BRANCHES, depth=16)
TIMED_GUESSES = 4
# Before any tuning, trees grow as large as this many plain steps can verify, and at least to this size.
UNTUNED_COST_LIMIT = 1.5
UNTUNED_MIN_SIZE = 4


def clock(device: torch.device | None = None) -> float:
    """The time, once the device has finished its work."""
    if device is not None and device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@dataclass
class Costs:
    """What a round costs, and the tree size to aim for. The fields are keys of `tuning.json`."""

    sizes: list[int]
    verify: list[float]
    """Seconds to verify a tree of each of `sizes`."""
    level: float
    """Seconds to draft one level."""
    nodes: int
    """The largest tree to grow."""

    def verifying(self, size: int) -> float:
        """Seconds to verify a tree of any size, by interpolation."""
        return float(np.interp(size, self.sizes, self.verify))


@torch.inference_mode()
def measure_costs(target: Target, drafters: list[Drafter], taps: tuple[int, ...], repeats: int = 5) -> Costs:
    """Medians of interleaved runs, so that a change in the machine's speed hits all alike. It uses up `drafters`."""
    context_length = max(2, min(CONTEXT_LENGTH, target.spec.context // 2))
    context = [index % target.spec.vocab_size for index in range(context_length)]
    sizes = _sizes_to_time(target, context_length)

    session = target.session(taps)
    features = session.prefill(context).features
    text = [*context, 0]  # any token will do as the root
    drafters = [drafter.for_best_first(TIMED_TREE) for drafter in drafters]
    for drafter in drafters:
        drafter.observe(text, features)
        drafter.catch_up()

    verify_samples: dict[int, list[float]] = {size: [] for size in sizes}
    level_samples = []
    for _ in range(repeats):
        for size in sizes:
            verify_samples[size].append(_time_verifying(session, size, target.device))
        level_samples.append(_time_drafting(drafters, text, features, target.device))

    medians = [statistics.median(verify_samples[size]) for size in sizes]
    # Noise must not make a larger tree look cheaper.
    verify = np.maximum.accumulate(medians).tolist()
    return Costs(sizes, verify, level=statistics.median(level_samples), nodes=_untuned_size(sizes, verify))


def _sizes_to_time(target: Target, context_length: int) -> list[int]:
    sizes = CPU_SIZES if target.device.type == "cpu" else ACCELERATOR_SIZES
    room = max(1, target.spec.context - context_length)
    return [size for size in sizes if size <= room]


def _time_verifying(session: Session, size: int, device: torch.device) -> float:
    """It verifies a chain, which every target can, and which costs what a tree of its size does."""
    start = clock(device)
    session.verify([0] * size, parents=list(range(-1, size - 1)))
    session.keep([])
    return clock(device) - start


def _time_drafting(drafters: list[Drafter], text: list[int], features: Tensor, device: torch.device) -> float:
    """As in a round, each drafter takes in one new position and then expands the root."""
    start = clock(device)
    for drafter in drafters:
        drafter.rewind(len(features) - 1)
        drafter.observe(text, features[-1:])
        drafter.expand([Node(text[-1])], TIMED_GUESSES)
    return clock(device) - start


def _untuned_size(sizes: list[int], verify: list[float]) -> int:
    limit = UNTUNED_COST_LIMIT * verify[0]
    return max(size for size, cost in zip(sizes, verify, strict=True) if size <= UNTUNED_MIN_SIZE or cost <= limit)
