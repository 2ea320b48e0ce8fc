"""EAGLE-3 in the CPU kernel. In torch a step is dozens of small operators, whose overhead is most of its cost."""

from typing import Any

import torch
from torch import Tensor

from draftsmith.decode.head_drafter import HeadDrafter
from draftsmith.decode.tree import Node
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.target.backend import KVCache, Output, Step
from draftsmith.target.linear import kernel_for
from draftsmith.target.native.stack import KernelStack, Sizes
from draftsmith.target.session import TreeSession


def pack_layers(head: Any, bits: int | None) -> KernelStack | None:
    """The head's layers for the kernel, if it can run them."""
    if type(head) is not Eagle3 or head.options["norm_before_residual"]:
        return None
    shape, kernel = head.shape, kernel_for(head.fc.weight)
    sizes = Sizes(
        shape.hidden_size, shape.num_heads, shape.num_kv_heads, shape.head_dim, shape.intermediate_size, shape.norm_eps
    )
    return (
        KernelStack(kernel, head.layers, [None] * len(head.layers), head.norm, sizes, bits)
        if kernel and sizes.fit(kernel)
        else None
    )


class _HeadBackend:
    """The head as a small model whose rows also take the `waiting` states. Its "logits" are the normed states."""

    name = "head"

    def __init__(self, head: Any, stack: KernelStack) -> None:
        self.head, self.stack, self.waiting = head, stack, torch.empty(0)
        self.fed_back = (len(head.layers) + (not head.norm_output),)
        self.turns = torch.empty(2, 0)

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        cache = self.stack.new_cache(slots, capacity)
        cos, sin = self.head.rotary(torch.arange(cache.capacity))
        self.turns = torch.stack([cos, -sin])  # the kernel reads the first half, where the head's sines are negated
        return cache

    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        rows = step.tokens.shape[1]
        state, self.waiting = self.waiting[:rows], self.waiting[rows:]
        cos, sin = self.turns.index_select(1, step.positions[0]).unbind()
        features = self.stack.run(state, (cos, sin), step, cache, self.fed_back, self.head.embed(step.tokens))
        return Output(state[-step.logit_rows :], features)


class KernelDrafter(HeadDrafter):
    def __init__(self, head: Any, stack: KernelStack) -> None:
        super().__init__(head)
        self.backend = _HeadBackend(head, stack)
        self.session = TreeSession(self.backend, ())
        self.newest = Output(torch.empty(0), torch.empty(0))

    def cache(self) -> list[Tensor]:
        return self.session.cache.blocks

    def _remember(self, features: Tensor, start: int) -> None:
        self.session.rewind(start)
        self.backend.waiting = self.backend.head.fuse(features)
        logits, states = self.session.prefill(self.tokens[start + 1 : self.length + 1])
        self.newest = Output(logits, states[-1:])

    def states(self, nodes: list[Node]) -> Tensor:
        self.catch_up()
        first = len(self.session.pending) if nodes[0].parent else -1
        if nodes[0].parent:
            rows, parents = zip(*(node.parent.notes[self.name] for node in nodes if node.parent), strict=True)
            self.backend.waiting = self.newest.features[list(rows), 0]
            self.newest = self.session.verify([node.token for node in nodes], list(parents))
        for row, node in enumerate(nodes):
            node.notes[self.name] = row, first + row
        return self.newest.logits
