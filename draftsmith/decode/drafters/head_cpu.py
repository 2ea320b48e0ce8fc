"""Drafting in the CPU kernel, with one call for each level of the trees. `kernel/csrc/draft.h` is the other side.

In torch, a step of a small head is dozens of operators, whose overhead exceeds their arithmetic.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from draftsmith.decode.drafters.head import HeadDrafter
from draftsmith.decode.tree import Guesses, Node, split_rows
from draftsmith.heads.base import Head, KernelLayers
from draftsmith.kernel import binding
from draftsmith.kernel.linear import PanelLinear
from draftsmith.kernel.stack import KernelStack, integers
from draftsmith.target.backends.base import Segment
from draftsmith.target.backends.kernel_cache import KernelCache
from draftsmith.target.cache import PageTable


class _State(NamedTuple):
    """One row of `states` `[rows, width]`. The kernel takes its address, which spares gathering rows in torch."""

    states: Tensor
    row: int

    @property
    def address(self) -> int:
        return self.states.data_ptr() + self.row * self.states.stride(0) * self.states.itemsize


class _Note(NamedTuple):
    """What the drafter keeps on a node that it has expanded."""

    node: int  # its index among the pending nodes, and -1 for the root
    state: _State  # what it hands to its children


class KernelDrafter(HeadDrafter):
    """The last of the `length` committed rows of the KV cache is the root. The growing tree's nodes follow them."""

    def __init__(self, head: Head, layers: KernelLayers, stack: KernelStack) -> None:
        """`stack` is `layers`, packed."""
        super().__init__(head)
        self.layers = layers
        self.stack = stack
        # The kernel reads embeddings in float32 or bfloat16.
        embedding = head.embedding_table
        if embedding.dtype != torch.float32:
            embedding = embedding.bfloat16()
        self.embedding = embedding.contiguous()
        self.draft = ctypes.pointer(self._describe_weights())
        self.pool = KernelCache(stack, layers.rotary)
        self.table = PageTable(self.pool)
        self.root_input = _State(torch.empty(0), 0)
        self.pending_parents: list[int] = []

    def cache(self) -> list[Tensor]:
        return list(self.pool.blocks.values())

    def _inherit_cache(self, source: Self) -> None:
        self.table = PageTable(self.pool)
        self.table.inherit(source.table, self.length)

    def catch_up(self) -> None:
        self._remember_all([self], with_root=True)

    @classmethod
    def expand_all(cls, drafters: Sequence[Self], levels: list[list[Node]], count: int) -> list[list[Guesses]]:
        first = drafters[0]
        cls._remember_all(drafters, with_root=False)  # Expanding a root writes it.
        segments = [drafter._segment(nodes) for drafter, nodes in zip(drafters, levels, strict=True)]
        inputs = []
        for drafter, nodes in zip(drafters, levels, strict=True):
            inputs += [node.parent.notes[cls.name].state if node.parent else drafter.root_input for node in nodes]

        handed_on, hidden = torch.empty(2, len(inputs), first.layers.sizes.width, dtype=torch.float32)
        forward_pass = first.pool.describe(segments, hidden)
        forward_pass.features = handed_on.data_ptr()
        count = min(count, len(first.vocabulary))
        guesses = (ctypes.c_float * count * 2 * len(inputs))()  # [nodes, 2, count]: draft ids, and probabilities
        first.stack.kernel.draftsmith_expand(
            first.draft,
            ctypes.byref(forward_pass),
            integers([state.address for state in inputs]),
            first._token_array(segments),
            count,
            guesses,
            torch.get_num_threads(),
        )

        row = 0
        for drafter, nodes in zip(drafters, levels, strict=True):
            for index, node in enumerate(nodes, start=len(drafter.pending_parents) - len(nodes)):
                node.notes[cls.name] = _Note(index, _State(handed_on, row))
                row += 1
        return split_rows(first._as_guesses(guesses), [len(nodes) for nodes in levels])

    @classmethod
    def _remember_all(cls, drafters: Sequence[Self], with_root: bool) -> None:
        """Write the unread positions of all the drafters to the KV cache, in one pass."""
        behind = [drafter for drafter in drafters if drafter.unread]
        if not behind:
            return
        first = behind[0]
        features, starts = zip(*(drafter._take_unread() for drafter in behind), strict=True)
        states = first.layers.fuse(features[0] if len(features) == 1 else torch.cat(features))  # [positions, width]
        states = states.contiguous()

        segments = []
        inputs = []
        row = 0
        for drafter, start in zip(behind, starts, strict=True):
            roots = drafter._roots(start)
            assert len(roots) == drafter.length - start
            drafter.root_input = _State(states, row + len(roots) - 1)
            written = roots if with_root else roots[:-1]
            if written:
                drafter.table.prepare(start, drafter.length)
                segments.append(Segment(drafter.table.pages, written, start))
                inputs += [_State(states, row + index).address for index in range(len(written))]
            row += len(roots)
        if segments:
            hidden = states.new_empty(len(inputs), states.shape[1])
            forward_pass = first.pool.describe(segments, hidden)
            tokens = first._token_array(segments)
            threads = torch.get_num_threads()
            first.stack.kernel.draftsmith_remember(
                first.draft, ctypes.byref(forward_pass), integers(inputs), tokens, threads
            )

    def _segment(self, nodes: list[Node]) -> Segment:
        """The rows for one level of nodes. A root starts a new tree."""
        if nodes[0].parent is None:
            self.pending_parents = []
            start = self.length - 1
        else:
            start = self.length + len(self.pending_parents)
            self.pending_parents += [node.parent.notes[self.name].node for node in nodes if node.parent]
        self.table.prepare(start, start + len(nodes))
        return Segment(self.table.pages, [node.token for node in nodes], start, parents=self.pending_parents)

    def _describe_weights(self) -> binding.Draft:
        output = self.layers.output()
        assert isinstance(output, PanelLinear)
        # As a tap: the number of layers is the state after the final norm, and one more is the state before it.
        fed_back = len(self.layers.layers)
        if not self.layers.feeds_back_normed:
            fed_back += 1
        return binding.Draft(
            model=ctypes.addressof(self.stack.model),
            output=ctypes.addressof(output.matrix),
            embedding=self.embedding.data_ptr(),
            narrow=self.embedding.dtype == torch.bfloat16,
            vocabulary=len(self.vocabulary),
            fed_back=fed_back,
        )

    def _token_array(self, segments: list[Segment]) -> ctypes.Array[ctypes.c_int64]:
        """The kernel does not check its indices into the embedding, so this does."""
        tokens = [token for segment in segments for token in segment.tokens]
        if min(tokens) < 0 or max(tokens) >= self.embedding.shape[0]:
            raise IndexError("A token is outside the target's vocabulary.")
        return integers(tokens)
