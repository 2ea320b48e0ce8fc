"""Drafting with a trained head."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from draftsmith.decode.tree import Drafter, Guesses, Node
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import CachedContext, Memory
from draftsmith.target.backends.base import index_for
from draftsmith.target.signals import topk_logprobs


class HeadDrafter(Drafter):
    name = "head"

    def __init__(self, head: Head) -> None:
        """`head` comes from `HeadRuntime`."""
        self.head, self.depth, self.taps = head, head.depth, tuple(sorted(set(head.taps)))
        self.order = None if head.taps == self.taps else [self.taps.index(tap) for tap in head.taps]
        self.device, self.vocabulary = head.vocabulary.device, head.vocabulary.tolist()
        self.memory: Memory = {}
        self.length = 0
        self.tokens: list[int] = []
        self.unread: list[Tensor] = []
        self.summary = torch.empty(0)
        self.carry: Carry = ()

    def observe(self, tokens: list[int], features: Tensor) -> None:
        self.tokens = tokens
        self.unread.append(features)

    def take_unread(self) -> tuple[Tensor, int]:
        """The features that are waiting, in the head's order of layers, and the position of the first."""
        features, self.unread = torch.cat(self.unread).to(self.head.dtype), []
        start, self.length = self.length, self.length + len(features)
        return features if self.order is None else features[:, index_for(features, self.order)], start

    def catch_up(self) -> None:
        if self.unread:
            self._remember(*self.take_unread())

    def _remember(self, features: Tensor, start: int) -> None:
        roots = torch.tensor(self.tokens[start + 1 : self.length + 1], device=self.device)
        context = CachedContext(self.memory, torch.arange(start, self.length, device=self.device), self.length, True)
        self.summary = self.head.remember(features, roots, context)[-1:]

    def cache(self) -> list[Tensor]:
        return list(self.memory.values())

    def rewind(self, length: int) -> None:
        if length > self.length:
            self.catch_up()
        self.length, self.unread = length, []

    def _states(self, nodes: list[Node]) -> Tensor:
        """Step the head at one level of nodes."""
        self.catch_up()
        head, depth = self.head, nodes[0].depth
        stepped = nodes if head.path_dependent else nodes[:1]
        tokens = torch.tensor([node.token for node in stepped], device=self.device)
        context = CachedContext(self.memory, torch.full_like(tokens, self.length - 1), self.length, False)
        if depth == 0:
            self.carry = head.begin(self.summary, tokens, context)
        elif head.path_dependent:
            parents = [node.parent.notes[self.name] for node in nodes if node.parent]
            if parents != list(range(len(self.carry[0]))):
                rows = torch.tensor(parents, device=self.device)
                self.carry = tuple(part.index_select(0, rows) for part in self.carry)
        state, self.carry = head.step(self.carry, tokens, depth, context)
        for row, node in enumerate(nodes):
            node.notes[self.name] = row
        return state

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        state = self._states(nodes)
        # One transfer from the device.
        guesses = self.as_guesses(self.score(state, nodes[0].depth, count).tolist())
        return guesses if self.head.path_dependent else guesses * len(nodes)

    def score(self, state: Tensor, depth: int, count: int) -> Tensor:
        """`[rows, 2, count]`: places in the draft vocabulary, which float32 holds exactly, and their chances."""
        logprobs, ids = topk_logprobs(self.head.logits(state, depth), count)
        chances = logprobs.exp()
        if (confidence := self.head.confidence(state)) is not None:
            chances = chances * (confidence.sigmoid()[:, None] / chances[:, :1]).clamp(max=1).sqrt()
        return torch.stack([ids.float(), chances], dim=1)

    def as_guesses(self, rows: Iterable[Any]) -> list[Guesses]:
        return [[(self.vocabulary[int(i)], p) for i, p in zip(*row, strict=True) if p >= 0] for row in rows]
