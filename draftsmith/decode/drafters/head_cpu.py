"""EAGLE-3 in the CPU kernel: one call for each level of the tree."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from draftsmith.decode.drafters.head import HeadDrafter
from draftsmith.decode.tree import Guesses, Node
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.kernel import binding
from draftsmith.kernel.linear import kernel_for
from draftsmith.kernel.stack import KernelCache, KernelStack, LayerParts, Sizes, integers


def pack_layers(head: Any, bits: int | None) -> KernelStack | None:
    """The head's layers for the kernel, if it can run them."""
    if type(head) is not Eagle3 or head.options["norm_before_residual"]:
        return None
    shape, kernel = head.shape, kernel_for(head.fc.weight)
    sizes = Sizes(
        shape.hidden_size, shape.num_heads, shape.num_kv_heads, shape.head_dim, shape.intermediate_size, shape.norm_eps
    )
    modules: Any = head.layers
    first, *rest = modules
    layers = [
        LayerParts(
            first.self_attn, first.mlp, first.hidden_norm, first.post_attention_layernorm, first.input_layernorm
        ),
        *(LayerParts(one.self_attn, one.mlp, one.input_layernorm, one.post_attention_layernorm) for one in rest),
    ]
    return KernelStack(kernel, layers, head.norm, sizes, bits) if kernel and sizes.fit(kernel) else None


class KernelDrafter(HeadDrafter):
    """The nodes of the growing tree are pending rows of its cache, after the `length` remembered ones."""

    def __init__(self, head: Any, stack: KernelStack) -> None:
        super().__init__(head)
        self.stack, self.parents, table = stack, list[int](), head.frozen.embedding
        self.embedding = (table if table.dtype == torch.float32 else table.bfloat16()).contiguous()
        self.rows, self.fed = self._new_cache(0), torch.empty(0, stack.model.width, dtype=torch.float32)

    def cache(self) -> list[Tensor]:
        return self.rows.blocks

    def _new_cache(self, capacity: int) -> KernelCache:
        def rotary(positions: Tensor) -> tuple[Tensor, Tensor]:
            cos, sin = head.rotary(positions)
            return cos, -sin  # the kernel reads the first half, where the head's sines are negated

        head: Any = self.head
        return self.stack.new_cache(1, capacity, rotary)

    def _reserve(self, pending: int) -> None:
        if self.length + pending <= self.rows.capacity and pending < len(self.fed):
            return
        smaller, self.rows = self.rows, self._new_cache(max(self.rows.capacity, self.length * 3 // 2 + pending + 256))
        self.rows.take_over(smaller)
        self.fed = torch.cat(
            [self.fed, self.fed.new_empty(max(0, 2 * pending + 64 - len(self.fed)), self.fed.shape[1])]
        )
        head: Any = self.head
        matrices = *map(ctypes.addressof, (self.stack.model, head.lm_head.matrix)), self.embedding.data_ptr()
        fed_back = len(head.layers) + (not head.norm_output)
        sizes = self.embedding.dtype == torch.bfloat16, self.rows.stride, len(self.vocabulary), fed_back
        self.draft = ctypes.byref(binding.Draft(*matrices, *self.rows.pointers, self.fed.data_ptr(), *sizes))

    def _known(self, tokens: list[int]) -> Any:
        if tokens and not 0 <= min(tokens) <= max(tokens) < len(self.embedding):
            raise IndexError("A token is outside the target's vocabulary.")
        return integers(tokens)

    def _remember(self, features: Tensor, start: int) -> None:
        head: Any = self.head
        fused, roots = head.fuse(features).contiguous(), self._known(self.tokens[start + 1 : self.length + 1])
        assert len(roots) == len(fused)
        self._reserve(0)
        self.stack.kernel.draftsmith_remember(
            self.draft, fused.data_ptr(), roots, start, len(roots), torch.get_num_threads()
        )
        self.summary = fused[-1]

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        self.catch_up()
        parents = [node.parent.notes[self.name] for node in nodes if node.parent]
        self.parents, count = self.parents + parents if parents else [], min(count, len(self.vocabulary))
        for index, node in enumerate(nodes, len(self.parents) - len(nodes)):
            node.notes[self.name] = index
        self._reserve(len(self.parents))
        tree = self._known([node.token for node in nodes]), integers(self.parents), self.length, len(self.parents)
        found = (ctypes.c_float * count * 2 * len(nodes))()
        self.stack.kernel.draftsmith_expand(
            self.draft, self.summary.data_ptr(), *tree, len(nodes), count, found, torch.get_num_threads()
        )
        return self.as_guesses(found)
