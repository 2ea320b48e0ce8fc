"""Draft trees, and the interface of whatever proposes their nodes."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from torch import Tensor

TARGET = "target"  # the source of a token that no drafter proposed
MAX_BRANCHES = 10  # children of one node
Guesses = list[tuple[int, float]]  # tokens, each with the probability that it comes next
RankPath = tuple[int, ...]  # for each step down from the root, the node's rank among its siblings
Row = TypeVar("Row")


@dataclass(slots=True, eq=False)
class Node:
    """A token in a tree that is still growing. The root is the newest token that the target chose."""

    token: int
    parent: "Node | None" = None
    score: float = 1.0
    """The estimated probability that the target accepts the whole path to here."""
    source: str = TARGET
    ranks: RankPath = ()
    notes: dict[str, Any] = field(default_factory=dict)
    """What each drafter needs in order to go on from this node, under its name. Nothing else reads it."""

    @property
    def depth(self) -> int:
        return len(self.ranks)


@dataclass
class Tree:
    """A finished tree, flat as the target takes it. Node 0 is the root, and parents come before their children."""

    tokens: list[int]
    parents: list[int]
    """The index of each node's parent, and -1 for the root."""
    sources: list[str]
    draft_distributions: list[Tensor] = field(default_factory=list)
    """For a sampled chain, the distribution that each node's child was drawn from."""

    @classmethod
    def of(cls, nodes: list[Node]) -> "Tree":
        index_of = {node: index for index, node in enumerate(nodes)}
        parents = [-1 if node.parent is None else index_of[node.parent] for node in nodes]
        return cls([node.token for node in nodes], parents, [node.source for node in nodes])

    @classmethod
    def root_only(cls, token: int) -> "Tree":
        """The tree of a plain decoding step."""
        return cls([token], [-1], [TARGET])

    def children(self, node: int) -> dict[int, int]:
        """The index of each child, by its token."""
        return {self.tokens[child]: child for child, parent in enumerate(self.parents) if parent == node}

    @property
    def depth(self) -> int:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return max(depths)


class TreeLimits(NamedTuple):
    """The bounds of a best-first tree."""

    size: int  # nodes, root included
    branches: int  # children of one node
    depth: int


class Drafter(ABC):
    """Follows one sequence: it observes committed tokens, and guesses the children of tree nodes."""

    name: str
    depth: int
    """How many levels below the root it can draft."""
    taps: tuple[int, ...] = ()
    """The target's hidden states that it needs as features."""
    free = False
    """Whether guessing costs next to nothing."""
    one_pass = False
    """Whether expanding the root does the work of all levels."""

    @property
    def stepwise(self) -> bool:
        """Whether each level costs a pass of a network."""
        return not self.free and not self.one_pass

    @abstractmethod
    def observe(self, tokens: list[int], features: Tensor) -> None:
        """`tokens` is the whole sequence, the root last. `features` are of the newest positions before the root."""

    @abstractmethod
    def fork(self, length: int) -> "Drafter":
        """A drafter for another sequence, whose first `length` positions are this one's. They can draft together."""

    @abstractmethod
    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        """Up to `count` guesses for each node, best first. Nodes come one level at a time, from the root."""

    @classmethod
    def expand_all(cls, drafters: Sequence[Self], levels: list[list[Node]], count: int) -> list[list[Guesses]]:
        """`expand` for several forks of one drafter, each with its nodes of the same level."""
        return [drafter.expand(nodes, count) for drafter, nodes in zip(drafters, levels, strict=True)]

    def for_best_first(self, limits: TreeLimits) -> "Drafter":
        """The drafter to use when every tree is best-first and within `limits`. Ask before it observes anything."""
        return self

    def catch_up(self) -> None:  # noqa: B027
        """Do any work that `observe` put off."""

    def mixture_weight(self, node: Node) -> float:
        """The weight of its guesses at a node that it has expanded. Drafters that give 0 split what is left."""
        return 0.0


class BatchedDrafter(Drafter):
    """A network, one pass of which serves a level of every tree."""

    @classmethod
    @abstractmethod
    def expand_all(cls, drafters: Sequence[Self], levels: list[list[Node]], count: int) -> list[list[Guesses]]: ...

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        (guesses,) = self.expand_all([self], [nodes], count)
        return guesses


def split_rows(rows: list[Row], counts: list[int]) -> list[list[Row]]:
    """Cut the rows of a pass into those of each sequence."""
    ends = itertools.accumulate(counts)
    return [rows[end - count : end] for end, count in zip(ends, counts, strict=True)]
