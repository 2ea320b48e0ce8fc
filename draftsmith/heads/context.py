"""What a head's rows may attend to. Training and decoding differ only in the context they pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from draftsmith.errors import first_line
from draftsmith.heads import flex
from draftsmith.terminal import log

# Attention works through its rows in pieces of this many scores, and recomputes the larger ones for the gradient.
PIECE_SCORES = 2**23
KEPT_SCORES = 2**21

Memory = dict[int, Tensor]  # for each layer, keys and values as `[2, key heads, positions, head size]`


def _attend(queries: Tensor, memory: Tensor, positions: Tensor | None, own: Tensor | None) -> Tensor:
    """One softmax over remembered positions and a row's own keys."""
    rows, slots, _, size = queries.shape
    kv_heads, length = memory.shape[1:3]
    grouped = (queries * size**-0.5).unflatten(2, (kv_heads, -1)).permute(2, 0, 1, 3, 4).flatten(2, 3)
    scores = (grouped.flatten(1, 2) @ memory[0].mT).unflatten(1, (rows, -1))
    if positions is not None:
        later = torch.arange(length, device=positions.device) > positions[:, None, None]
        scores = scores.masked_fill(later, -torch.inf)
    if own is not None:
        own_keys, own_values = own.permute(1, 3, 0, 2, 4)
        scores = torch.cat([scores, (grouped[:, :, :, None] * own_keys[:, :, None]).sum(-1)], dim=-1)
    weights = scores.softmax(-1).to(memory.dtype)
    mixed = (weights[..., :length].flatten(1, 2) @ memory[1]).unflatten(1, (rows, -1))
    if own is not None:
        mixed = mixed + (weights[..., length:, None] * own_values[:, :, None]).sum(-2)
    return mixed.unflatten(2, (slots, -1)).permute(1, 2, 0, 3, 4).flatten(2)


def _attend_in_pieces(queries: Tensor, memory: Tensor, positions: Tensor, own: Tensor | None) -> list[Tensor]:
    per_row = queries.shape[1] * queries.shape[2] * memory.shape[2]
    recompute = torch.is_grad_enabled() and len(queries) * per_row > KEPT_SCORES
    size, mixed = max(1, PIECE_SCORES // per_row), []
    for start in range(0, len(queries), size):
        piece = slice(start, start + size)
        arguments = queries[piece], memory, positions[piece], None if own is None else own[piece]
        mixed.append(checkpoint(_attend, *arguments, use_reentrant=False) if recompute else _attend(*arguments))
    return mixed


def reserve(memory: Memory, length: int) -> bool:
    """Make room for `length` positions. Returns whether that moved anything."""
    short = {layer: old for layer, old in memory.items() if old.shape[2] < length}
    for layer, old in short.items():
        memory[layer] = old.new_zeros((*old.shape[:2], length * 3 // 2 + 256, old.shape[3]))
        memory[layer][:, :, : old.shape[2]] = old
    return bool(short)


class Context:
    """Row r stands at `positions[r]` of its document, and sees that document's memory up to there."""

    def __init__(self, memory: Memory, positions: Tensor) -> None:
        self.memory, self.positions = memory, positions

    def store(self, layer: int, keys_values: Tensor) -> None:
        """Remember `[rows, 2, 1, key heads, head size]`."""
        raise NotImplementedError

    def attend(self, layer: int, queries: Tensor, own: Tensor | None) -> Tensor:
        """Queries are `[rows, slots, heads, head size]`; `own` is `[rows, 2, keys, key heads, head size]`."""
        raise NotImplementedError


class PackedContext(Context):
    """Documents of `lengths` positions lie end to end in memory; `rows` tells how many rows belong to each."""

    def __init__(self, memory: Memory, positions: Tensor, lengths: list[int], rows: list[int]) -> None:
        super().__init__(memory, positions)
        self.lengths, self.rows = lengths, rows

    def store(self, layer: int, keys_values: Tensor) -> None:
        self.memory[layer] = keys_values[:, :, 0].permute(1, 2, 0, 3)

    def attend(self, layer: int, queries: Tensor, own: Tensor | None) -> Tensor:
        memory = self.memory[layer]
        # Validation and small packs are not worth compiling for.
        large = torch.is_grad_enabled() and min(memory.shape[2], len(queries)) > flex.BLOCK
        if large and memory.is_cuda and _flex_works(memory.device, memory.dtype, *queries.shape[2:], memory.shape[1]):
            return self.attend_at_once(flex.compiled_kernel(), queries, memory, own)
        return self.attend_by_document(queries, memory, own)

    def attend_by_document(self, queries: Tensor, memory: Tensor, own: Tensor | None) -> Tensor:
        owned = [None] * len(self.rows) if own is None else own.split(self.rows)
        memories, positions = memory.split(self.lengths, dim=2), self.positions.split(self.rows)
        documents = zip(queries.split(self.rows), memories, positions, owned, strict=True)
        return torch.cat([piece for document in documents for piece in _attend_in_pieces(*document)])

    def attend_at_once(self, kernel: Callable[..., Any], queries: Tensor, memory: Tensor, own: Tensor | None) -> Tensor:
        starts = torch.tensor([0, *self.lengths[:-1]]).cumsum(0).repeat_interleave(torch.tensor(self.rows))
        first = starts.to(memory.device, non_blocking=True)
        return flex.attend_pack(kernel, queries, memory, first, first + self.positions, own)


def flex_error(kernel: Callable[..., Any], like: Tensor, heads: int, size: int, kv_heads: int) -> float:
    """How far flex attention is from attention by document, in its result and in any gradients that `like` asks for."""
    chance = torch.Generator().manual_seed(0)
    context = PackedContext(
        {}, torch.cat([torch.arange(0, 300, 2), torch.arange(200)]).to(like.device), [300, 200], [150, 200]
    )
    shapes = (350, 1, heads, size), (2, kv_heads, 500, size), (350, 2, 2, kv_heads, size)
    inputs = [torch.randn(shape, generator=chance).to(like).requires_grad_(like.requires_grad) for shape in shapes]
    results = []
    for mixed in (context.attend_at_once(kernel, *inputs), context.attend_by_document(*inputs)):
        gradients = torch.autograd.grad(mixed.float().square().sum(), inputs) if like.requires_grad else ()
        results.append([part.detach().float() for part in (mixed, *gradients)])
    return float(
        torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in zip(*results, strict=True)]).max()
    )


@functools.cache
def _flex_works(device: torch.device, dtype: torch.dtype, heads: int, size: int, kv_heads: int) -> bool:
    try:
        like = torch.empty(0, device=device, dtype=dtype, requires_grad=True)
        if (error := flex_error(flex.compiled_kernel(), like, heads, size, kv_heads)) < 0.05:
            return True
        fault = f"its results differ by {error:.0%}"
    except Exception as failure:  # Compiling fails in many ways.
        fault = first_line(failure)
    log.warning("Training without flex attention, which failed its check (%s).", fault)
    return False


class CachedContext(Context):
    """One growing document of `length` positions. The rows are its newest ones, or else all stand at its end."""

    def __init__(self, memory: Memory, positions: Tensor, length: int, causal: bool) -> None:
        super().__init__(memory, positions)
        self.length, self.causal = length, causal

    def store(self, layer: int, keys_values: Tensor) -> None:
        fresh, start = keys_values[:, :, 0].permute(1, 2, 0, 3), self.length - len(keys_values)
        self.memory.setdefault(layer, fresh[:, :, :0])
        reserve(self.memory, self.length)
        self.memory[layer][:, :, start : self.length] = fresh

    def attend(self, layer: int, queries: Tensor, own: Tensor | None) -> Tensor:
        memory = self.memory[layer][:, :, : self.length]
        if self.causal:
            return torch.cat(_attend_in_pieces(queries, memory, self.positions, own))
        return _attend(queries, memory, None, own)


class StaticContext(Context):
    """One document in reserved memory, of which `span` positions are read. No shape depends on its length."""

    def __init__(self, memory: Memory, positions: Tensor, span: int) -> None:
        super().__init__(memory, positions)
        self.span = span

    def store(self, layer: int, keys_values: Tensor) -> None:
        self.memory[layer].index_copy_(2, self.positions, keys_values[:, :, 0].permute(1, 2, 0, 3))

    def attend(self, layer: int, queries: Tensor, own: Tensor | None) -> Tensor:
        return _attend(queries, self.memory[layer][:, :, : self.span], self.positions, own)
