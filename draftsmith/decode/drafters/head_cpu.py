"""Drafting in the CPU kernel, with one call for each level of the tree. `kernel/csrc/draft.h` is the other side.

In torch, a step of a small head is dozens of operators, whose overhead exceeds their arithmetic.
"""

import ctypes

import torch
from torch import Tensor

from draftsmith.decode.drafters.head import HeadDrafter
from draftsmith.decode.tree import Guesses, Node
from draftsmith.heads.base import Head, KernelLayers
from draftsmith.kernel import binding
from draftsmith.kernel.linear import PanelLinear
from draftsmith.kernel.stack import KernelStack, integers

# Buffers grow by this many rows more than they need, so that they seldom move.
SPARE_CACHE_ROWS = 256
SPARE_STATE_ROWS = 64


class KernelDrafter(HeadDrafter):
    """The nodes of the growing tree are pending rows of the KV cache, after the `length` committed ones.

    A node's note is its index among the pending nodes, and -1 for the root.
    """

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
        self.kv_cache = stack.new_cache(slots=1, capacity=0, rotary=layers.rotary)
        # What each node hands to its children: the root's first, then the pending nodes'.
        self.states = torch.empty(0, layers.sizes.width, dtype=torch.float32)
        self.root_state = torch.empty(0)  # after the final norm
        self.pending_parents: list[int] = []
        self.draft = self._describe_buffers()

    def cache(self) -> list[Tensor]:
        return self.kv_cache.blocks

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        self.catch_up()
        self._add_pending(nodes)
        pending = len(self.pending_parents)
        self._reserve(pending)

        tokens = self._token_array([node.token for node in nodes])
        count = min(count, len(self.vocabulary))
        guesses = (ctypes.c_float * count * 2 * len(nodes))()  # [nodes, 2, count]: draft ids, and probabilities
        self.stack.kernel.draftsmith_expand(
            self.draft,
            self.root_state.data_ptr(),
            tokens,
            integers(self.pending_parents),
            self.length,
            pending,
            len(nodes),
            count,
            guesses,
            torch.get_num_threads(),
        )
        return self._as_guesses(guesses)

    def _remember(self, features: Tensor, start: int) -> None:
        states = self.layers.fuse(features).contiguous()  # [positions, width]
        roots = self._token_array(self._roots(start))
        assert len(roots) == len(states)
        self._reserve(pending=0)
        self.stack.kernel.draftsmith_remember(
            self.draft, states.data_ptr(), roots, start, len(roots), torch.get_num_threads()
        )
        # The kernel has stepped the last row in place.
        self.root_state = states[-1]

    def _add_pending(self, nodes: list[Node]) -> None:
        """Number one level of nodes. A root starts a new tree."""
        for node in nodes:
            if node.parent is None:
                self.pending_parents = []
                node.notes[self.name] = -1
            else:
                node.notes[self.name] = len(self.pending_parents)
                self.pending_parents.append(node.parent.notes[self.name])

    def _reserve(self, pending: int) -> None:
        """Make room for the committed positions, the root's state and `pending` nodes."""
        if self.length + pending <= self.kv_cache.capacity and pending < len(self.states):
            return
        smaller = self.kv_cache
        capacity = max(smaller.capacity, self.length * 3 // 2 + pending + SPARE_CACHE_ROWS)
        self.kv_cache = self.stack.new_cache(slots=1, capacity=capacity, rotary=self.layers.rotary)
        self.kv_cache.take_over(smaller)

        more_states = max(0, 2 * pending + SPARE_STATE_ROWS - len(self.states))
        self.states = torch.cat([self.states, self.states.new_empty(more_states, self.layers.sizes.width)])
        self.draft = self._describe_buffers()

    def _describe_buffers(self) -> "ctypes._Pointer[binding.Draft]":
        """The kernel's view of this drafter. It holds raw pointers, so it is made again whenever a buffer moves."""
        output = self.layers.output()
        assert isinstance(output, PanelLinear)
        # As a tap: the number of layers is the state after the final norm, and one more is the state before it.
        fed_back = len(self.layers.layers)
        if not self.layers.feeds_back_normed:
            fed_back += 1
        cos, sin, keys, values = self.kv_cache.pointers
        draft = binding.Draft(
            model=ctypes.addressof(self.stack.model),
            output=ctypes.addressof(output.matrix),
            embedding=self.embedding.data_ptr(),
            cos=cos,
            sin=sin,
            keys=keys,
            values=values,
            states=self.states.data_ptr(),
            narrow=self.embedding.dtype == torch.bfloat16,
            capacity=self.kv_cache.stride,
            vocabulary=len(self.vocabulary),
            fed_back=fed_back,
        )
        return ctypes.pointer(draft)

    def _token_array(self, tokens: list[int]) -> ctypes.Array[ctypes.c_int64]:
        """The kernel does not check its indices into the embedding, so this does."""
        if tokens and (min(tokens) < 0 or max(tokens) >= len(self.embedding)):
            raise IndexError("A token is outside the target's vocabulary.")
        return integers(tokens)
