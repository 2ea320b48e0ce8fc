"""The arithmetic of a head's attention: one softmax over remembered positions and a row's own keys.

The shapes, here and in `flex.py`:

    queries  [rows, slots, heads, size]        a row is one draft, and has several slots only in a block head
    memory   [2, kv_heads, length, size]       keys and values of the remembered positions
    own      [rows, 2, keys, kv_heads, size]   keys and values along the row's own draft, which no other row sees
    result   [rows, slots, heads * size]

`group` is `heads // kv_heads`, the number of query heads that share a key head.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Attention works through its rows in pieces of this many scores.
PIECE_SCORES = 2**23
# On a CPU a piece has at most this many rows, and skips the memory that lies after its last one.
CPU_PIECE_ROWS = 128
# A document with more scores than this has them recomputed for the gradient, and not kept.
KEPT_SCORES = 2**21


class Pack(NamedTuple):
    """Documents that lie end to end in memory, and the rows that draft in them."""

    positions: Tensor  # of each row within its document
    lengths: list[int]  # how many remembered positions each document has
    rows: list[int]  # how many rows each document has


class SlotMask(NamedTuple):
    """What a row's slots may not see. Slot s of row r stands at `positions[r] + 1 + s`. In a block it has own key s."""

    #: A slot sees only remembered keys that are fewer than this many positions back. Own keys are all in reach.
    window: int | None
    #: Whether a slot is blind to the slots after it.
    causal: bool


def attend_by_document(
    queries: Tensor, memory: Tensor, pack: Pack, own: Tensor | None, mask: SlotMask | None = None
) -> Tensor:
    """Attention over a pack, one document after another."""
    if queries.is_cpu and torch.is_autocast_enabled("cpu"):
        # oneDNN compiles a bfloat16 matmul for each new shape, which takes longer than a document's arithmetic.
        with torch.autocast("cpu", enabled=False):
            return attend_by_document(queries.float(), memory.float(), pack, None if own is None else own.float(), mask)
    documents = zip(
        queries.split(pack.rows),
        memory.split(pack.lengths, dim=2),
        pack.positions.split(pack.rows),
        [None] * len(pack.rows) if own is None else own.split(pack.rows),
        strict=True,
    )
    return torch.cat([piece for document in documents for piece in _attend_in_pieces(*document, mask)])


def _attend_in_pieces(
    queries: Tensor, memory: Tensor, positions: Tensor, own: Tensor | None, mask: SlotMask | None
) -> Iterator[Tensor]:
    """A few rows at a time, so that a long document's scores fit in memory."""
    rows, slots, heads, _ = queries.shape
    if not rows:
        return
    scores = rows * slots * heads * memory.shape[2]
    recompute = torch.is_grad_enabled() and scores > KEPT_SCORES
    count = 1 + max(scores // PIECE_SCORES, rows // CPU_PIECE_ROWS if queries.is_cpu else 0)
    query_pieces = queries.chunk(count)
    own_pieces = [None] * len(query_pieces) if own is None else own.chunk(count)
    for piece, piece_positions, piece_own in zip(query_pieces, positions.chunk(count), own_pieces, strict=True):
        seen = memory[:, :, : int(piece_positions.max()) + 1] if queries.is_cpu else memory
        arguments = (piece, seen, piece_positions, piece_own, mask)
        yield checkpoint(_attend, *arguments, use_reentrant=False) if recompute else _attend(*arguments)


def _attend(queries: Tensor, memory: Tensor, positions: Tensor, own: Tensor | None, mask: SlotMask | None) -> Tensor:
    """Row r sees its `own` keys, and memory up to `positions[r]`."""
    rows, slots, heads, size = queries.shape
    _, kv_heads, length, _ = memory.shape
    window, causal = mask or (None, False)
    keys, values = memory.unbind()

    # All queries that share a key head form one matrix, so keys and values are never repeated.
    grouped = (queries * size**-0.5).unflatten(2, (kv_heads, -1))  # [rows, slots, kv_heads, group, size]
    grouped = grouped.permute(2, 0, 1, 3, 4).flatten(2, 3)  # [kv_heads, rows, slots * group, size]
    group = heads // kv_heads
    slot = torch.arange(slots * group, device=positions.device)[:, None] // group  # of each query in a row

    behind = positions[:, None, None] - torch.arange(length, device=positions.device)  # [rows, 1, length]
    # The mask is added by the matmul, which spares a pass over the scores and one over their gradient.
    bias = queries.new_zeros(rows, len(slot), length).masked_fill_(behind < 0, -torch.inf)
    if window:
        bias.masked_fill_(behind + 1 + slot >= window, -torch.inf)
    scores = torch.baddbmm(bias.flatten(0, 1), grouped.flatten(1, 2), keys.mT)  # [kv_heads, all queries, length]

    if own is None:
        mixed = scores.softmax(-1).to(values.dtype) @ values
    else:
        own_keys, own_values = own.permute(1, 3, 0, 2, 4)[:, :, :, None]  # each [kv_heads, rows, 1, keys, size]
        own_scores = (grouped[:, :, :, None] * own_keys).sum(-1)  # [kv_heads, rows, slots * group, keys]
        if causal:
            own_scores = own_scores.masked_fill(torch.arange(own.shape[2], device=slot.device) > slot, -torch.inf)
        weights = torch.cat([scores, own_scores.flatten(1, 2)], dim=-1).softmax(-1).to(values.dtype)
        weights, own_weights = weights.split([length, own.shape[2]], dim=-1)
        from_own = (own_weights.view_as(own_scores)[..., None] * own_values).sum(-2)
        mixed = weights @ values + from_own.flatten(1, 2)

    mixed = mixed.view(kv_heads, rows, slots, -1)  # [kv_heads, rows, slots, group * size]
    return mixed.permute(1, 2, 0, 3).flatten(2)  # [rows, slots, heads * size]
