"""Drafting on an accelerator, where waiting for each level would cost more than computing it.

A round's whole beam search is tensor operations of fixed shapes: one CUDA graph, and one transfer to the host.
The tree builder then reads guesses from the result, and mixes them with other drafters' as usual.

The result is a table with a row for each expanded node: the root, and then `width` rows for each further level.

    column 0                origin: which guess of the level before the node is, as parent * width + rank
    the next width columns  the node's own guesses, as draft ids
    the last width columns  their probabilities

A head that ignores the drafted path has one row for each level, which serves all of its nodes.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.decode.drafters.head import HeadDrafter, remember_in_torch, top_guesses
from draftsmith.decode.tree import Guesses, Node, TreeLimits
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import Memory, StaticContext, reserve
from draftsmith.target.backends.graphs import Graphs, coarse_span

NEW_ROWS = 16  # the positions that a round takes in are padded to this; a longer run is read beforehand
TokenPath = tuple[int, ...]  # the tokens from the root, which is left out, down to a node


class BeamDrafter(HeadDrafter):
    """Searches when the root is expanded, and answers deeper levels from the table. A node's note is its token path."""

    one_pass = True

    def __init__(self, head: Head, limits: TreeLimits) -> None:
        super().__init__(head)
        # Both the nodes expanded at a level, and the guesses for each.
        self.width = max(1, min(limits.branches, limits.size - 1, len(self.vocabulary)))
        self.levels = _levels_to_search(limits, head.depth)
        self.memory: Memory = {}
        self.graphs = Graphs(self.device)
        self.newest_features = torch.empty(0)
        self.table_rows: list[Guesses] = []
        self.guesses_by_path: dict[TokenPath, Guesses] = {}

    def cache(self) -> list[Tensor]:
        return list(self.memory.values())

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        depth = nodes[0].depth
        if depth == 0:
            self._read_table(self._run_search())
        if depth >= self.levels:
            return [[] for _ in nodes]
        if not self.head.path_dependent:
            return [self.table_rows[depth]] * len(nodes)

        guesses = []
        for node in nodes:
            path = (*node.parent.notes[self.name], node.token) if node.parent else ()
            node.notes[self.name] = path
            # A node that the beam did not reach gets no guesses.
            guesses.append(self.guesses_by_path.get(path, []))
        return guesses

    def _remember(self, features: Tensor, start: int) -> None:
        addresses = self._cache_addresses()
        remember_in_torch(self.head, self.memory, features, self._roots(start), start)
        self.newest_features = features[-1:]
        if self._cache_addresses() != addresses:
            self.graphs.forget()

    def _cache_addresses(self) -> list[int]:
        return [block.data_ptr() for block in self.memory.values()]

    def _run_search(self) -> Tensor:
        """Pad this round's inputs to fixed shapes and run the graph. Returns the table, on the host."""
        features, start = self._take_new_rows()
        span = coarse_span(start + NEW_ROWS)
        cache_moved = reserve(self.memory, span)
        if cache_moved:
            self.graphs.forget()

        padding = NEW_ROWS - len(features)
        padded_features = F.pad(features, (0, 0, 0, 0, 0, padding))  # [NEW_ROWS, taps, width]
        padded_roots = self._roots(start) + [0] * padding
        newest_row = len(features) - 1
        # All whole numbers travel in one tensor, as each input costs a transfer to the device.
        integers = torch.tensor([start, newest_row, *padded_roots])
        (table,) = self.graphs.run(span, functools.partial(self._search, span), [padded_features, integers])
        return table.cpu()

    def _take_new_rows(self) -> tuple[Tensor, int]:
        """From 1 to `NEW_ROWS` positions for the graph to take in, and the position of the first."""
        too_many = sum(map(len, self.unread)) > NEW_ROWS
        # The graph cannot create the cache, only write to it.
        if too_many or self.length == 0:
            self.catch_up()
        if not self.unread:
            # Taking in the last position again changes nothing, and lets one graph serve every round.
            return self.newest_features, self.length - 1
        features, start = self._take_unread()
        self.newest_features = features[-1:]
        return features, start

    def _search(self, span: int, features: Tensor, integers: Tensor) -> tuple[Tensor]:
        """The captured function. It may not read a tensor's value, nor make a tensor on the host."""
        head = self.head
        start = integers[0]
        newest_row = integers[1:2]
        roots = integers[2:]

        # Take in the new positions. Padding is written past the end of the text, where later rounds overwrite it.
        positions = start + torch.arange(NEW_ROWS, device=self.device)
        summaries = head.remember(features, roots, StaticContext(self.memory, positions, span))

        # Begin a draft at the newest of them.
        summary = summaries.index_select(0, newest_row)
        tokens = roots.index_select(0, newest_row)
        position = positions.index_select(0, newest_row)
        carry: Carry = head.begin(summary, tokens, StaticContext(self.memory, position, span))

        scores = torch.ones(1, device=self.device)
        origins = torch.zeros_like(newest_row)
        table = []
        for depth in range(self.levels):
            context = StaticContext(self.memory, position.expand(len(tokens)), span)
            state, carry = head.step(carry, tokens, depth, context)
            guesses = top_guesses(head, state, depth, self.width)  # [rows, 2, width]
            table.append(torch.cat([origins[:, None].float(), guesses.flatten(1)], dim=1))  # [rows, 1 + 2 * width]
            if head.path_dependent and depth + 1 < self.levels:
                # The best children of the whole level are the next level's rows.
                draft_ids, probabilities = guesses.unbind(1)  # [rows, width] each
                child_scores = (scores[:, None] * probabilities).flatten()  # [rows * width]
                scores, origins = child_scores.topk(self.width)
                tokens = head.vocabulary[draft_ids.flatten()[origins].long()]
                parent_rows = origins // self.width
                carry = tuple(part.index_select(0, parent_rows) for part in carry)
        return (torch.cat(table),)

    def _read_table(self, table: Tensor) -> None:
        guesses = table[:, 1:].unflatten(1, (2, self.width)).tolist()  # [rows, 2, width]
        self.table_rows = self._as_guesses(guesses)
        if not self.head.path_dependent:
            return

        # Follow the origins down from the root, to learn which path each row stands for.
        origins = table[:, 0].long().tolist()
        paths: list[TokenPath] = [()]
        parent_level_start = 0
        for level_start in range(1, len(table), self.width):
            for origin in origins[level_start : level_start + self.width]:
                parent, rank = divmod(origin, self.width)
                parent_row = parent_level_start + parent
                draft_ids, _ = guesses[parent_row]
                paths.append((*paths[parent_row], self.vocabulary[int(draft_ids[rank])]))
            parent_level_start = level_start
        self.guesses_by_path = dict(zip(paths, self.table_rows, strict=True))


def _levels_to_search(limits: TreeLimits, head_depth: int) -> int:
    levels = min(head_depth, limits.depth, limits.size - 1)
    if limits.branches > 1:
        # A bushy tree gains about one level as it doubles. Deeper ones would seldom be kept.
        levels = min(levels, limits.size.bit_length() + 1)
    return max(1, levels)
