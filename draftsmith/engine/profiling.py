"""Measure what verifying and drafting cost on this machine."""

import random
import statistics
from collections import abc
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from draftsmith.engine.engine import Engine
from draftsmith.engine.limits import Limits
from draftsmith.engine.sequence import Sampling, Sequence, Stop
from draftsmith.kernel import binding
from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.batch import ForwardBatch
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.costs import BatchCosts, Costs
from draftsmith.spec.drafters.base import DraftBatch, Drafter
from draftsmith.spec.proposer import Proposer
from draftsmith.target.target import Target
from draftsmith.timing import clock

# The tree sizes that are timed. A CPU runs out of arithmetic far sooner than an accelerator.
CPU_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24)
ACCELERATOR_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
# A batch has more rows than any tree. Beyond the last of these, the cost goes on rising as it did.
CPU_BATCH_ROWS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64)
ACCELERATOR_BATCH_ROWS = (1, 16, 32, 64, 128, 256, 512)
#: More rows are timed as several trees, as a cache with room for them in each sequence would take gigabytes.
LARGEST_TREE = 64
TIMED_SEQUENCES = 16
BATCH_REPEATS = 5
# Passes are timed after a context as long as a short chat. The CPU kernel decides at each depth whether to draft on,
# so there one depth is timed. torch drafts a whole tree.
CONTEXT_LENGTH = 256
CPU_TREE = TreeConfig(nodes=8, depth=1)
ACCELERATOR_TREE = TreeConfig(nodes=16)
# Timed tokens are drawn from this many first ids, which in most vocabularies are the frequent ones.
COMMON_TOKENS = 20_000
# Before any tuning, trees grow as large as this many plain steps can verify, and at least to this size.
UNTUNED_COST_LIMIT = 1.5
UNTUNED_MIN_SIZE = 4


def _timed_proposer(target: Target, drafters: list[Drafter], captures: bool = False) -> Proposer:
    tree = CPU_TREE if target.device.type == "cpu" and binding.library() else ACCELERATOR_TREE
    return Proposer(drafters, tree, chains=not target.backend.verifies_trees, captures=captures)


def timed_depths(target: Target, drafters: list[Drafter]) -> int:
    """How many depths the pass of drafting has that is timed."""
    return max(1, _timed_proposer(target, drafters).depths(drafters))


class Profiler:
    """An engine with sequences that have a short context, whose passes are timed and never committed."""

    def __init__(
        self, target: Target, drafters: list[Drafter], captures: bool, sequences: int, sizes: abc.Sequence[int]
    ) -> None:
        self.device = target.device
        self.drafters = drafters
        length = max(2, min(CONTEXT_LENGTH, target.spec.context // 2))
        # One repeated token would go to the same few experts, and make a large tree look cheap.
        self.varied_tokens = partial(random.Random(0).choices, range(min(target.spec.vocab_size, COMMON_TOKENS)))

        proposer = _timed_proposer(target, drafters, captures)
        # The caches get room for the largest tree that is timed, which is never drafted.
        proposer.lookahead = max(proposer.lookahead, min(max(sizes), LARGEST_TREE))
        room = length + proposer.lookahead + 4 * BLOCK_SIZE
        self.engine = Engine(target.backend, proposer, Limits(sequences, sequences * room))
        context = self.varied_tokens(k=length)
        # Without shared prefixes, prefilling the whole context for each would take too long.
        others = context if self.engine.runner.cache.shares_blocks else context[:2]
        for prompt in (context, *[others] * (sequences - 1)):
            self.engine.add(Sequence(prompt, Sampling(), Stop(self.engine.limits.tokens)))
        depth, proposer.shape = proposer.shape.depth, proposer.shape._replace(depth=0)  # Nothing is drafted yet.
        while self.engine.scheduler.waiting or not all(one.decoding for one in self.engine.scheduler.running):
            self.engine.step()
        proposer.shape = proposer.shape._replace(depth=depth)
        self.layout = self.engine.scheduler.schedule().layout
        #: Those that fit in the model's context.
        left = max(1, target.spec.context - self.layout.starts.max())
        self.sizes = [size for size in sizes if min(size, LARGEST_TREE) <= left]

    def verify(self, sequences: int, size: int) -> float:
        """It verifies chains, which every target can, and which cost what trees of their size do."""
        sizes = np.full(sequences, size)
        layout = replace(self.layout.select(slice(sequences)), counts=sizes, logit_counts=sizes, tree_sizes=sizes)
        tokens = torch.tensor(self.varied_tokens(k=sequences * size))
        batch = ForwardBatch(layout, tokens, torch.arange(-1, size - 1).repeat(sequences, 1))
        start = clock(self.device)
        self.engine.runner.run(batch)
        return clock(self.device) - start

    def draft(self, sequences: int, without: str | None = None) -> float:
        proposer = self.engine.proposer
        proposer.drafters = [drafter for drafter in self.drafters if drafter.name != without]
        layout = self.layout.select(slice(sequences))
        batch = DraftBatch(layout.indices, layout.block_tables, layout.starts)
        start = clock(self.device)
        proposer.propose(batch, max_depths=np.full(sequences, proposer.shape.depth))
        return clock(self.device) - start


@torch.inference_mode()
def measure_costs(target: Target, drafters: list[Drafter], captures: bool, repeats: int) -> Costs:
    """The costs of one sequence."""
    profiler = Profiler(target, drafters, captures, 1, CPU_SIZES if target.device.type == "cpu" else ACCELERATOR_SIZES)
    timers = [partial(profiler.verify, 1, size) for size in profiler.sizes]
    if not {"head", "model"} <= {drafter.name for drafter in drafters}:
        *verify, level = _medians([*timers, partial(profiler.draft, 1)], repeats)
        return _as_costs(profiler.sizes, verify, level)

    timers += [partial(profiler.draft, 1, without=other) for other in ("model", "head")]
    *verify, head_level, model_level = _medians(timers, repeats)
    costs = _as_costs(profiler.sizes, verify, head_level + model_level)
    costs.model_share = model_level / costs.level
    return costs


@torch.inference_mode()
def measure_batch_costs(target: Target, drafters: list[Drafter], captures: bool) -> BatchCosts:
    many = TIMED_SEQUENCES
    all_rows = CPU_BATCH_ROWS if target.device.type == "cpu" else ACCELERATOR_BATCH_ROWS
    profiler = Profiler(target, drafters, captures, many, all_rows)
    timers = [partial(profiler.verify, -(-rows // LARGEST_TREE), min(rows, LARGEST_TREE)) for rows in profiler.sizes]
    timers += [partial(profiler.verify, many, 1), partial(profiler.draft, 1), partial(profiler.draft, many)]
    *verify, batch_step, level, batch_level = _medians(timers, BATCH_REPEATS)

    draft_row = max(0.0, batch_level - level) / (many - 1)
    rows = _as_costs(profiler.sizes, verify, level=max(0.0, level - draft_row))
    sequence = max(0.0, batch_step - rows.verifying(many)) / (many - 1)
    return BatchCosts(rows, sequence, draft_row, target.backend.pads_trees, timed_depths(target, drafters))


def _medians(timers: abc.Sequence[abc.Callable[[], float]], repeats: int) -> list[float]:
    """Runs are interleaved, so that a change in the machine's speed hits all alike."""
    samples = [[timer() for timer in timers] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def _as_costs(sizes: list[int], medians: list[float], level: float) -> Costs:
    # Noise must not make a larger tree look cheaper.
    verify = np.maximum.accumulate(medians).tolist()
    limit = UNTUNED_COST_LIMIT * verify[0]
    nodes = max(size for size, cost in zip(sizes, verify, strict=True) if size <= UNTUNED_MIN_SIZE or cost <= limit)
    return Costs(sizes, verify, level, nodes)
