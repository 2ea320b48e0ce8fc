"""Many sequences on the target at once, for continuous batching."""

from collections.abc import Callable
from typing import Protocol

import torch

from draftsmith.target.backends.base import Backend, Output, Step
from draftsmith.target.session import PREFILL_ROWS, Session


def _join(outputs: list[Output], last_logits: bool) -> Output:
    logits = outputs[-1].logits if last_logits else torch.cat([output.logits for output in outputs])
    return Output(logits, torch.cat([output.features for output in outputs]))


class Slots(Protocol):
    """A list of live sequences."""

    def add(self, tokens: list[int]) -> Output:
        """Append a sequence; features come for all its tokens, logits for the last."""
        ...

    def step(self, tokens: list[int]) -> Output:
        """Feed one token to each sequence."""
        ...

    def remove(self, index: int) -> None:
        """Drop a sequence and move the last one into its place."""
        ...


class BatchedSlots:
    def __init__(self, backend: Backend, slots: int, capacity: int, layers: tuple[int, ...], prefix: list[int]) -> None:
        self.backend, self.layers, self.prefix = backend, layers, prefix
        self.cache = backend.new_cache(slots + 1, capacity)
        self.lengths: list[int] = []
        # The spare slot holds the opening that the chat template gives every prompt.
        self.spare = slots
        self.prefix_outputs = self._prefill(self.spare, prefix, 0)

    def _prefill(self, slot: int, tokens: list[int], done: int) -> list[Output]:
        outputs = []
        for start in range(done, len(tokens), PREFILL_ROWS):
            piece = torch.tensor([tokens[start : start + PREFILL_ROWS]])
            step = Step(piece, start + torch.arange(piece.shape[1])[None], torch.tensor([start]), slot)
            outputs.append(self.backend.forward(step, self.cache, self.layers))
        return outputs

    def add(self, tokens: list[int]) -> Output:
        slot, shared = len(self.lengths), len(self.prefix) if tokens[: len(self.prefix)] == self.prefix else 0
        self.lengths.append(len(tokens))
        self.cache.copy_slot(self.spare, slot, shared)
        return _join((self.prefix_outputs if shared else []) + self._prefill(slot, tokens, shared), last_logits=True)

    def step(self, tokens: list[int]) -> Output:
        starts = torch.tensor(self.lengths)
        self.lengths = [length + 1 for length in self.lengths]
        return self.backend.forward(
            Step(torch.tensor(tokens)[:, None], starts[:, None], starts), self.cache, self.layers
        )

    def remove(self, index: int) -> None:
        length = self.lengths.pop()
        if index < len(self.lengths):
            self.cache.copy_slot(len(self.lengths), index, length)
            self.lengths[index] = length


class SerialSlots:
    """One session for each sequence, for models that cannot share a batch at different lengths."""

    def __init__(self, new_session: Callable[[], Session]) -> None:
        self.new_session = new_session
        self.sessions: list[Session] = []

    def add(self, tokens: list[int]) -> Output:
        self.sessions.append(self.new_session())
        return self.sessions[-1].prefill(tokens)

    def step(self, tokens: list[int]) -> Output:
        outputs = [session.prefill([token]) for session, token in zip(self.sessions, tokens, strict=True)]
        return _join(outputs, last_logits=False)

    def remove(self, index: int) -> None:
        self.sessions[index] = self.sessions[-1]
        self.sessions.pop()
