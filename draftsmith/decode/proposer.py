"""The drafters of one sequence, and the shape of the trees that they grow together."""

from torch import Tensor

from draftsmith.decode.config import TreeConfig
from draftsmith.decode.drafters.model import ModelDrafter
from draftsmith.decode.grow import MAX_BRANCHES, grow, standard_paths
from draftsmith.decode.pacing import Costs, Pacer
from draftsmith.decode.sampling import Sampler
from draftsmith.decode.tree import Drafter, Tree


class TreeProposer:
    def __init__(
        self, drafters: list[Drafter], tree: TreeConfig, costs: Costs | None = None, chains: bool = False
    ) -> None:
        """With `costs`, the size of each tree is paced by them. `chains` is for targets that can verify no more."""
        self.drafters, self.config, self.costs = drafters, tree, costs
        self.taps = next((drafter.taps for drafter in drafters if drafter.taps), ())
        self.size = costs.nodes if costs else tree.nodes if isinstance(tree.nodes, int) else 1
        self.chains, self.paths = chains or tree.kind == "chain", None
        if tree.paths and not self.chains:
            self.paths = frozenset({(), *map(tuple, tree.paths)})
            self.size = len(self.paths)
        elif tree.kind == "fixed" and not self.chains:
            reach = [drafter.depth for drafter in drafters if not drafter.free and drafter.depth]
            self.paths = standard_paths(self.size, tree.depth or max(reach, default=8))
        self.branches = 1 if self.chains else MAX_BRANCHES
        self.pacer: Pacer | None = None
        self.levels = 0

    def rewind(self, length: int) -> None:
        self.pacer = Pacer(self.costs) if self.costs and self.paths is None else None
        for drafter in self.drafters:
            drafter.rewind(length)
            if self.paths is None:
                drafter.plan(self.size, self.branches, self.config.depth or self.size)

    def observe(self, tokens: list[int], features: Tensor) -> None:
        for drafter in self.drafters:
            drafter.observe(tokens, features)

    def catch_up(self) -> None:
        for drafter in self.drafters:
            drafter.catch_up()

    def propose(self, root: int, room: int, sampler: Sampler) -> Tree:
        """A tree of depth at most `room`."""
        depth, pacer, drafters = min(room, self.config.depth or room), self.pacer, self.drafters
        if self.config.rule == "rejection" and sampler.sample:
            assert isinstance(drafters[0], ModelDrafter)
            self.pacer = None
            return drafters[0].sample_chain(min(depth, self.size - 1), sampler)
        if pacer and pacer.paused:
            drafters = [drafter for drafter in drafters if drafter.free]
        if not drafters:
            self.levels = 0
            return Tree([root], [-1], ["target"])
        stepwise = {drafter.name for drafter in drafters if not drafter.free and not drafter.one_pass}
        prices = pacer.prices(bool(stepwise)) if pacer else None
        nodes = grow(root, drafters, self.size, depth, self.branches, self.paths, prices)
        passes = [node.depth + 1 for node in nodes if stepwise & node.notes.keys()]
        self.levels = max(passes, default=int(any(drafter.one_pass for drafter in drafters)))
        return Tree.of(pacer.trim(nodes) if pacer else nodes)

    def record(self, tree: Tree, tokens: int) -> None:
        if self.pacer:
            self.pacer.record(len(tree.tokens), self.levels, tokens)
