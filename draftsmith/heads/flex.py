"""Attention over a whole pack of documents in one fused kernel, for training on GPUs. `attention.py` has the shapes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from draftsmith.fallback import passes
from draftsmith.heads.attention import Pack, SlotMask, attend_by_document

#: `flex_attention`, compiled or not.
Kernel = Callable[..., Any]

# The kernel visits or skips scores in squares of this size.
BLOCK = 128
# The relative error that a self-check allows. It leaves room for half precision, and a wrong mask is far beyond it.
TOLERANCE = 0.05


@functools.cache
def compiled_kernel() -> Kernel:
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def kernel_for(queries: Tensor, memory: Tensor) -> Kernel | None:
    """The fused kernel, if it is to be used. Validation and small packs are not worth compiling for."""
    if torch.compiler.is_compiling():
        return flex_attention
    rows, _, heads, size = queries.shape
    _, kv_heads, length, _ = memory.shape
    if not memory.is_cuda or not torch.is_grad_enabled() or min(length, rows) <= BLOCK:
        return None
    return compiled_kernel() if _passes_self_check(memory.device, memory.dtype, heads, size, kv_heads) else None


def interval_mask(first: Tensor, last: Tensor, keys: int) -> BlockMask:
    """Row r sees keys `first[r]` to `last[r]`. The blocks follow from that, with no table of all pairs."""
    key_blocks = torch.arange(keys // BLOCK, device=first.device)
    lowest = first.view(-1, BLOCK).amin(1) // BLOCK  # [row blocks]
    highest = last.view(-1, BLOCK).amax(1) // BLOCK
    visited_count = (highest - lowest + 1).clamp_min(0)
    # Each block of rows lists all key blocks, starting from its lowest. Only the first `visited_count` are read.
    visited = (lowest[:, None] + key_blocks) % len(key_blocks)  # [row blocks, key blocks]
    return BlockMask.from_kv_blocks(
        visited_count.int()[None, None],
        visited.int()[None, None],
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda batch, head, row, key: (first[row] <= key) & (key <= last[row]),
        seq_lengths=(len(first), keys),
    )


def _attend_to_memory(
    kernel: Kernel, queries: Tensor, memory: Tensor, starts: Tensor, positions: Tensor, window: int | None
) -> tuple[Tensor, Tensor]:
    """The mixed values `[rows, slots, kv_heads, group, size]`, and the log-sum-exp of their scores `[..., 1]`."""
    rows, slots, heads, _ = queries.shape
    _, kv_heads, length, _ = memory.shape
    query_count = rows * slots
    query_padding = -query_count % BLOCK
    key_padding = -length % BLOCK

    flat_queries = queries.flatten(0, 1).transpose(0, 1)  # [heads, rows * slots, size]
    flat_queries = F.pad(flat_queries, (0, 0, 0, query_padding)).to(memory.dtype).contiguous()
    keys, values = (F.pad(part, (0, 0, 0, key_padding)).contiguous() for part in memory)  # [kv_heads, keys, size]

    # Padding repeats the last query's interval, so that it sees something and adds no blocks.
    query = torch.arange(query_count + query_padding, device=queries.device).clamp_max(query_count - 1)
    first = starts[query // slots]
    last = first + positions[query // slots]
    if window:  # Slot s stands at `last + 1 + s`.
        first = torch.maximum(first, last + 2 + query % slots - window)
    mask = interval_mask(first, last, keys.shape[1])

    with torch.autocast(queries.device.type, enabled=False):
        mixed, extras = kernel(
            flat_queries[None],
            keys[None],
            values[None],
            block_mask=mask,
            enable_gqa=heads > kv_heads,
            return_aux=AuxRequest(lse=True),
        )

    def by_row(result: Tensor) -> Tensor:
        unpadded = result[0, :, :query_count].transpose(0, 1)  # [rows * slots, heads, ...]
        return unpadded.reshape(rows, slots, kv_heads, heads // kv_heads, -1)

    return by_row(mixed), by_row(extras.lse)


def attend_pack(
    kernel: Kernel,
    queries: Tensor,
    memory: Tensor,
    starts: Tensor,
    positions: Tensor,
    own: Tensor | None,
    mask: SlotMask | None = None,
) -> Tensor:
    """What `attend_by_document` computes, in one call of the kernel."""
    window = mask.window if mask else None
    from_memory, memory_score = _attend_to_memory(kernel, queries, memory, starts, positions, window)
    if own is None:
        return from_memory.flatten(2)
    # The memory takes part in the softmax over a row's own keys as one more key, whose score is its log-sum-exp.
    # The letters are r: rows, s: slots, k: kv_heads, g: group, n: own keys, d: size.
    grouped = queries.unflatten(2, (memory.shape[1], -1))
    own_scores = torch.einsum("rskgd,rnkd->rskgn", grouped, own[:, 0]) * queries.shape[-1] ** -0.5
    if mask and mask.causal:
        later = own.new_ones((queries.shape[1], own.shape[2]), dtype=torch.bool).triu(1)  # [slots, own keys]
        own_scores = own_scores.masked_fill(later[:, None, None], -torch.inf)
    weights = torch.cat([memory_score, own_scores.to(memory_score.dtype)], dim=-1).softmax(-1).to(memory.dtype)
    mixed = weights[..., :1] * from_memory + torch.einsum("rskgn,rnkd->rskgd", weights[..., 1:], own[:, 1])
    return mixed.flatten(2)


def flex_error(
    kernel: Kernel, like: Tensor, heads: int, size: int, kv_heads: int, mask: SlotMask | None = None
) -> float:
    """How far flex attention is from attention by document, in its result and in any gradients that `like` asks for."""
    # Two documents that end inside blocks. The first has a row at every other position.
    positions = torch.cat([torch.arange(0, 300, 2), torch.arange(200)])
    pack = Pack(positions.to(like.device), lengths=[300, 200], rows=[150, 200])
    starts = torch.tensor([0] * 150 + [300] * 200).to(like.device)
    rng = torch.Generator().manual_seed(0)

    def random_input(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng).to(like).requires_grad_(like.requires_grad)

    queries = random_input(sum(pack.rows), 2 if mask else 1, heads, size)
    memory = random_input(2, kv_heads, sum(pack.lengths), size)
    own = random_input(sum(pack.rows), 2, 2, kv_heads, size)

    def with_gradients(mixed: Tensor) -> list[Tensor]:
        results = [mixed]
        if like.requires_grad:
            results += torch.autograd.grad(mixed.float().square().sum(), [queries, memory, own])
        return results

    fused = with_gradients(attend_pack(kernel, queries, memory, starts, pack.positions, own, mask))
    plain = with_gradients(attend_by_document(queries, memory, pack, own, mask))
    return largest_error(fused, plain)


@torch.no_grad()
def largest_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """Relative to each expected tensor's norm."""
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


@functools.cache
def _passes_self_check(device: torch.device, dtype: torch.dtype, heads: int, size: int, kv_heads: int) -> bool:
    def check() -> str | None:
        like = torch.empty(0, device=device, dtype=dtype, requires_grad=True)
        error = flex_error(compiled_kernel(), like, heads, size, kv_heads)
        return None if error < TOLERANCE else f"its results differ by {error:.0%}"

    return passes(check, "Training without flex attention, which failed")
