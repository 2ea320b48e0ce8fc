"""How much to draft: from measured costs, and from how well drafts have lately done."""

import itertools
import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch

from draftsmith.decode.grow import MAX_BRANCHES, Prices
from draftsmith.decode.tree import Drafter, Node
from draftsmith.target.target import Target

CPU_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24)
ACCELERATOR_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
LONGEST_PAUSE = 64
DRY_ROUNDS, RETRIES = 8, 2  # rounds with no accepted draft before a pause, and between pauses
FADING = 0.97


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
    """Prices nodes and levels in the tokens that their time would otherwise earn, and pauses drafting when it loses.

    It reads no clock, so the same costs and text give the same trees.
    """

    def __init__(self, costs: Costs) -> None:
        # Times are counted in plain steps.
        verifying = np.array([costs.verifying(size) for size in range(1, costs.nodes + 1)]) / costs.verifying(1)
        self.verifying: list[float] = verifying.tolist()
        self.level = costs.level / costs.verifying(1)
        # A node may be worth a steep step in cost if cheap ones follow, so each gets the best average from there on.
        self.margins = [0.0] + [
            float(((verifying[place:] - verifying[place - 1]) / np.arange(1, costs.nodes - place + 1)).min())
            for place in range(1, costs.nodes)
        ]
        # Fading sums: of drafted tokens expected and accepted, and of all tokens and their time.
        self.hoped = self.gained = 6.0
        self.tokens, self.time = 12.0, 8.0
        self.balance, self.paused, self.next_pause = 2.0, 0, 4
        self.last_hope, self.patience = 0.0, DRY_ROUNDS

    @property
    def step_price(self) -> float:
        """The score that nodes must add to repay the time of one plain step."""
        return max(1.0, self.tokens / self.time) / min(1.5, self.gained / self.hoped)

    def prices(self, stepwise: bool) -> Prices:
        price = self.step_price
        return Prices([price * margin for margin in self.margins], price * self.level * stepwise)

    def trim(self, nodes: list[Node]) -> list[Node]:
        hopes, price = list(itertools.accumulate(node.score for node in nodes)), self.step_price
        last = max(range(len(nodes)), key=lambda place: hopes[place] - price * self.verifying[place])
        self.last_hope = hopes[last] - 1
        return nodes[: last + 1]

    def record(self, size: int, levels: int, tokens: int) -> None:
        spent = self.verifying[size - 1] + levels * self.level
        self.hoped, self.gained = FADING * self.hoped + self.last_hope + 0.03, FADING * self.gained + tokens - 1 + 0.03
        self.last_hope = 0.0
        self.tokens, self.time = FADING * self.tokens + tokens, FADING * self.time + spent
        if self.paused:
            self.paused -= 1
            return
        # The balance counts plain steps saved. Credit is capped, so that a long good run cannot hide a bad one.
        self.balance = min(4.0, self.balance + tokens - spent)
        # A head that offers nothing worth verifying drains the balance too slowly, so dry rounds are counted too.
        self.patience = DRY_ROUNDS if tokens > 1 else self.patience - 1
        if self.balance < 0 or not self.patience:
            self.paused, self.next_pause = self.next_pause, min(LONGEST_PAUSE, 2 * self.next_pause)
            self.balance, self.patience = max(0.3, self.balance), RETRIES
        elif self.balance >= 2 and tokens > 1:
            self.next_pause = 4
