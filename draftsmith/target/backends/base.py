"""What a runtime has to provide: one forward pass over a preallocated cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Output(NamedTuple):
    """Logits `[rows, vocabulary]` and features `[rows, layers, width]`."""

    logits: Tensor
    features: Tensor


@dataclass
class Step:
    """New tokens for consecutive cache slots. All tensors are on the CPU.

    Sequence `i` writes its rows from `starts[i]` on. Attention is causal unless `ancestors` is given: then there is
    one sequence, whose newest `pending` cache rows (the new ones included) form a tree.
    """

    tokens: Tensor  # [sequences, rows]
    positions: Tensor  # [sequences, rows]
    starts: Tensor  # [sequences]
    first_slot: int = 0
    logit_rows: int = 1  # logits are wanted for this many last rows of each sequence
    ancestors: Tensor | None = None  # [rows, pending]
    pending_positions: Tensor | None = None  # [pending]

    @property
    def end(self) -> int:
        return max(self.starts.tolist()) + self.tokens.shape[1]

    def places(self, device: torch.device) -> Tensor:
        return (self.starts[:, None] + torch.arange(self.tokens.shape[1])).to(device)

    def visible(self, span: int, window: int | None, device: torch.device) -> Tensor:
        """What each row attends to, as `[sequences, rows, span]`. Windows count positions, not cache rows."""
        key_positions = torch.arange(span, device=device)
        visible = key_positions <= self.places(device)[..., None]
        if self.ancestors is not None and self.pending_positions is not None:
            tree = slice(self.end - self.ancestors.shape[1], self.end)
            visible[0, :, tree] = self.ancestors.to(device)
            key_positions[tree] = self.pending_positions.to(device)
        if window:
            visible &= self.positions.to(device)[..., None] - key_positions < window
        return visible


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask `[sequences, 1, rows, span]` that is added to attention's scores."""
    return torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)[:, None]


def index_for(tensor: Tensor, rows: list[int]) -> Tensor:
    """Indexing with the list itself would wait for the device."""
    return torch.tensor(rows).to(tensor.device, non_blocking=True)


class KVCache:
    """Keys and values in blocks shaped `[..., slots, heads, capacity, head size]`."""

    def __init__(self, slots: int, capacity: int, blocks: list[Tensor]) -> None:
        self.slots, self.capacity, self.blocks = slots, capacity, blocks

    def move_rows(self, rows: list[int], start: int) -> None:
        for block in self.blocks:
            block[..., start : start + len(rows), :] = block[..., index_for(block, rows), :]

    def take_over(self, smaller: "KVCache") -> None:
        for block, old in zip(self.blocks, smaller.blocks, strict=True):
            block[..., : smaller.capacity, :] = old[..., : smaller.capacity, :]

    def copy_slot(self, source: int, destination: int, length: int) -> None:
        for block in self.blocks:
            block[..., destination, :, :length, :] = block[..., source, :, :length, :]


class Backend(Protocol):
    name: str

    def new_cache(self, slots: int, capacity: int) -> KVCache: ...

    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        """Run `step`; the rows of all sequences are concatenated in the output."""
        ...


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def stack_features(states: list[Tensor], logits: Tensor, rows: int) -> Tensor:
    if not states:
        return logits.new_empty((rows, 0, 0))
    return torch.stack([state.reshape(rows, -1).to(logits.device) for state in states], dim=1)
