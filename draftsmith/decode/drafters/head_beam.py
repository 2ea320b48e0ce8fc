"""Drafting on an accelerator, where waiting for each level would cost more than computing it.

A round's whole beam search is tensor operations of fixed shapes: one CUDA graph, and one transfer to the host.
The tree builder then reads guesses from that table, and merges them with other drafters' as usual.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.decode.drafters.head import HeadDrafter
from draftsmith.decode.tree import Guesses, Node
from draftsmith.heads.base import Head
from draftsmith.heads.context import StaticContext, reserve
from draftsmith.target.backends.graphs import Graphs, coarse_span

NEW_ROWS = 16  # the positions that a round takes in are padded to this; a longer run is read beforehand
Beam = tuple[int, int]  # levels, and width: both the nodes expanded at a level and the guesses for each


class BeamDrafter(HeadDrafter):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self.graphs, self.beam = Graphs(self.device), (1, 1)
        self.guesses: dict[tuple[int, ...], Guesses] = {}  # by the path of tokens after the root
        self.newest = torch.empty(0)

    def plan(self, size: int, branches: int, depth: int) -> None:
        width = max(1, min(branches, size - 1, len(self.vocabulary)))
        # A bushy tree gains about one level as it doubles. Deeper ones would seldom be kept.
        levels = min(self.depth, depth, size - 1, size if branches == 1 else size.bit_length() + 1)
        self.beam, self.one_pass = (max(1, levels), width), True

    def _remember(self, features: Tensor, start: int) -> None:
        places = [block.data_ptr() for block in self.memory.values()]
        super()._remember(features, start)
        self.newest = features[-1:]
        if places != [block.data_ptr() for block in self.memory.values()]:
            self.graphs.forget()

    def _search(self, beam: Beam, span: int, features: Tensor, numbers: Tensor) -> tuple[Tensor]:
        """`numbers` holds the first new position, the newest row, and each row's root."""
        head, (levels, width) = self.head, beam
        newest, roots, positions = numbers[1:2], numbers[2:], numbers[0] + torch.arange(NEW_ROWS, device=self.device)
        summary = head.remember(features, roots, StaticContext(self.memory, positions, span))
        tokens, position = roots.index_select(0, newest), positions.index_select(0, newest)
        carry = head.begin(summary.index_select(0, newest), tokens, StaticContext(self.memory, position, span))
        scores, chosen, table = torch.ones(1, device=self.device), torch.zeros_like(newest), []
        for depth in range(levels):
            state, carry = head.step(
                carry, tokens, depth, StaticContext(self.memory, position.expand(len(tokens)), span)
            )
            scored = self.score(state, depth, width)
            table.append(torch.cat([chosen[:, None].float(), scored.flatten(1)], dim=1))
            if head.path_dependent and depth + 1 < levels:
                scores, chosen = (scores[:, None] * scored[:, 1]).flatten().topk(width)
                tokens = head.vocabulary[scored[:, 0].flatten()[chosen].long()]
                carry = tuple(part.index_select(0, chosen // width) for part in carry)
        return (torch.cat(table),)

    def _read(self, table: Tensor) -> None:
        """A row of `table` is one expanded node: which guess of the level before it is, and its own guesses."""
        _, width = self.beam
        origins, guesses = table[:, 0].long().tolist(), self.as_guesses(table[:, 1:].unflatten(1, (2, -1)).tolist())
        if not self.head.path_dependent:
            self.guesses = {(depth,): row for depth, row in enumerate(guesses)}
            return
        self.guesses, paths = {(): guesses[0]}, list[tuple[int, ...]]([()])
        places = table[:, 1 : 1 + width].long().tolist()
        for row in range(1, len(table)):
            level_before = max(0, (row - 1) // width * width + 1 - width)
            parent, rank = level_before + origins[row] // width, origins[row] % width
            paths.append((*paths[parent], self.vocabulary[places[parent][rank]]))
            self.guesses[paths[-1]] = guesses[row]

    def _draft(self) -> None:
        if sum(map(len, self.unread)) > NEW_ROWS or not self.length:
            self.catch_up()
        if self.unread:
            features, start = self.take_unread()
            self.newest = features[-1:]
        else:
            # Taking in the last position again changes nothing, and lets one graph serve every round.
            features, start = self.newest, self.length - 1
        span, padding = coarse_span(start + NEW_ROWS), NEW_ROWS - len(features)
        if reserve(self.memory, span):
            self.graphs.forget()
        numbers = torch.tensor([start, len(features) - 1, *self.tokens[start + 1 : self.length + 1], *[0] * padding])
        inputs = [F.pad(features, (0, 0, 0, 0, 0, padding)), numbers]
        (table,) = self.graphs.run((self.beam, span), functools.partial(self._search, self.beam, span), inputs)
        self._read(table.cpu())

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        if not self.one_pass:
            return super().expand(nodes, count)
        if nodes[0].parent is None:
            self._draft()
        for node in nodes:
            node.notes[self.name] = (*node.parent.notes[self.name], node.token) if node.parent else ()
        keys = [node.notes[self.name] if self.head.path_dependent else (node.depth,) for node in nodes]
        return [self.guesses.get(key, []) for key in keys]
