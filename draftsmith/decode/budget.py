"""One budget of nodes for a whole batch, from measured costs.

Time is counted in plain steps: 1 is what a token costs without drafts at this load, so a pass over n sequences is n
steps. A draft's worth is the time that it is expected to save. All drafts of the batch are ranked by it, and the
k-th is verified if it is worth the k-th place. Under load a place costs nearly a whole step, so drafting fades.
"""

import itertools
import math

import numpy as np

from draftsmith.decode.costs import BatchCosts

#: For each tree, the worth of each draft, best first.
Worths = list[list[float]]
#: No pass verifies more drafts than this, unless one tree has more.
MOST_DRAFTS = 512


class Budget:
    """The prices of one round, in which `sequences` decode and `prompt_rows` tokens of prompts are read."""

    def __init__(self, costs: BatchCosts, sequences: int, prompt_rows: int, tree_size: int) -> None:
        verifying = costs.rows.verifying
        step = (verifying(sequences) + (sequences - 1) * costs.sequence) / sequences  # in seconds
        places = max(tree_size - 1, min(MOST_DRAFTS, sequences * (tree_size - 1)))
        rows = sequences + prompt_rows
        self.sequences = sequences
        self.pads_trees = costs.pads_trees and sequences > 1
        #: Entry n is the time that n drafts add to the pass.
        self.verify_steps = [(verifying(rows + drafts) - verifying(rows)) / step for drafts in range(places + 1)]
        self.place_prices = _marginal_steps(self.verify_steps)
        #: A level of drafting costs this, and `draft_row` for each node that is expanded.
        self.draft_pass = costs.rows.level / step
        self.draft_row = costs.draft_row / step

    @property
    def most_siblings(self) -> int:
        """How many guesses for one node could be worth a place. The k-th has a probability of 1 / k at most."""
        cheapest = min(self.place_prices, default=0.0)
        if self.sequences == 1 or cheapest <= 0:
            return MOST_DRAFTS
        return math.ceil(1 / cheapest)

    @property
    def pays_for_networks(self) -> bool:
        """Whether a batch gains by a drafter that costs time. One sequence alone is left to its pacer.

        A first guess is about as likely to have one probability as another, and is verified only if that exceeds the
        price of its place. So on average it saves (1 - price)^2 / 2.
        """
        if self.sequences == 1 or not self.place_prices:
            return True
        price = min(1.0, *self.place_prices[: self.sequences])
        return (1 - price) ** 2 / 2 >= self.draft_row + self.draft_pass / self.sequences

    def affordable(self, worths: Worths) -> tuple[list[int], float]:
        """How many drafts of each tree are worth their places, and what a further draft must be worth to get in."""
        ranked = _ranked(worths)
        kept = 0
        for (worth, _), price in zip(ranked, self.place_prices, strict=False):
            if worth < price:
                break
            kept += 1
        # It may take the next place, or displace the worst that was kept.
        next_price = self.place_prices[kept] if kept < len(self.place_prices) else math.inf
        worst = ranked[kept - 1][0] if kept else math.inf
        return _counts(ranked[:kept], len(worths)), min(next_price, worst)

    def most_profitable(self, worths: Worths) -> list[int]:
        """How many drafts of each tree to verify, for the most time saved."""
        if self.pads_trees:
            sizes = range(max(map(len, worths)) + 1)
            choices = [[min(size, len(tree)) for tree in worths] for size in sizes]
            return max(choices, key=lambda counts: self._profit(worths, counts))
        ranked = _ranked(worths)
        saved = itertools.accumulate((worth for worth, _ in ranked), initial=0.0)
        profits = [gain - steps for gain, steps in zip(saved, self.verify_steps, strict=False)]
        return _counts(ranked[: profits.index(max(profits))], len(worths))

    def steps_for(self, counts: list[int]) -> float:
        """The time that so many drafts in each tree add to the pass."""
        drafts = self.sequences * max(counts) if self.pads_trees else sum(counts)
        return self.verify_steps[drafts] if drafts < len(self.verify_steps) else math.inf

    def _profit(self, worths: Worths, counts: list[int]) -> float:
        saved = sum(sum(tree[:count]) for tree, count in zip(worths, counts, strict=True))
        return saved - self.steps_for(counts)


def _ranked(worths: Worths) -> list[tuple[float, int]]:
    """Every draft's worth with the index of its tree, best first."""
    return sorted(((worth, tree) for tree, drafts in enumerate(worths) for worth in drafts), reverse=True)


def _counts(drafts: list[tuple[float, int]], trees: int) -> list[int]:
    counts = [0] * trees
    for _, tree in drafts:
        counts[tree] += 1
    return counts


def _marginal_steps(verify_steps: list[float]) -> list[float]:
    """The time that each place adds to the pass.

    Costs rise unevenly. A steep rise may be worth taking if cheap places follow it, so each place is charged the
    lowest average cost of any run of places that starts there.
    """
    steps = np.array(verify_steps)
    marginal = []
    for place in range(1, len(steps)):
        run_costs = steps[place:] - steps[place - 1]
        run_lengths = np.arange(1, len(run_costs) + 1)
        marginal.append(float((run_costs / run_lengths).min()))
    return marginal
