"""One sequence on the target: prefill, verify a tree, keep a path."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from draftsmith.target.backends.base import Backend, KVCache, Output, Step

#: Prompts go through in chunks of this many tokens, which bounds the memory of masks and activations.
PREFILL_ROWS = 512
#: A cache starts with this many rows, and has at least as many free after it grows.
SPARE_ROWS = 256


def prefill_chunks(tokens: list[int], start: int = 0) -> Iterator[tuple[int, list[int]]]:
    """The position and the tokens of each chunk in which `tokens[start:]` are prefilled."""
    for position in range(start, len(tokens), PREFILL_ROWS):
        yield position, tokens[position : position + PREFILL_ROWS]


class Session(ABC):
    """`tokens` are committed. `verify` adds pending nodes, and `keep` commits one path through them."""

    def __init__(self, layers: tuple[int, ...]) -> None:
        self.layers = layers
        self.tokens: list[int] = []
        self.pending: list[int] = []

    def prefill(self, tokens: list[int], every_logit: bool = False) -> Output:
        """Commit `tokens`. Features come for all of them, logits for the last unless `every_logit`."""
        outputs = []
        for _, chunk in prefill_chunks(tokens):
            outputs.append(self._append(chunk, logit_rows=len(chunk) if every_logit else 1))
            self.tokens += chunk
        return Output.join(outputs, every_logit)

    @abstractmethod
    def _append(self, tokens: list[int], logit_rows: int) -> Output:
        """Run `tokens` after the committed ones, with logits for the last `logit_rows`."""

    @abstractmethod
    def verify(self, tokens: list[int], parents: list[int]) -> Output:
        """Add pending nodes. Parents are indices among all pending nodes, and -1 follows the committed tokens."""

    @abstractmethod
    def keep(self, path: list[int]) -> None:
        """Commit the pending nodes on `path`, and drop the others."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens; `tokens` tells how many were kept."""


class TreeSession(Session):
    """A sequence on a backend. Its cache holds the committed tokens, and then the pending nodes in their order."""

    def __init__(self, backend: Backend, layers: tuple[int, ...]) -> None:
        super().__init__(layers)
        self.backend = backend
        self.cache: KVCache = backend.new_cache(slots=1, capacity=SPARE_ROWS)
        # For each pending node, the nodes on the way to it, itself included.
        self._paths: list[list[int]] = []

    def _run(self, step: Step) -> Output:
        if step.end > self.cache.capacity:
            capacity = max(step.end + SPARE_ROWS, self.cache.capacity * 3 // 2)
            grown = self.backend.new_cache(slots=1, capacity=capacity)
            grown.take_over(self.cache)
            self.cache = grown
        return self.backend.forward(step, self.cache, self.layers)

    def _append(self, tokens: list[int], logit_rows: int) -> Output:
        return self._run(Step.causal(tokens, start=len(self.tokens), logit_rows=logit_rows))

    def verify(self, tokens: list[int], parents: list[int]) -> Output:
        committed = len(self.tokens)
        first_new = len(self.pending)
        self.pending += tokens
        # The tree attention mask of SpecInfer and Medusa. NumPy indexes small arrays much faster than torch.
        ancestors = np.zeros((len(tokens), len(self.pending)), dtype=bool)
        for row, parent in enumerate(parents):
            parent_path = self._paths[parent] if parent >= 0 else []
            path = [*parent_path, first_new + row]
            self._paths.append(path)
            ancestors[row, path] = True
        pending_positions = torch.tensor([committed + len(path) - 1 for path in self._paths])
        step = Step(
            tokens=torch.tensor([tokens]),
            positions=pending_positions[None, first_new:],
            starts=torch.tensor([committed + first_new]),
            logit_rows=len(tokens),
            ancestors=torch.from_numpy(ancestors),
            pending_positions=pending_positions,
        )
        return self._run(step)

    def keep(self, path: list[int]) -> None:
        committed = len(self.tokens)
        # A path that starts 0, 1, 2 has those rows where they belong already.
        in_place = sum(node == depth for depth, node in enumerate(path))
        if in_place < len(path):
            self.cache.move_rows([committed + node for node in path[in_place:]], start=committed + in_place)
        self.tokens += [self.pending[node] for node in path]
        self.pending = []
        self._paths = []

    def rewind(self, length: int) -> None:
        self.keep([])
        del self.tokens[length:]
