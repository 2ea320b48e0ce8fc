"""What a head's rows may attend to. Training and decoding differ only in the context they pass."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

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
        owned = [None] * len(self.rows) if own is None else own.split(self.rows)
        memories, positions = self.memory[layer].split(self.lengths, dim=2), self.positions.split(self.rows)
        documents = zip(queries.split(self.rows), memories, positions, owned, strict=True)
        return torch.cat([piece for document in documents for piece in _attend_in_pieces(*document)])


class CachedContext(Context):
    """One growing document of `length` positions. The rows are its newest ones, or else all stand at its end."""

    def __init__(self, memory: Memory, positions: Tensor, length: int, causal: bool) -> None:
        super().__init__(memory, positions)
        self.length, self.causal = length, causal

    def store(self, layer: int, keys_values: Tensor) -> None:
        fresh, start = keys_values[:, :, 0].permute(1, 2, 0, 3), self.length - len(keys_values)
        old = self.memory.get(layer)
        if old is None or old.shape[2] < self.length:
            self.memory[layer] = fresh.new_empty((2, fresh.shape[1], self.length * 3 // 2 + 256, fresh.shape[3]))
            if old is not None:
                self.memory[layer][:, :, :start] = old[:, :, :start]
        self.memory[layer][:, :, start : self.length] = fresh

    def attend(self, layer: int, queries: Tensor, own: Tensor | None) -> Tensor:
        memory = self.memory[layer][:, :, : self.length]
        if self.causal:
            return torch.cat(_attend_in_pieces(queries, memory, self.positions, own))
        return _attend(queries, memory, None, own)
