"""Drafting on an accelerator, where waiting for each level would cost more than computing it.

A round's beam searches, for the whole batch, are tensor operations of fixed shapes: one CUDA graph, and one transfer.
The tree builder then reads guesses from the result, and mixes them with other drafters' as usual.

Each sequence gets a table with a row for each expanded node: the root, and then `width` rows for each further level.

    column 0                origin: which guess of the level before the node is, as parent * width + rank
    the next width columns  the node's own guesses, as draft ids
    the last width columns  their probabilities

A head that ignores the drafted path has one row for each level, which serves all of its nodes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.decode.drafters.head import HeadDrafter, top_guesses
from draftsmith.decode.tree import Guesses, Node, TreeLimits
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import PagedContext
from draftsmith.target.backends.graphs import coarse, coarse_span
from draftsmith.target.cache import BLANK_PAGE, PAGE_ROWS, SCRATCH_PAGE, KVCache, PageTable, index_for, pages_for

NEW_ROWS = 16  # the positions that a round takes in are padded to this; a longer run is read beforehand
TokenPath = tuple[int, ...]  # the tokens from the root, which is left out, down to a node


class Beam(NamedTuple):
    """The size of a search."""

    width: int  # both the nodes expanded at a level, and the guesses for each
    levels: int


class BeamDrafter(HeadDrafter):
    """Searches when the root is expanded, and answers deeper levels from the table. A node's note is its token path."""

    one_pass = True

    def __init__(self, head: Head, limits: TreeLimits) -> None:
        super().__init__(head)
        width = max(1, min(limits.branches, limits.size - 1, len(self.vocabulary)))
        self.beam = Beam(width, _levels_to_search(limits, head.depth))
        self.pool = KVCache(self.device)
        self.table = PageTable(self.pool)
        self.newest_features = torch.empty(0)
        self.table_rows: list[Guesses] = []
        self.guesses_by_path: dict[TokenPath, Guesses] = {}

    def cache(self) -> list[Tensor]:
        return list(self.pool.blocks.values())

    def _inherit_cache(self, source: Self) -> None:
        self.table = PageTable(self.pool)
        self.table.inherit(source.table, self.length)

    def catch_up(self) -> None:
        if not self.unread:
            return
        features, start = self._take_unread()
        self.newest_features = features[-1:]
        self.table.prepare(start, self.length)
        rows = range(start, self.length)
        positions, cache_rows = index_for(features, rows), index_for(features, self.table.cache_rows(rows))
        context = PagedContext(self.pool, index_for(features, self.table.pages)[None], positions, cache_rows)
        self.head.remember(features, index_for(features, self._roots(start)), context)

    @classmethod
    def expand_all(cls, drafters: Sequence[Self], levels: list[list[Node]], count: int) -> list[list[Guesses]]:
        if levels[0][0].depth == 0:
            for drafter, table in zip(drafters, cls._run_search(drafters), strict=False):
                drafter._read_table(table)
        return [drafter._look_up(nodes) for drafter, nodes in zip(drafters, levels, strict=True)]

    def _look_up(self, nodes: list[Node]) -> list[Guesses]:
        depth = nodes[0].depth
        if depth >= self.beam.levels:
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

    @classmethod
    def _run_search(cls, drafters: Sequence[Self]) -> Tensor:
        """Pad this round's inputs to fixed shapes and run the graph. Returns the tables, on the host."""
        new_rows = [drafter._take_new_rows() for drafter in drafters]
        page_count = pages_for(coarse_span(max(drafter.length for drafter in drafters) + NEW_ROWS))
        features = []
        integers = []
        for drafter, (its_features, start) in zip(drafters, new_rows, strict=True):
            padding = NEW_ROWS - len(its_features)
            features.append(F.pad(its_features, (0, 0, 0, 0, 0, padding)))  # [NEW_ROWS, taps, width]
            integers.append(drafter._describe(start, page_count))
        # The batch is padded with copies of the first sequence, which write what that one writes.
        copies = coarse(len(drafters), 1) - len(drafters)
        inputs = [torch.stack(features + features[:1] * copies), torch.tensor(integers + integers[:1] * copies)]
        first = drafters[0]
        (tables,) = first.pool.graphs.run((), functools.partial(_search, first.head, first.pool, first.beam), inputs)
        return tables.cpu()

    def _take_new_rows(self) -> tuple[Tensor, int]:
        """From 1 to `NEW_ROWS` positions for the graph to take in, and the position of the first."""
        if sum(map(len, self.unread)) > NEW_ROWS:
            self.catch_up()
        if not self.unread:
            # Taking in the last position again changes nothing, and lets one graph serve every round.
            return self.newest_features, self.length - 1
        features, start = self._take_unread()
        self.newest_features = features[-1:]
        return features, start

    def _describe(self, start: int, page_count: int) -> list[int]:
        """All the whole numbers that `_search` needs of this sequence, as each input costs a transfer."""
        self.table.prepare(start, self.length)
        new = self.length - start
        padding = NEW_ROWS - new
        roots = self._roots(start) + [0] * padding
        cache_rows = self.table.cache_rows(range(start, self.length)) + [SCRATCH_PAGE * PAGE_ROWS] * padding
        pages = self.table.pages + [BLANK_PAGE] * (page_count - len(self.table.pages))
        return [start, new - 1, *roots, *cache_rows, *pages]

    def _read_table(self, table: Tensor) -> None:
        guesses = table[:, 1:].unflatten(1, (2, self.beam.width)).tolist()  # [rows, 2, width]
        self.table_rows = self._as_guesses(guesses)
        if not self.head.path_dependent:
            return

        # Follow the origins down from the root, to learn which path each row stands for.
        origins = table[:, 0].long().tolist()
        paths: list[TokenPath] = [()]
        parent_level_start = 0
        for level_start in range(1, len(table), self.beam.width):
            for origin in origins[level_start : level_start + self.beam.width]:
                parent, rank = divmod(origin, self.beam.width)
                parent_row = parent_level_start + parent
                draft_ids, _ = guesses[parent_row]
                paths.append((*paths[parent_row], self.vocabulary[int(draft_ids[rank])]))
            parent_level_start = level_start
        self.guesses_by_path = dict(zip(paths, self.table_rows, strict=True))


def _search(head: Head, pool: KVCache, beam: Beam, features: Tensor, integers: Tensor) -> tuple[Tensor]:
    """The captured function. It may not read a tensor's value, nor make a tensor on the host."""
    sequences = len(integers)
    sizes = [1, 1, NEW_ROWS, NEW_ROWS]
    starts, newest, roots, cache_rows, pages = integers.split([*sizes, integers.shape[1] - sum(sizes)], dim=1)
    sequence = torch.arange(sequences, device=integers.device)[:, None]  # [sequences, 1]

    # Take in the new positions. Rows are listed sequence by sequence, here and below.
    positions = (starts + torch.arange(NEW_ROWS, device=integers.device)).flatten()
    roots = roots.flatten()
    summaries = head.remember(features.flatten(0, 1), roots, PagedContext(pool, pages, positions, cache_rows.flatten()))

    # Begin a draft at the newest position of each sequence.
    newest_rows = (sequence * NEW_ROWS + newest).flatten()
    tokens = roots.index_select(0, newest_rows)
    position = positions.index_select(0, newest_rows)
    carry: Carry = head.begin(summaries.index_select(0, newest_rows), tokens, PagedContext(pool, pages, position))

    scores = torch.ones(sequences, 1, device=integers.device)  # [sequences, rows]
    origins = torch.zeros_like(newest)  # the same
    tables = []
    for depth in range(beam.levels):
        rows = scores.shape[1]
        context = PagedContext(pool, pages, position[:, None].expand(-1, rows).flatten())
        state, carry = head.step(carry, tokens, depth, context)
        guesses = top_guesses(head, state, depth, beam.width).unflatten(0, (sequences, rows))  # [..., 2, width]
        tables.append(torch.cat([origins[..., None].float(), guesses.flatten(2)], dim=2))  # [..., 1 + 2 * width]
        if head.path_dependent and depth + 1 < beam.levels:
            # The best children of a sequence's whole level are its next level's rows.
            draft_ids, probabilities = guesses.unbind(2)  # [sequences, rows, width] each
            child_scores = (scores[..., None] * probabilities).flatten(1)  # [sequences, rows * width]
            scores, origins = child_scores.topk(beam.width)
            tokens = head.vocabulary[draft_ids.flatten(1).gather(1, origins).flatten().long()]
            parent_rows = (sequence * rows + origins // beam.width).flatten()
            carry = tuple(part.index_select(0, parent_rows) for part in carry)
    return (torch.cat(tables, dim=1),)


def _levels_to_search(limits: TreeLimits, head_depth: int) -> int:
    levels = min(head_depth, limits.depth, limits.size - 1)
    if limits.branches > 1:
        # A bushy tree gains about one level as it doubles. Deeper ones would seldom be kept.
        levels = min(levels, limits.size.bit_length() + 1)
    return max(1, levels)
