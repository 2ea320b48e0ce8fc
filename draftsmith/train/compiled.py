"""The head's forward and backward passes as one compiled graph, for batches of one shape."""

from dataclasses import replace

import torch
from torch import Tensor

from draftsmith.heads.base import Head
from draftsmith.heads.flex import TOLERANCE, largest_error
from draftsmith.train.batches import Batch
from draftsmith.train.objective import unroll


class CompiledStates:
    """`unroll`. A batch that has outgrown `shape` runs uncompiled, so nothing is ever compiled again."""

    def __init__(self, shape: list[int]) -> None:
        self.shape = shape
        self._graph = torch.compile(unroll, fullgraph=True, dynamic=False)

    def fits(self, batch: Batch) -> bool:
        return [len(batch.roots), *(len(level.rows) for level in batch.levels)] == self.shape

    def __call__(self, head: Head, batch: Batch) -> list[Tensor]:
        if not self.fits(batch):
            return unroll(head, batch)
        # The fused attention does not read the documents' sizes, and a graph would hold for these alone.
        levels = [replace(level, counts=[]) for level in batch.levels]
        return self._graph(head, replace(batch, lengths=[], levels=levels))

    def compare(self, head: Head, batch: Batch) -> str | None:
        """How the compiled states and their gradients differ from the plain ones, if they do."""
        parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]

        def with_gradients(states: list[Tensor]) -> list[Tensor]:
            joined = torch.cat([state.flatten() for state in states]).float()
            # A normed state's square would have no gradient.
            gradients = torch.autograd.grad(joined.sin().sum(), parameters, materialize_grads=True)
            return [joined, torch.cat([gradient.flatten() for gradient in gradients])]

        error = largest_error(with_gradients(self(head, batch)), with_gradients(unroll(head, batch)))
        return None if error < TOLERANCE else f"its results differ by {error:.0%}"
