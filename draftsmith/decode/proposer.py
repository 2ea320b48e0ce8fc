"""The drafters of one sequence, and the trees that they grow together."""

from typing import NamedTuple

from torch import Tensor

from draftsmith.decode.acceptance import RULES
from draftsmith.decode.config import TreeConfig
from draftsmith.decode.costs import Costs
from draftsmith.decode.grow import MAX_BRANCHES, Paths, grow, standard_paths
from draftsmith.decode.pacing import Pacer
from draftsmith.decode.sampling import Sampler
from draftsmith.decode.tree import Drafter, Tree, TreeLimits

# The depth of a fixed tree, when neither the settings nor a head give one.
DEFAULT_FIXED_DEPTH = 8


class Proposal(NamedTuple):
    """One round's tree, with what the pacer needs in order to judge the round afterwards."""

    tree: Tree
    draft_passes: int = 0
    expected_accepted: float = 0.0


def taps_of(drafters: list[Drafter]) -> tuple[int, ...]:
    """The hidden states that the target must hand over. Only a head asks for any, and there is at most one."""
    return next((drafter.taps for drafter in drafters if drafter.taps), ())


class TreeProposer:
    """Proposes a tree for each round of one sequence."""

    def __init__(
        self, drafters: list[Drafter], tree: TreeConfig, costs: Costs | None = None, chains: bool = False
    ) -> None:
        """With `costs`, the size of each tree is paced by them. `chains` is for targets that can verify no more."""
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
        self.pacer: Pacer | None = None

    def start(self, cached_length: int) -> None:
        """Begin a generation whose first `cached_length` tokens the drafters have seen. Pacing starts afresh."""
        self.pacer = Pacer(self.costs) if self.costs else None
        for drafter in self.drafters:
            drafter.rewind(cached_length)

    def observe(self, tokens: list[int], features: Tensor) -> None:
        for drafter in self.drafters:
            drafter.observe(tokens, features)

    def catch_up(self) -> None:
        for drafter in self.drafters:
            drafter.catch_up()

    def propose(self, root: int, room: int, sampler: Sampler) -> Proposal:
        """A tree of depth at most `room`."""
        depth = min(room, self.max_depth)
        if sampler.sample:
            sampled = self.rule.sample_draft(self.drafters, min(depth, self.size - 1), sampler)
            if sampled is not None:
                return Proposal(sampled)

        drafters = self.drafters
        if self.pacer and self.pacer.backoff.paused:
            drafters = [drafter for drafter in drafters if drafter.free]
        if not drafters:
            return Proposal(Tree.root_only(root))

        limits = TreeLimits(self.size, self.branches, depth)
        if self.pacer is None:
            growth = grow(root, drafters, limits, self.paths)
            return Proposal(Tree.of(growth.nodes), growth.draft_passes)
        prices = self.pacer.prices(stepwise=any(drafter.stepwise for drafter in drafters))
        growth = grow(root, drafters, limits, prices=prices)
        nodes, expected_accepted = self.pacer.trim(growth.nodes)
        return Proposal(Tree.of(nodes), growth.draft_passes, expected_accepted)

    def record(self, proposal: Proposal, tokens: int) -> None:
        """Tell the pacer how many tokens the proposal yielded."""
        if self.pacer:
            self.pacer.record(len(proposal.tree.tokens), proposal.draft_passes, proposal.expected_accepted, tokens)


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
