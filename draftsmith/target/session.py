"""One sequence on the target: prefill, verify a tree, keep a path."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from draftsmith.target.backends.base import Backend, KVCache, Output, Step
from draftsmith.target.backends.generic import call_model

# Prompts go through in pieces, which bounds the memory of masks and activations.
PREFILL_ROWS = 512


class Session(ABC):
    """`tokens` are committed. `verify` adds pending nodes, and `keep` commits one path through them."""

    def __init__(self, layers: tuple[int, ...]) -> None:
        self.layers = layers
        self.tokens: list[int] = []
        self.pending: list[int] = []

    def prefill(self, tokens: list[int], every_logit: bool = False) -> Output:
        """Commit `tokens`. Features come for all of them, logits for the last unless `every_logit`."""
        outputs = []
        for start in range(0, len(tokens), PREFILL_ROWS):
            piece = tokens[start : start + PREFILL_ROWS]
            outputs.append(self._append(piece, len(piece) if every_logit else 1))
            self.tokens += piece
        logits = torch.cat([output.logits for output in outputs]) if every_logit else outputs[-1].logits
        return Output(logits, torch.cat([output.features for output in outputs]))

    @abstractmethod
    def _append(self, tokens: list[int], logit_rows: int) -> Output: ...

    @abstractmethod
    def verify(self, tokens: list[int], parents: list[int]) -> Output:
        """Parents count over all pending nodes; -1 follows the committed tokens."""

    @abstractmethod
    def keep(self, path: list[int]) -> None: ...

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens; `tokens` tells how many were kept."""


class TreeSession(Session):
    def __init__(self, backend: Backend, layers: tuple[int, ...]) -> None:
        super().__init__(layers)
        self.backend = backend
        self.cache: KVCache = backend.new_cache(1, 256)
        self.lineages: list[list[int]] = []

    def _run(self, step: Step) -> Output:
        if step.end > self.cache.capacity:
            grown = self.backend.new_cache(1, max(step.end + 256, self.cache.capacity * 3 // 2))
            grown.take_over(self.cache)
            self.cache = grown
        return self.backend.forward(step, self.cache, self.layers)

    def _append(self, tokens: list[int], logit_rows: int) -> Output:
        start = len(self.tokens)
        positions = torch.arange(start, start + len(tokens))[None]
        return self._run(Step(torch.tensor([tokens]), positions, torch.tensor([start]), logit_rows=logit_rows))

    def verify(self, tokens: list[int], parents: list[int]) -> Output:
        before = len(self.pending)
        self.pending += tokens
        ancestors = np.zeros((len(tokens), len(self.pending)), dtype=bool)
        for row, parent in enumerate(parents):
            self.lineages.append([*(self.lineages[parent] if parent >= 0 else []), before + row])
            ancestors[row, self.lineages[-1]] = True
        positions = torch.tensor([len(self.tokens) + len(lineage) - 1 for lineage in self.lineages])
        start = torch.tensor([len(self.tokens) + before])
        tree = torch.from_numpy(ancestors), positions
        return self._run(Step(torch.tensor([tokens]), positions[None, before:], start, 0, len(tokens), *tree))

    def keep(self, path: list[int]) -> None:
        start = len(self.tokens)
        placed = sum(node == index for index, node in enumerate(path))
        if placed < len(path):
            self.cache.move_rows([start + node for node in path[placed:]], start + placed)
        self.tokens += [self.pending[node] for node in path]
        self.pending, self.lineages = [], []

    def rewind(self, length: int) -> None:
        self.keep([])
        del self.tokens[length:]


class ChainSession(Session):
    """For models whose state is not a plain key-value cache. It uses their own cache and masks, and verifies chains."""

    def __init__(self, model: Any, layers: tuple[int, ...]) -> None:
        super().__init__(layers)
        self.model = model
        self.cache = DynamicCache(config=model.config)
        self.recording = False

    def _append(self, tokens: list[int], logit_rows: int) -> Output:
        output = call_model(self.model, torch.tensor([tokens]), self.cache, self.layers, logit_rows)
        if self.recording:
            self.cache.crop(0)
        return output

    def verify(self, tokens: list[int], parents: list[int]) -> Output:
        if self.pending or parents != list(range(-1, len(tokens) - 1)):
            raise ValueError("This model verifies one chain at a time.")
        self.cache.activate_past_recording(recurrent_states_to_keep=len(tokens))
        self.pending, self.recording = list(tokens), True
        return call_model(self.model, torch.tensor([tokens]), self.cache, self.layers, len(tokens))

    def keep(self, path: list[int]) -> None:
        self.cache.crop(len(path) - len(self.pending))
        self.tokens += self.pending[: len(path)]
        self.pending = []

    def rewind(self, length: int) -> None:
        # A recurrent state cannot be wound back, so any change starts afresh.
        if self.pending or length < len(self.tokens):
            self.cache, self.recording = DynamicCache(config=self.model.config), False
            self.tokens, self.pending = [], []
