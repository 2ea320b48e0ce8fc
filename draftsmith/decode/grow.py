"""One best-first tree builder for heads, small models, lookup and their merges."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from draftsmith.decode.tree import Drafter, Guesses, Node

MAX_BRANCHES = 10
# What a good child is likely to keep of its parent's score. Nodes whose children could not make the cut stay leaves.
CHILD_SHARE = 0.8
USUAL_SHARE = 0.55  # and what the best child keeps on average
Paths = frozenset[tuple[int, ...]]


class Prices(NamedTuple):
    """The least score that repays verifying each place in the tree, and drafting one more level with a network."""

    nodes: list[float]
    level: float

    def affordable(self, nodes: list[Node]) -> int:
        return next((place for place, node in enumerate(nodes) if node.score < self.nodes[place]), len(nodes))

    def gain(self, node: Node, kept: list[Node], share: float) -> float:
        """What a child with `share` of the node's score would add, beyond its price or the node that it displaces."""
        next_price = self.nodes[len(kept)] if len(kept) < len(self.nodes) else 1.0
        return node.score * share - min(next_price, kept[-1].score)


def standard_paths(nodes: int, depth: int) -> Paths:
    """A fixed tree: the likeliest rank paths, if first guesses are right half the time and later ones ever less."""
    paths: list[tuple[int, ...]] = []
    waiting: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
    while waiting and len(paths) < nodes:
        score, path = heapq.heappop(waiting)
        paths.append(path)
        for rank in range(MAX_BRANCHES if len(path) < depth else 0):
            heapq.heappush(waiting, (score * 0.5 / (rank + 1) ** 2, (*path, rank)))
    return frozenset(paths)


def _merge(node: Node, opinions: list[tuple[Drafter, Guesses]]) -> list[tuple[float, int, str]]:
    """A mixture of the drafters' guesses, best first. Each token is credited to the drafter that gave it most."""
    if len(opinions) == 1:
        drafter, guesses = opinions[0]
        weight = drafter.trust(node) or 1.0
        return [(chance * weight, token, drafter.name) for token, chance in guesses]
    trusts = [drafter.trust(node) for drafter, _ in opinions]
    rest = (1 - sum(trusts)) / max(1, trusts.count(0.0))
    totals: dict[int, float] = {}
    credit: dict[int, tuple[float, str]] = {}
    for (drafter, guesses), trust in zip(opinions, trusts, strict=True):
        for token, chance in guesses:
            share = chance * (trust or rest)
            totals[token] = totals.get(token, 0.0) + share
            credit[token] = max(credit.get(token, (0.0, "")), (share, drafter.name))
    return sorted(((total, token, credit[token][1]) for token, total in totals.items()), reverse=True)


def grow(
    root: int,
    drafters: Sequence[Drafter],
    size: int,
    depth: int,
    branches: int = MAX_BRANCHES,
    paths: Paths | None = None,
    prices: Prices | None = None,
) -> list[Node]:
    """The `size` likeliest nodes, best first, which puts parents before children.

    With `paths`, the nodes at those ranks. With `prices`, only those that are worth their time; levels that are not
    worth a pass of a network are left to the free drafters.
    """
    kept = frontier = [Node(root)]
    prices = prices or Prices([0.0] * size, 0.0)
    count = min(branches, size - 1) if paths is None else 1 + max(max(path, default=0) for path in paths)
    for level in range(depth if size > 1 else 0):
        if level and prices.level and sum(max(0, prices.gain(n, kept, USUAL_SHARE)) for n in frontier) < prices.level:
            drafters = [drafter for drafter in drafters if drafter.free]
        answers = [(drafter, drafter.expand(frontier, count)) for drafter in drafters if drafter.depth > level]
        floor = kept[-1].score if len(kept) == size else 0.0
        children = []
        for row, node in enumerate(frontier):
            opinions = [(drafter, guesses[row]) for drafter, guesses in answers if guesses[row]]
            for rank, (chance, token, source) in enumerate(_merge(node, opinions)[:count]):
                score, ranks = node.score * min(chance, 1.0), (*node.ranks, rank)
                if ranks in paths if paths is not None else score > floor:
                    children.append(Node(token, node, score, source, ranks))
        # The sort is stable, so a child that ties with its parent stays behind it.
        kept = sorted(kept + children, key=lambda node: -node.score)[:size]
        del kept[prices.affordable(kept) :]
        frontier = [node for node in kept if node.depth > level]
        if paths is not None:
            frontier = [node for node in frontier if (*node.ranks, 0) in paths]
        else:
            frontier = [node for node in frontier if prices.gain(node, kept, CHILD_SHARE) > 0]
        if not frontier:
            break
    return kept
