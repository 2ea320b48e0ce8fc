"""Drafting with any head in plain torch: one step of the head for each level of the tree."""

import torch
from torch import Tensor

from draftsmith.decode.drafters.head import HeadDrafter, remember_in_torch, top_guesses
from draftsmith.decode.drafters.head_beam import BeamDrafter
from draftsmith.decode.tree import Drafter, Guesses, Node, TreeLimits
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import CachedContext, Memory


class TorchDrafter(HeadDrafter):
    """A node's note is its row in `carry`."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self.memory: Memory = {}
        self.summary = torch.empty(0)  # of the newest position, from which a draft begins
        self.carry: Carry = ()  # what the last level hands to the next

    def for_best_first(self, limits: TreeLimits) -> Drafter:
        """On an accelerator, waiting for each level costs more than computing it."""
        return self if self.device.type == "cpu" else BeamDrafter(self.head, limits)

    def cache(self) -> list[Tensor]:
        return list(self.memory.values())

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        self.catch_up()
        state = self._step(nodes)
        for row, node in enumerate(nodes):
            node.notes[self.name] = row
        # One transfer from the device.
        guesses = self._as_guesses(top_guesses(self.head, state, nodes[0].depth, count).tolist())
        return guesses if self.head.path_dependent else guesses * len(nodes)

    def _remember(self, features: Tensor, start: int) -> None:
        self.summary = remember_in_torch(self.head, self.memory, features, self._roots(start), start)[-1:]

    def _step(self, nodes: list[Node]) -> Tensor:
        """The head's state at one level of nodes. If it ignores the drafted path, one row serves them all."""
        head = self.head
        depth = nodes[0].depth
        stepped = nodes if head.path_dependent else nodes[:1]
        tokens = torch.tensor([node.token for node in stepped], device=self.device)
        positions = torch.full_like(tokens, self.length - 1)
        context = CachedContext(self.memory, positions, self.length, causal=False)
        if depth == 0:
            self.carry = head.begin(self.summary, tokens, context)
        elif head.path_dependent:
            self.carry = self._carry_of_parents(nodes)
        state, self.carry = head.step(self.carry, tokens, depth, context)
        return state

    def _carry_of_parents(self, nodes: list[Node]) -> Carry:
        parent_rows = [node.parent.notes[self.name] for node in nodes if node.parent]
        if parent_rows == list(range(len(self.carry[0]))):
            return self.carry
        index = torch.tensor(parent_rows, device=self.device)
        return tuple(part.index_select(0, index) for part in self.carry)
