"""The trees of a batch, and the drafters that each sequence grows them with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftsmith.decode.acceptance import RULES
from draftsmith.decode.budget import Budget
from draftsmith.decode.config import TreeConfig
from draftsmith.decode.costs import BatchCosts, Costs
from draftsmith.decode.grow import Paths, TreeBuilder, grow_together, standard_paths
from draftsmith.decode.pacing import Pacer
from draftsmith.decode.sampling import Sampler
from draftsmith.decode.tree import MAX_BRANCHES, Drafter, Tree, TreeLimits

# The rows of prompts in a pass are rounded to a multiple of this, so that few budgets are ever worked out.
PROMPT_ROW_STEP = 32
# The depth of a fixed tree, when neither the settings nor a head give one.
DEFAULT_FIXED_DEPTH = 8


class Proposal(NamedTuple):
    """One round's tree, with what the pacer needs in order to judge the round afterwards."""

    tree: Tree
    steps: float = 1.0
    expected_accepted: float = 0.0


def taps_of(drafters: list[Drafter]) -> tuple[int, ...]:
    """The hidden states that the target must hand over. Only a head asks for any, and there is at most one."""
    return next((drafter.taps for drafter in drafters if drafter.taps), ())


@dataclass
class Drafting:
    """One sequence's drafters, and how they have lately done."""

    drafters: list[Drafter]
    pacer: Pacer | None

    def fork(self, length: int) -> "Drafting":
        """For another sequence, which starts with the same `length` positions. Pacing starts afresh."""
        return Drafting([drafter.fork(length) for drafter in self.drafters], Pacer() if self.pacer else None)

    def observe(self, tokens: list[int], features: Tensor) -> None:
        for drafter in self.drafters:
            drafter.observe(tokens, features)

    def catch_up(self) -> None:
        for drafter in self.drafters:
            drafter.catch_up()

    def record(self, proposal: Proposal, tokens: int) -> None:
        """Tell the pacer how many tokens the proposal yielded."""
        if self.pacer:
            self.pacer.record(proposal.steps, proposal.expected_accepted, tokens)


class Wish(NamedTuple):
    """A sequence that wants a tree after `root`, of depth at most `room`."""

    drafting: Drafting
    root: int
    room: int
    sampler: Sampler


class TreeProposer:
    """Proposes the trees of each round."""

    def __init__(
        self,
        drafters: list[Drafter],
        tree: TreeConfig,
        costs: Costs | None = None,
        chains: bool = False,
        batch_costs: Callable[[], BatchCosts] | None = None,
    ) -> None:
        """Every sequence gets forks of `drafters`. `chains` is for targets that can verify no more.

        With `costs`, trees are paced by them, and in a batch by `batch_costs`, which is called when one first forms.
        """
        self.chains = chains or tree.kind == "chain"
        self.rule = RULES[tree.rule]
        self.taps = taps_of(drafters)
        self.size = _tree_size(tree, costs)
        self.branches = 1 if self.chains else MAX_BRANCHES
        self.paths = None if self.chains else _fixed_paths(tree, self.size, drafters)
        if tree.paths and self.paths:
            self.size = len(self.paths)
        self.max_depth = tree.depth or self.size

        if self.paths is None:
            limits = TreeLimits(self.size, self.branches, self.max_depth)
            self.drafters = [drafter.for_best_first(limits) for drafter in drafters]
            self.costs = costs
        else:
            # A fixed tree keeps its shape, so it is not paced.
            self.drafters = drafters
            self.costs = None
        self.batch_costs = batch_costs
        self._budgets: dict[tuple[int, int], Budget] = {}

    def new_drafting(self) -> Drafting:
        """For a sequence that has read nothing yet."""
        return Drafting(self.drafters, Pacer() if self.costs else None).fork(0)

    def propose(self, wishes: list[Wish], prompt_rows: int = 0) -> list[Proposal]:
        """A tree for each wish. The same pass also reads `prompt_rows` tokens of prompts."""
        if not self.drafters or not wishes:
            return [Proposal(Tree.root_only(wish.root)) for wish in wishes]
        sampled = [self._sampled_draft(wish) for wish in wishes]
        unsampled = [wish for wish, tree in zip(wishes, sampled, strict=True) if tree is None]
        builders = [self._builder(wish, len(wishes)) for wish in unsampled]
        grown = iter(self._grow(builders, len(wishes), prompt_rows) if builders else [])
        return [next(grown) if tree is None else Proposal(tree) for tree in sampled]

    def runs_networks(self, sequences: int) -> bool:
        """Whether a head or a draft model works while this many sequences decode. Under load they rest."""
        return self.costs is None or self._budget(self.costs, sequences, prompt_rows=0).pays_for_networks

    def _sampled_draft(self, wish: Wish) -> Tree | None:
        """A draft that the rule draws itself. It is not paced, so a seed gives the same text under any load."""
        if not wish.sampler.sample:
            return None
        depth = min(wish.room, self.max_depth, self.size - 1)
        return self.rule.sample_draft(wish.drafting.drafters, depth, wish.sampler)

    def _builder(self, wish: Wish, sequences: int) -> TreeBuilder:
        limits = TreeLimits(self.size, self.branches, min(wish.room, self.max_depth))
        drafters = wish.drafting.drafters
        pacer = wish.drafting.pacer
        if pacer is None:
            return TreeBuilder(wish.root, drafters, limits, self.paths)
        if pacer.backoff.paused or not self.runs_networks(sequences):
            drafters = [drafter for drafter in drafters if drafter.free]
        return TreeBuilder(wish.root, drafters, limits, step_price=pacer.step_price())

    def _grow(self, builders: list[TreeBuilder], sequences: int, prompt_rows: int) -> list[Proposal]:
        if self.costs is None:
            grow_together(builders)
            return [Proposal(Tree.of(builder.nodes)) for builder in builders]

        budget = self._budget(self.costs, sequences, prompt_rows + -prompt_rows % PROMPT_ROW_STEP)
        grow_together(builders, budget)
        drafts = [len(builder.nodes) - 1 for builder in builders]
        steps_per_draft = budget.steps_for(drafts) / max(1, sum(drafts))
        proposals = []
        for builder, count in zip(builders, drafts, strict=True):
            steps = 1 + count * steps_per_draft + builder.draft_steps
            expected_accepted = sum(node.score for node in builder.nodes[1:])
            proposals.append(Proposal(Tree.of(builder.nodes), steps, expected_accepted))
        return proposals

    def _budget(self, costs: Costs, sequences: int, prompt_rows: int) -> Budget:
        load = (sequences, prompt_rows)
        if load not in self._budgets:
            alone = load == (1, 0)
            measured = BatchCosts(costs) if alone or self.batch_costs is None else self.batch_costs()
            self._budgets[load] = Budget(measured, sequences, prompt_rows, tree_size=costs.nodes)
        return self._budgets[load]


def _tree_size(tree: TreeConfig, costs: Costs | None) -> int:
    if costs:
        return costs.nodes
    # `auto` has no costs only when there is nothing to draft with.
    return tree.nodes if isinstance(tree.nodes, int) else 1


def _fixed_paths(tree: TreeConfig, size: int, drafters: list[Drafter]) -> Paths | None:
    """The rank paths of a fixed tree, the root's included. None for a best-first tree."""
    if tree.paths:
        return frozenset({(), *map(tuple, tree.paths)})
    if tree.kind != "fixed":
        return None
    reaches = [drafter.depth for drafter in drafters if not drafter.free and drafter.depth]
    return standard_paths(size, tree.depth or max(reaches, default=DEFAULT_FIXED_DEPTH))
