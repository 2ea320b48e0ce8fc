"""Drafting with any head in plain torch: one step of the head for each level of the trees."""

import itertools
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from draftsmith.decode.drafters.head import HeadDrafter, top_guesses
from draftsmith.decode.drafters.head_beam import BeamDrafter
from draftsmith.decode.tree import Drafter, Guesses, Node, TreeLimits, split_rows
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import CachedContext, Context, JoinedContext, Memory


class TorchDrafter(HeadDrafter):
    """A node's note is its row in `carry`, which all trees of a batch share."""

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

    def _inherit_cache(self, source: Self) -> None:
        self.memory = {layer: block[:, :, : self.length].clone() for layer, block in source.memory.items()}

    def catch_up(self) -> None:
        self._remember_all([self])

    @classmethod
    def expand_all(cls, drafters: Sequence[Self], levels: list[list[Node]], count: int) -> list[list[Guesses]]:
        head = drafters[0].head
        cls._remember_all(drafters)
        # If the head ignores the drafted path, one row serves a tree's whole level.
        stepped = levels if head.path_dependent else [nodes[:1] for nodes in levels]
        state = cls._step(drafters, stepped)

        rows = itertools.count()
        for nodes in levels:
            row = next(rows)
            for index, node in enumerate(nodes):
                node.notes[cls.name] = next(rows) if index and head.path_dependent else row
        # One transfer from the device.
        guesses = drafters[0]._as_guesses(top_guesses(head, state, levels[0][0].depth, count).tolist())
        by_tree = split_rows(guesses, [len(nodes) for nodes in stepped])
        return (
            by_tree if head.path_dependent else [row * len(nodes) for row, nodes in zip(by_tree, levels, strict=True)]
        )

    @classmethod
    def _remember_all(cls, drafters: Sequence[Self]) -> None:
        """Write the unread positions of all the drafters to their caches, in one pass."""
        behind = [drafter for drafter in drafters if drafter.unread]
        if not behind:
            return
        device = behind[0].device
        features = []
        roots = []
        contexts = []
        for drafter in behind:
            its_features, start = drafter._take_unread()
            features.append(its_features)
            roots += drafter._roots(start)
            positions = torch.arange(start, drafter.length, device=device)
            contexts.append(CachedContext(drafter.memory, positions, drafter.length, causal=True))
        summaries = behind[0].head.remember(torch.cat(features), torch.tensor(roots, device=device), _joined(contexts))
        for drafter, its_summaries in zip(behind, summaries.split([len(rows) for rows in features]), strict=True):
            drafter.summary = its_summaries[-1:]

    @classmethod
    def _step(cls, drafters: Sequence[Self], levels: list[list[Node]]) -> Tensor:
        """The head's state at these nodes."""
        first = drafters[0]
        nodes = [node for level in levels for node in level]
        depth = nodes[0].depth
        tokens = torch.tensor([node.token for node in nodes], device=first.device)
        contexts = []
        for drafter, level in zip(drafters, levels, strict=True):
            positions = tokens.new_full((len(level),), drafter.length - 1)
            contexts.append(CachedContext(drafter.memory, positions, drafter.length, causal=False))
        context = _joined(contexts)

        if depth == 0:
            carry = first.head.begin(torch.cat([drafter.summary for drafter in drafters]), tokens, context)
        else:
            carry = _rows_of(first.carry, [node.parent.notes[cls.name] for node in nodes if node.parent])
        state, carry = first.head.step(carry, tokens, depth, context)
        for drafter in drafters:
            drafter.carry = carry
        return state


def _joined(contexts: list[CachedContext]) -> Context:
    return contexts[0] if len(contexts) == 1 else JoinedContext(contexts)


def _rows_of(carry: Carry, rows: list[int]) -> Carry:
    if rows == list(range(len(carry[0]))):
        return carry
    index = torch.tensor(rows, device=carry[0].device)
    return tuple(part.index_select(0, index) for part in carry)
