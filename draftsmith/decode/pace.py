"""How much to draft: from measured costs, and from how well drafts have lately done."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch

from draftsmith.decode.grow import MAX_BRANCHES
from draftsmith.decode.tree import Drafter, Node
from draftsmith.target.target import Target

CPU_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24)
ACCELERATOR_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
LONGEST_PAUSE = 64


def clock(device: torch.device | None = None) -> float:
    """The time, once the device has finished its work."""
    if device is not None and device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@dataclass
class Costs:
    """Seconds to verify trees of `sizes` nodes, and to draft one level. `nodes` is the size to grow."""

    sizes: list[int]
    verify: list[float]
    level: float
    nodes: int

    def verifying(self, size: int) -> float:
        return float(np.interp(size, self.sizes, self.verify))


@torch.inference_mode()
def measure_costs(target: Target, drafters: list[Drafter], taps: tuple[int, ...], repeats: int = 5) -> Costs:
    """Interleaved medians, with a context of the length of a short chat."""
    sizes = list(CPU_SIZES if target.device.type == "cpu" else ACCELERATOR_SIZES)
    context = [index % target.spec.vocab_size for index in range(max(2, min(256, target.spec.context // 2)))]
    sizes = [size for size in sizes if len(context) + size <= target.spec.context] or [1]
    session = target.session(taps)
    features = session.prefill(context).features
    for drafter in drafters:
        drafter.plan(16, MAX_BRANCHES, 16)
        drafter.rewind(0)
        drafter.observe([*context, 0], features)
        drafter.catch_up()
    samples: dict[int, list[float]] = {size: [] for size in [0, *sizes]}
    for _ in range(repeats):
        for size in sizes:
            start = clock(target.device)
            session.verify([0] * size, list(range(-1, size - 1)))
            session.keep([])
            samples[size].append(clock(target.device) - start)
        start = clock(target.device)
        for drafter in drafters:
            # As in a round, the drafter first takes in a new position.
            drafter.rewind(len(context) - 1)
            drafter.observe([*context, 0], features[-1:])
            drafter.expand([Node(0)], 4)
        samples[0].append(clock(target.device) - start)
    for drafter in drafters:
        drafter.rewind(0)
    verify = np.maximum.accumulate([statistics.median(samples[size]) for size in sizes]).tolist()
    # Before any tuning, grow the largest tree that costs at most half as much again as a plain step.
    nodes = max(size for size, cost in zip(sizes, verify, strict=True) if size <= 4 or cost <= 1.5 * verify[0])
    return Costs(sizes, verify, statistics.median(samples[0]), nodes)


class Pacer:
    """Trims each tree to the size that yields most tokens a second, and pauses drafting while it does not pay.

    It reads no clock, so the same costs and text give the same trees.
    """

    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.verifying = [costs.verifying(size) for size in range(costs.nodes + 1)]
        self.hoped = self.gained = 2.0  # fading sums of drafted tokens expected, and accepted
        self.balance, self.paused, self.next_pause = 2.0, 0, 4
        self.last_hope = 0.0

    @property
    def least_level(self) -> float:
        """A level adds about half its parents' scores, and must outearn its share of a round of two tokens."""
        return 3 * self.costs.level / self.verifying[1] * self.hoped / max(self.gained, 1e-3)

    def trim(self, nodes: list[Node], levels: int) -> list[Node]:
        realism, drafting = min(1.5, self.gained / self.hoped), self.costs.level * levels
        hopes = np.cumsum([node.score for node in nodes]) - 1
        size = 1 + int(np.argmax((1 + realism * hopes) / (drafting + np.array(self.verifying[1 : len(nodes) + 1]))))
        self.last_hope = float(hopes[size - 1])
        return nodes[:size]

    def record(self, size: int, levels: int, tokens: int) -> None:
        self.hoped, self.gained = 0.95 * self.hoped + self.last_hope + 0.01, 0.95 * self.gained + tokens - 1 + 0.01
        if self.paused:
            self.paused -= 1
            return
        # The balance counts plain steps saved. Credit is capped, so that a long good run cannot hide a bad one.
        spent = (self.verifying[size] + levels * self.costs.level) / self.verifying[1]
        self.balance = min(4.0, self.balance + tokens - spent)
        if self.balance >= 2:
            self.next_pause = 4
        elif self.balance < 0:
            self.balance, self.paused, self.next_pause = 0.3, self.next_pause, min(LONGEST_PAUSE, 2 * self.next_pause)
