"""One best-first tree builder for every drafter and every mix of them, as in EAGLE-2's dynamic draft tree.

A node's score is the product of the guessed probabilities along its path, so the scores of a tree add up to the
number of tokens that it is expected to yield. Level by level, the builder asks the drafters for the children of the
newest nodes, and keeps the best nodes seen so far. The trees of a batch grow together: they share each pass of a
drafter, and their nodes compete for the places of one `Budget`.
"""

import heapq
from collections.abc import Sequence
from operator import attrgetter

from draftsmith.decode.budget import Budget
from draftsmith.decode.tree import MAX_BRANCHES, Drafter, Guesses, Node, RankPath, TreeLimits

# The share of its parent's score that a good child keeps. A node stays a leaf if even such a child would be dropped.
GOOD_CHILD_SHARE = 0.8
# The share that the best child keeps on average, which tells what one more level would add.
AVERAGE_CHILD_SHARE = 0.55
# A fixed tree is shaped for a drafter whose first guess is right this often, and whose nth is n squared times less so.
FIRST_GUESS_PROBABILITY = 0.5

Paths = frozenset[RankPath]
Candidate = tuple[float, int, str]  # a probability, its token, and the name of the drafter that is credited with it


class TreeBuilder:
    """One sequence's tree while it grows: the likeliest nodes after `root`, or with `paths` those at these ranks."""

    def __init__(
        self,
        root: int,
        drafters: Sequence[Drafter],
        limits: TreeLimits,
        paths: Paths | None = None,
        step_price: float = 1.0,
    ) -> None:
        """`step_price` is the score that repays the time of one plain step."""
        self.drafters = drafters
        self.limits = limits
        self.paths = paths
        self.step_price = step_price
        self.nodes = [Node(root)]  # best first, which puts parents before their children
        self.frontier = self.nodes if limits.size > 1 else []
        self.entry_score = 0.0  # what a new node must beat
        self.draft_steps = 0.0  # its share of the drafters' time

    def goes_on(self, level: int) -> bool:
        """Whether it has nodes to expand, and drafters that reach so far."""
        self.drafters = [drafter for drafter in self.drafters if drafter.depth > level]
        return bool(self.frontier and self.drafters) and level < self.limits.depth

    def runs_a_network(self, level: int) -> bool:
        if level == 0:
            return not all(drafter.free for drafter in self.drafters)
        return any(drafter.stepwise for drafter in self.drafters)

    def expected_gain(self) -> float:
        """What the frontier's best children would add, in plain steps."""
        gains = [node.score * AVERAGE_CHILD_SHARE - self.entry_score for node in self.frontier]
        return sum(gain for gain in gains if gain > 0) / self.step_price

    def add(self, answers: list[tuple[Drafter, list[Guesses]]], count: int) -> None:
        """Keep the best of the nodes so far and the frontier's children, given each drafter's guesses for those."""
        is_full = len(self.nodes) == self.limits.size
        score_to_beat = self.nodes[-1].score if is_full else 0.0
        children = []
        for row, node in enumerate(self.frontier):
            offers = [(drafter, guesses[row]) for drafter, guesses in answers if guesses[row]]
            for rank, (probability, token, source) in enumerate(_mix(node, offers)[:count]):
                score = node.score * min(probability, 1.0)
                ranks = (*node.ranks, rank)
                wanted = score > score_to_beat if self.paths is None else ranks in self.paths
                if wanted:
                    children.append(Node(token, node, score, source, ranks))
        # The sort is stable, so a child that ties with its parent stays behind it.
        self.nodes = sorted(self.nodes + children, key=attrgetter("score"), reverse=True)[: self.limits.size]

    def advance(self, level: int, entry_price: float) -> None:
        """Go on from the new nodes whose children could be kept. A place in the batch costs `entry_price` steps."""
        is_full = len(self.nodes) == self.limits.size
        self.entry_score = self.nodes[-1].score if is_full else entry_price * self.step_price
        newest = [node for node in self.nodes if node.depth > level]
        if self.paths is None:
            self.frontier = [node for node in newest if node.score * GOOD_CHILD_SHARE > self.entry_score]
        else:
            self.frontier = [node for node in newest if (*node.ranks, 0) in self.paths]

    def worths(self) -> list[float]:
        """The time that each draft is expected to save, in plain steps. The root is no draft."""
        return [node.score / self.step_price for node in self.nodes[1:]]


def grow(root: int, drafters: Sequence[Drafter], limits: TreeLimits) -> list[Node]:
    """One tree, whatever it costs."""
    builder = TreeBuilder(root, drafters, limits)
    grow_together([builder])
    return builder.nodes


def grow_together(builders: list[TreeBuilder], budget: Budget | None = None) -> None:
    """Grow trees of one size and shape.

    With a `budget`, they keep only the nodes that are worth their time, and levels that are not worth a pass of a
    network are left to the free drafters.
    """
    growing = builders
    level = 0
    while True:
        # 1. Choose the trees and drafters that go on.
        growing = [builder for builder in growing if builder.goes_on(level)]
        if budget:
            _pay_for_level(growing, level, budget)
            growing = [builder for builder in growing if builder.drafters]
        if not growing:
            break

        # 2. Draft the children of every frontier.
        _expand(growing, _guesses_per_node(growing[0], budget))

        # 3. Keep the nodes that the batch can afford, and go on from the newest.
        entry_price = 0.0
        if budget:
            counts, entry_price = budget.affordable([builder.worths() for builder in builders])
            _keep_drafts(builders, counts)
        for builder in growing:
            builder.advance(level, entry_price)
        level += 1
    if budget:
        _keep_drafts(builders, budget.most_profitable([builder.worths() for builder in builders]))


def _keep_drafts(builders: list[TreeBuilder], counts: list[int]) -> None:
    for builder, count in zip(builders, counts, strict=True):
        builder.nodes = builder.nodes[: 1 + count]


def _guesses_per_node(builder: TreeBuilder, budget: Budget | None) -> int:
    if builder.paths is not None:
        return 1 + max(max(path, default=0) for path in builder.paths)
    count = min(builder.limits.branches, builder.limits.size - 1)
    return min(count, budget.most_siblings) if budget else count


def _pay_for_level(builders: list[TreeBuilder], level: int, budget: Budget) -> None:
    """Charge the trees that use a network at this level. Below the root, only those that should gain by it do."""
    users = [builder for builder in builders if builder.runs_a_network(level)]
    paying = users
    if level > 0 and budget.draft_pass:
        gains = {builder: builder.expected_gain() - budget.draft_row * len(builder.frontier) for builder in users}
        paying = [builder for builder in users if gains[builder] > 0]
        if sum(gains[builder] for builder in paying) < budget.draft_pass:
            paying = []
    for builder in users:
        if builder in paying:
            builder.draft_steps += budget.draft_pass / len(paying) + budget.draft_row * len(builder.frontier)
        else:
            builder.drafters = [drafter for drafter in builder.drafters if drafter.free]


def _expand(builders: list[TreeBuilder], count: int) -> None:
    """Ask each kind of drafter once, for all the trees that use it."""
    by_name: dict[str, list[tuple[Drafter, list[Node]]]] = {}
    for builder in builders:
        for drafter in builder.drafters:
            by_name.setdefault(drafter.name, []).append((drafter, builder.frontier))
    guesses: dict[Drafter, list[Guesses]] = {}
    for requests in by_name.values():
        drafters = [drafter for drafter, _ in requests]
        answers = drafters[0].expand_all(drafters, [nodes for _, nodes in requests], count)
        guesses.update(zip(drafters, answers, strict=True))
    for builder in builders:
        builder.add([(drafter, guesses[drafter]) for drafter in builder.drafters], count)


def _mix(node: Node, offers: list[tuple[Drafter, Guesses]]) -> list[Candidate]:
    """A mixture of the drafters' guesses, best first. Each token is credited to the drafter that gave it most."""
    if len(offers) == 1:
        drafter, guesses = offers[0]
        weight = drafter.mixture_weight(node) or 1.0
        return [(probability * weight, token, drafter.name) for token, probability in guesses]

    claimed = [drafter.mixture_weight(node) for drafter, _ in offers]
    even_share = (1 - sum(claimed)) / max(1, claimed.count(0.0))
    totals: dict[int, float] = {}
    largest_part: dict[int, tuple[float, str]] = {}
    for (drafter, guesses), claim in zip(offers, claimed, strict=True):
        weight = claim or even_share
        for token, probability in guesses:
            part = probability * weight
            totals[token] = totals.get(token, 0.0) + part
            largest_part[token] = max(largest_part.get(token, (0.0, "")), (part, drafter.name))
    candidates = [(total, token, largest_part[token][1]) for token, total in totals.items()]
    return sorted(candidates, reverse=True)


def standard_paths(size: int, depth: int) -> Paths:
    """The shape of a fixed tree: the `size` likeliest rank paths of a typical drafter."""
    paths: list[RankPath] = []
    # A min-heap, so scores are negated.
    waiting: list[tuple[float, RankPath]] = [(-1.0, ())]
    while waiting and len(paths) < size:
        negated_score, path = heapq.heappop(waiting)
        paths.append(path)
        if len(path) == depth:
            continue
        for rank in range(MAX_BRANCHES):
            child_score = negated_score * FIRST_GUESS_PROBABILITY / (rank + 1) ** 2
            heapq.heappush(waiting, (child_score, (*path, rank)))
    return frozenset(paths)
