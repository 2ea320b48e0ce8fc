"""Attention over a whole pack of documents in one fused kernel, for training on GPUs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

BLOCK = 128


@functools.cache
def compiled_kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def interval_mask(first: Tensor, last: Tensor, keys: int) -> BlockMask:
    """Row r sees keys `first[r]` to `last[r]`. The blocks follow from that, with no table of all pairs."""
    blocks = torch.arange(keys // BLOCK, device=first.device)
    lowest, highest = first.view(-1, BLOCK).amin(1) // BLOCK, last.view(-1, BLOCK).amax(1) // BLOCK
    return BlockMask.from_kv_blocks(
        (highest - lowest + 1).int()[None, None],
        ((lowest[:, None] + blocks) % len(blocks)).int()[None, None],
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda batch, head, row, key: (first[row] <= key) & (key <= last[row]),
        seq_lengths=(len(first), keys),
    )


def attend_pack(
    kernel: Callable[..., Any], queries: Tensor, memory: Tensor, first: Tensor, last: Tensor, own: Tensor | None
) -> Tensor:
    """Shapes are as in `Context.attend`. Each row sees memory from `first` to `last`, and its `own` keys."""
    rows, slots, heads, size = queries.shape
    kv_heads, padding = memory.shape[1], -rows * slots % BLOCK
    # Padding rows repeat the last row's interval, so that they see something and add no blocks.
    sources = (torch.arange(rows * slots + padding, device=queries.device) // slots).clamp_max(rows - 1)
    padded = F.pad(queries.flatten(0, 1).transpose(0, 1), (0, 0, 0, padding)).to(memory.dtype).contiguous()
    keys, values = (F.pad(part, (0, 0, 0, -memory.shape[2] % BLOCK))[None].contiguous() for part in memory)
    mask = interval_mask(first[sources], last[sources], keys.shape[2])
    with torch.autocast(queries.device.type, enabled=False):
        mixed, extras = kernel(
            padded[None], keys, values, block_mask=mask, enable_gqa=heads > kv_heads, return_aux=AuxRequest(lse=True)
        )
    mixed, mass = (
        part[0, :, : rows * slots].transpose(0, 1).reshape(rows, slots, kv_heads, heads // kv_heads, -1)
        for part in (mixed, extras.lse)
    )
    if own is None:
        return mixed.flatten(2)
    # The memory takes part in the softmax over a row's own keys as one more key, whose score is its log-sum-exp.
    scores = torch.einsum("rskgd,rnkd->rskgn", queries.unflatten(2, (kv_heads, -1)), own[:, 0]) * size**-0.5
    weights = torch.cat([mass, scores.to(mass.dtype)], dim=-1).softmax(-1).to(memory.dtype)
    return (weights[..., :1] * mixed + torch.einsum("rskgn,rnkd->rskgd", weights[..., 1:], own[:, 1])).flatten(2)
