"""The arithmetic of a head's attention: one softmax over remembered positions and a row's own keys.

The shapes, here and in `flex.py`:

    queries  [rows, slots, heads, size]        a row is one draft, and has several slots only in a block head
    memory   [2, kv_heads, length, size]       keys and values of the remembered positions
    own      [rows, 2, keys, kv_heads, size]   keys and values along the row's own draft, which no other row sees
    result   [rows, slots, heads * size]

`group` is `heads // kv_heads`, the number of query heads that share a key head.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Attention works through its rows in pieces of this many scores.
PIECE_SCORES = 2**23
# A document with more scores than this has them recomputed for the gradient, and not kept.
KEPT_SCORES = 2**21


class Pack(NamedTuple):
    """Documents that lie end to end in memory, and the rows that draft in them."""

    #: Each row's position within its document.
    positions: Tensor
    #: How many remembered positions each document has.
    lengths: list[int]
    #: How many rows each document has.
    rows: list[int]


class SlotMask(NamedTuple):
    """What a row's slots may not see. Slot s of row r stands at `positions[r] + 1 + s`. In a block it has own key s."""

    #: A slot sees only remembered keys that are fewer than this many positions back. Own keys are all in reach.
    window: int | None
    #: Whether a slot is blind to the slots after it.
    causal: bool


def attend(queries: Tensor, memory: Tensor, positions: Tensor, own: Tensor | None, mask: SlotMask | None) -> Tensor:
    """Row r sees its `own` keys, and memory up to `positions[r]`."""
    rows, slots, _, size = queries.shape
    kv_heads, length = memory.shape[1:3]

    # All queries that share a key head form one matrix, so keys and values are never repeated.
    grouped = (queries * size**-0.5).unflatten(2, (kv_heads, -1))  # [rows, slots, kv_heads, group, size]
    grouped = grouped.permute(2, 0, 1, 3, 4).flatten(2, 3)  # [kv_heads, rows, slots * group, size]

    scores = grouped.flatten(1, 2) @ memory[0].mT  # [kv_heads, rows * slots * group, length]
    scores = scores.unflatten(1, (rows, -1))  # [kv_heads, rows, slots * group, length]
    later = torch.arange(length, device=positions.device) > positions[:, None, None]  # [rows, 1, length]
    scores = scores.masked_fill(later, -torch.inf)
    if own is not None:
        own_keys, own_values = own.permute(1, 3, 0, 2, 4)  # each [kv_heads, rows, keys, size]
        own_scores = (grouped[:, :, :, None] * own_keys[:, :, None]).sum(-1)  # [kv_heads, rows, slots * group, keys]
        scores = torch.cat([scores, own_scores], dim=-1)
    if mask:
        hidden = _hidden_keys(mask, positions, slots, length, scores.shape[-1])  # [rows, slots, all keys]
        scores = scores.unflatten(2, (slots, -1)).masked_fill(hidden[:, :, None], -torch.inf).flatten(2, 3)
    weights = scores.softmax(-1).to(memory.dtype)

    mixed = weights[..., :length].flatten(1, 2) @ memory[1]  # [kv_heads, rows * slots * group, size]
    mixed = mixed.unflatten(1, (rows, -1))  # [kv_heads, rows, slots * group, size]
    if own is not None:
        mixed = mixed + (weights[..., length:, None] * own_values[:, :, None]).sum(-2)

    mixed = mixed.unflatten(2, (slots, -1))  # [kv_heads, rows, slots, group, size]
    return mixed.permute(1, 2, 0, 3, 4).flatten(2)  # [rows, slots, heads * size]


def _hidden_keys(mask: SlotMask, positions: Tensor, slots: int, length: int, keys: int) -> Tensor:
    """`[rows, slots, keys]`: true for the keys, remembered and then own, that `mask` hides from a slot."""
    slot = torch.arange(slots, device=positions.device)
    hidden = positions.new_zeros((len(positions), slots, keys), dtype=torch.bool)
    if mask.window:
        slot_positions = positions[:, None] + 1 + slot  # [rows, slots]
        distances = slot_positions[..., None] - torch.arange(length, device=positions.device)
        hidden[..., :length] = distances >= mask.window
    if mask.causal:
        hidden[..., length:] = slot > slot[:, None]
    return hidden


def attend_in_pieces(
    queries: Tensor, memory: Tensor, positions: Tensor, own: Tensor | None, mask: SlotMask | None = None
) -> list[Tensor]:
    """`attend` for a few rows at a time, so that a long document's scores fit in memory."""
    rows, slots, heads, _ = queries.shape
    scores_per_row = max(1, slots * heads * memory.shape[2])
    rows_per_piece = max(1, PIECE_SCORES // scores_per_row)
    recompute = torch.is_grad_enabled() and rows * scores_per_row > KEPT_SCORES
    pieces = []
    for start in range(0, rows, rows_per_piece):
        piece = slice(start, start + rows_per_piece)
        arguments = (queries[piece], memory, positions[piece], None if own is None else own[piece], mask)
        pieces.append(checkpoint(attend, *arguments, use_reentrant=False) if recompute else attend(*arguments))
    return pieces


def attend_by_document(
    queries: Tensor, memory: Tensor, pack: Pack, own: Tensor | None, mask: SlotMask | None = None
) -> Tensor:
    """Attention over a pack, one document after another."""
    if queries.is_cpu and torch.is_autocast_enabled("cpu"):
        # oneDNN compiles a bfloat16 matmul for each new shape, which takes longer than a document's arithmetic.
        with torch.autocast("cpu", enabled=False):
            return attend_by_document(queries.float(), memory.float(), pack, None if own is None else own.float(), mask)
    own_by_document = [None] * len(pack.rows) if own is None else own.split(pack.rows)
    memory_by_document = memory.split(pack.lengths, dim=2)
    documents = zip(
        queries.split(pack.rows), memory_by_document, pack.positions.split(pack.rows), own_by_document, strict=True
    )
    return torch.cat([piece for document in documents for piece in attend_in_pieces(*document, mask)])
