"""One best-first tree builder for every drafter and every mix of them, as in EAGLE-2's dynamic draft tree.

A node's score is the product of the guessed probabilities along its path, so the scores of a tree add up to the
number of tokens that it is expected to yield. Level by level, the builder asks the drafters for the children of the
newest nodes, and keeps the best nodes seen so far.
"""

import heapq
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from draftsmith.decode.tree import Drafter, Guesses, Node, RankPath, TreeLimits

MAX_BRANCHES = 10
# The share of its parent's score that a good child keeps. A node stays a leaf if even such a child would be dropped.
GOOD_CHILD_SHARE = 0.8
# The share that the best child keeps on average, which tells what one more level would add.
AVERAGE_CHILD_SHARE = 0.55
# A fixed tree is shaped for a drafter whose first guess is right this often, and whose nth is n squared times less so.
FIRST_GUESS_PROBABILITY = 0.5

Paths = frozenset[RankPath]
Candidate = tuple[float, int, str]  # a probability, its token, and the name of the drafter that is credited with it


class Prices(NamedTuple):
    """The least score that repays the time of verifying and of drafting."""

    nodes: list[float]  # for verifying each place in the tree, best node first
    level: float  # for one more pass of a stepwise drafter

    def affordable(self, nodes: list[Node]) -> int:
        """How many of `nodes`, from the first on, are worth their places."""
        for place, node in enumerate(nodes):
            if node.score < self.nodes[place]:
                return place
        return len(nodes)

    def entry_score(self, kept: list[Node]) -> float:
        """What a new node must beat: the price of the next place, or the worst kept node, which it would displace."""
        worst = kept[-1].score
        if len(kept) == len(self.nodes):
            return worst
        return min(self.nodes[len(kept)], worst)


class Growth(NamedTuple):
    """A grown tree, and what drafting it took."""

    nodes: list[Node]  # best first, which puts parents before their children
    draft_passes: int  # the levels at which a network ran


def grow(
    root: int, drafters: Sequence[Drafter], limits: TreeLimits, paths: Paths | None = None, prices: Prices | None = None
) -> Growth:
    """The likeliest nodes after `root`.

    With `paths`, the nodes at those ranks instead. With `prices`, only nodes that are worth their time, and levels
    that are not worth a pass of a network are left to the free drafters.
    """
    kept = [Node(root)]
    if limits.size == 1:
        return Growth(kept, draft_passes=0)
    prices = prices or Prices(nodes=[0.0] * limits.size, level=0.0)
    count = _guesses_per_node(limits, paths)
    frontier = kept
    draft_passes = 0

    for level in range(limits.depth):
        # 1. Choose the drafters that go on.
        if level > 0 and not _level_repays(frontier, kept, prices):
            drafters = [drafter for drafter in drafters if drafter.free]
        drafters = [drafter for drafter in drafters if drafter.depth > level]
        if not drafters:
            break
        if _runs_a_network(drafters, level):
            draft_passes += 1

        # 2. Draft the children of the frontier.
        is_full = len(kept) == limits.size
        score_to_beat = kept[-1].score if is_full else 0.0
        children = _draft_children(frontier, drafters, count, paths, score_to_beat)

        # 3. Keep the best nodes. The sort is stable, so a child that ties with its parent stays behind it.
        kept = sorted(kept + children, key=attrgetter("score"), reverse=True)[: limits.size]
        del kept[prices.affordable(kept) :]

        # 4. Go on from the new nodes whose children could be kept.
        newest = [node for node in kept if node.depth > level]
        if paths is None:
            entry_score = prices.entry_score(kept)
            frontier = [node for node in newest if node.score * GOOD_CHILD_SHARE > entry_score]
        else:
            frontier = [node for node in newest if (*node.ranks, 0) in paths]
        if not frontier:
            break
    return Growth(kept, draft_passes)


def _guesses_per_node(limits: TreeLimits, paths: Paths | None) -> int:
    if paths is None:
        return min(limits.branches, limits.size - 1)
    return 1 + max(max(path, default=0) for path in paths)


def _level_repays(frontier: list[Node], kept: list[Node], prices: Prices) -> bool:
    """Whether the frontier's best children are expected to add as much score as a drafting pass costs."""
    if not prices.level:
        return True
    entry_score = prices.entry_score(kept)
    gains = [node.score * AVERAGE_CHILD_SHARE - entry_score for node in frontier]
    return sum(gain for gain in gains if gain > 0) >= prices.level


def _runs_a_network(drafters: Sequence[Drafter], level: int) -> bool:
    if level == 0:
        return not all(drafter.free for drafter in drafters)
    return any(drafter.stepwise for drafter in drafters)


def _draft_children(
    frontier: list[Node], drafters: Sequence[Drafter], count: int, paths: Paths | None, score_to_beat: float
) -> list[Node]:
    """The children that lie on `paths`, or without paths those that score above `score_to_beat`."""
    answers = [(drafter, drafter.expand(frontier, count)) for drafter in drafters]
    children = []
    for row, node in enumerate(frontier):
        offers = [(drafter, guesses[row]) for drafter, guesses in answers if guesses[row]]
        for rank, (probability, token, source) in enumerate(_mix(node, offers)[:count]):
            score = node.score * min(probability, 1.0)
            ranks = (*node.ranks, rank)
            wanted = score > score_to_beat if paths is None else ranks in paths
            if wanted:
                children.append(Node(token, node, score, source, ranks))
    return children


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
