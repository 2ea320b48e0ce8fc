"""One best-first tree builder for heads, small models, lookup and their merges."""

import heapq
from collections.abc import Sequence

from draftsmith.decode.tree import Drafter, Guesses, Node

MAX_BRANCHES = 10
# What a good child is likely to keep of its parent's score. Nodes whose children could not make the cut stay leaves.
CHILD_SHARE = 0.8
Paths = frozenset[tuple[int, ...]]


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
    least_level: float = 0.0,
) -> list[Node]:
    """The `size` likeliest nodes, best first, which puts parents before children.

    With `paths`, the nodes at those ranks. A level whose parents' scores sum to less than `least_level` is not
    worth a pass of a network, and is left to the free drafters.
    """
    kept = frontier = [Node(root)]
    count = min(branches, size - 1) if paths is None else 1 + max(max(path, default=0) for path in paths)
    for level in range(depth if size > 1 else 0):
        if level and sum(node.score for node in frontier) < least_level:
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
        frontier = [node for node in kept if node.depth > level]
        if paths is not None:
            frontier = [node for node in frontier if (*node.ranks, 0) in paths]
        elif len(kept) == size:
            frontier = [node for node in frontier if node.score * CHILD_SHARE > kept[-1].score]
        if not frontier:
            break
    return kept
