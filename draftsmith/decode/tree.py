"""Draft trees, and the interface of whatever proposes them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

TARGET = "target"  # the source of a token that no drafter proposed
Guesses = list[tuple[int, float]]  # tokens, each with the chance that it comes next


@dataclass(slots=True, eq=False)
class Node:
    token: int
    parent: "Node | None" = None
    score: float = 1.0  # the chance that the target walks this far
    source: str = "target"
    ranks: tuple[int, ...] = ()
    notes: dict[str, Any] = field(default_factory=dict)  # each drafter's own, under its name

    @property
    def depth(self) -> int:
        return len(self.ranks)


@dataclass
class Tree:
    """Node 0 is the root, and parents come before their children."""

    tokens: list[int]
    parents: list[int]
    sources: list[str]
    #: For a sampled chain, the distribution that each node's child was drawn from.
    proposals: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, nodes: list[Node]) -> "Tree":
        index = {node: number for number, node in enumerate(nodes)}
        parents = [-1 if node.parent is None else index[node.parent] for node in nodes]
        return cls([node.token for node in nodes], parents, [node.source for node in nodes])

    def children(self, node: int) -> dict[int, int]:
        return {self.tokens[child]: child for child, parent in enumerate(self.parents) if parent == node}

    @property
    def depth(self) -> int:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return max(depths)


class Drafter(ABC):
    """Observes committed tokens, and guesses the children of tree nodes."""

    name: str
    depth: int
    taps: tuple[int, ...] = ()
    free = False  # whether guessing costs next to nothing
    one_pass = False  # whether expanding the root does the work of all levels

    @abstractmethod
    def observe(self, tokens: list[int], features: Tensor) -> None:
        """`tokens` is the whole sequence, the root last. `features` are of the newest positions before the root."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Forget all but the first `length` positions."""

    @abstractmethod
    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        """Up to `count` guesses for each node, best first. Nodes come one level at a time, from the root."""

    def plan(self, size: int, branches: int, depth: int) -> None:  # noqa: B027
        """Learn the limits of the best-first trees to come."""

    def catch_up(self) -> None:  # noqa: B027
        """Do any work that `observe` put off."""

    def trust(self, node: Node) -> float:
        """This drafter's share of the say at a node that it has expanded; the others split the rest."""
        return 0.0
