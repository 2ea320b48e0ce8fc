"""Many sequences on the target at once, for continuous batching."""

from collections.abc import Callable
from typing import Protocol

import torch

from draftsmith.target.backends.base import Backend, Output, Step
from draftsmith.target.session import Session, prefill_chunks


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
    """Sequences in the first slots of one cache, which step together in one pass.

    `prefix` is the opening that the chat template gives every prompt. It is run once, in an extra slot, and copied.
    """

    def __init__(self, backend: Backend, slots: int, capacity: int, layers: tuple[int, ...], prefix: list[int]) -> None:
        self.backend = backend
        self.layers = layers
        self.cache = backend.new_cache(slots + 1, capacity)
        self.lengths: list[int] = []
        self.prefix = prefix
        self.prefix_slot = slots
        self.prefix_outputs = self._prefill(self.prefix_slot, prefix, start=0)

    def _prefill(self, slot: int, tokens: list[int], start: int) -> list[Output]:
        steps = (Step.causal(chunk, position, slot) for position, chunk in prefill_chunks(tokens, start))
        return [self.backend.forward(step, self.cache, self.layers) for step in steps]

    def add(self, tokens: list[int]) -> Output:
        slot = len(self.lengths)
        self.lengths.append(len(tokens))
        shared = len(self.prefix)
        if tokens[:shared] == self.prefix:
            self.cache.copy_slot(self.prefix_slot, slot, shared)
            outputs = self.prefix_outputs + self._prefill(slot, tokens, start=shared)
        else:
            outputs = self._prefill(slot, tokens, start=0)
        return Output.join(outputs, every_logit=False)

    def step(self, tokens: list[int]) -> Output:
        starts = torch.tensor(self.lengths)
        self.lengths = [length + 1 for length in self.lengths]
        step = Step(tokens=torch.tensor(tokens)[:, None], positions=starts[:, None], starts=starts)
        return self.backend.forward(step, self.cache, self.layers)

    def remove(self, index: int) -> None:
        last_length = self.lengths.pop()
        last_slot = len(self.lengths)
        if index < last_slot:
            self.cache.copy_slot(last_slot, index, last_length)
            self.lengths[index] = last_length


class SerialSlots:
    """One session for each sequence, for models that cannot share a batch at different lengths."""

    def __init__(self, new_session: Callable[[], Session]) -> None:
        self.new_session = new_session
        self.sessions: list[Session] = []

    def add(self, tokens: list[int]) -> Output:
        session = self.new_session()
        self.sessions.append(session)
        return session.prefill(tokens)

    def step(self, tokens: list[int]) -> Output:
        outputs = [session.prefill([token]) for session, token in zip(self.sessions, tokens, strict=True)]
        return Output.join(outputs, every_logit=True)

    def remove(self, index: int) -> None:
        self.sessions[index] = self.sessions[-1]
        self.sessions.pop()
