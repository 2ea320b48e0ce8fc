"""What a runtime has to provide: one forward pass over a preallocated cache."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig


class Output(NamedTuple):
    """Logits `[rows, vocabulary]` and features `[rows, layers, width]`."""

    logits: Tensor
    features: Tensor

    @staticmethod
    def join(outputs: list["Output"], every_logit: bool) -> "Output":
        """All the features, with the logits of every output or of the last alone."""
        logits = torch.cat([output.logits for output in outputs]) if every_logit else outputs[-1].logits
        return Output(logits, torch.cat([output.features for output in outputs]))


@dataclass
class Step:
    """New tokens for the cache slots from `first_slot` on. All tensors are on the CPU.

    Sequence `i` writes its rows from cache row `starts[i]` on. Attention is causal unless `ancestors` is given: then
    there is one sequence, whose newest `pending` cache rows (the new ones included) form a tree. A node's position
    is its depth after the committed tokens, so positions and cache rows differ only in a tree.
    """

    tokens: Tensor  # [sequences, rows]
    positions: Tensor  # [sequences, rows]
    starts: Tensor  # [sequences]
    first_slot: int = 0
    logit_rows: int = 1  # logits are wanted for this many last rows of each sequence
    ancestors: Tensor | None = None  # [rows, pending]: whether a row sees a pending node, as it sees itself
    pending_positions: Tensor | None = None  # [pending]

    @classmethod
    def causal(cls, tokens: list[int], start: int, slot: int = 0, logit_rows: int = 1) -> "Step":
        """The next tokens of one sequence, which has `start` tokens in the cache."""
        positions = torch.arange(start, start + len(tokens))
        return cls(torch.tensor([tokens]), positions[None], torch.tensor([start]), slot, logit_rows)

    @property
    def end(self) -> int:
        """The cache rows that the longest sequence fills after this step."""
        return max(self.starts.tolist()) + self.tokens.shape[1]

    def cache_rows(self, device: torch.device) -> Tensor:
        """Where each token's key and value are written, as `[sequences, rows]`."""
        return (self.starts[:, None] + torch.arange(self.tokens.shape[1])).to(device)

    def visible(self, span: int, window: int | None, device: torch.device) -> Tensor:
        """Which of the first `span` cache rows each row attends to, as `[sequences, rows, span]`."""
        key_positions = torch.arange(span, device=device)
        visible = key_positions <= self.cache_rows(device)[..., None]
        if self.ancestors is not None and self.pending_positions is not None:
            tree = slice(self.end - self.ancestors.shape[1], self.end)
            visible[0, :, tree] = self.ancestors.to(device)
            key_positions[tree] = self.pending_positions.to(device)
        if window:
            # A sliding window counts positions, not cache rows.
            distances = self.positions.to(device)[..., None] - key_positions
            visible &= distances < window
        return visible


class KVCache:
    """Keys and values in blocks shaped `[..., slots, heads, capacity, head size]`. A slot holds one sequence."""

    def __init__(self, slots: int, capacity: int, blocks: list[Tensor]) -> None:
        self.slots = slots
        self.capacity = capacity
        self.blocks = blocks

    def move_rows(self, rows: list[int], start: int) -> None:
        """Gather `rows` into consecutive rows from `start` on."""
        for block in self.blocks:
            block[..., start : start + len(rows), :] = block[..., index_for(block, rows), :]

    def take_over(self, smaller: "KVCache") -> None:
        """Copy in all the rows of a cache that this one replaces."""
        for block, old in zip(self.blocks, smaller.blocks, strict=True):
            block[..., : smaller.capacity, :] = old[..., : smaller.capacity, :]

    def copy_slot(self, source: int, destination: int, length: int) -> None:
        """Copy the first `length` rows of one slot to another."""
        for block in self.blocks:
            block[..., destination, :, :length, :] = block[..., source, :, :length, :]


class Backend(Protocol):
    """A runtime that verifies trees and steps batches. Users see its `name`, and tuning.json is keyed on it."""

    @property
    def name(self) -> str: ...

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        """An empty cache for `slots` sequences of at least `capacity` rows."""
        ...

    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        """Run `step`, with the hidden states `layers` as features. The rows of all sequences are concatenated."""
        ...


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask `[sequences, 1, rows, span]` that is added to attention's scores."""
    mask = torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype)
    return mask.masked_fill_(visible, 0)[:, None]


def index_for(tensor: Tensor, rows: list[int]) -> Tensor:
    """`rows` as an index on the device of `tensor`. Indexing with the list itself would wait for the device."""
    return torch.tensor(rows).to(tensor.device, non_blocking=True)


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's sliding window, or None for full attention."""
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return [window] * config.num_hidden_layers
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]


def stack_features(states: list[Tensor], logits: Tensor, rows: int) -> Tensor:
    """Hidden states as `[rows, layers, width]`, on the device of the logits, as a model may span several."""
    if not states:
        return logits.new_empty((rows, 0, 0))
    return torch.stack([state.reshape(rows, -1).to(logits.device) for state in states], dim=1)
