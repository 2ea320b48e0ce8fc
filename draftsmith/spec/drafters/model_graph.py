"""A draft model in passes of fixed shapes, so that the graph of a round can hold it."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.ops.attention import AttentionMetadata
from draftsmith.ops.sampling import topk_logprobs
from draftsmith.spec.drafters.base import Candidates, DraftBatch, DraftInputs, Frontier
from draftsmith.spec.drafters.head import NEW_POSITIONS
from draftsmith.spec.drafters.model import MAX_DEPTH, SHARPNESS, ModelDrafter
from draftsmith.target.backends.native_torch import TorchBackend
from draftsmith.target.target import Target


class GraphModel(ModelDrafter):
    """Each round reads the last tokens up to the root, as reading a token again changes nothing."""

    capturable = True

    @staticmethod
    def can_run(model: Target) -> bool:
        return model.backend.captures and not model.backend.state_shape

    def prepare(self, batch: DraftBatch) -> Hashable:
        batch = self._within_context(batch)
        if (batch.lengths + 1 - self.lengths[batch.indices] > NEW_POSITIONS).any():
            self.catch_up(batch)
        self.lengths[batch.indices] = batch.lengths + 1
        return None

    def begin(self, inputs: DraftInputs) -> None:
        self._inputs = inputs
        self._parents = []
        self._has_room = inputs.lengths + MAX_DEPTH < self.model.spec.context  # [sequences, 1]

    def expand(self, frontier: Frontier, count: int) -> Candidates:
        logits = self._logits_after(frontier)
        logprobs, ids = topk_logprobs(logits.flatten(0, 1) * SHARPNESS, count)
        shape = (*frontier.tokens.shape, -1)
        return Candidates(ids.view(shape), logprobs.exp().view(shape) * self._has_room[..., None])

    def distributions(self, frontier: Frontier, temperatures: Tensor) -> Tensor:
        return (self._logits_after(frontier)[:, 0].float() / temperatures).softmax(-1).where(self._has_room, 0)

    def _logits_after(self, frontier: Frontier) -> Tensor:
        """`[sequences, width, the target's vocabulary]`"""
        _, block_tables, lengths, _ = inputs = self._inputs
        if frontier.depth:
            tokens = frontier.tokens
            earlier = self._add_nodes(frontier)
            columns = lengths + 1 + earlier + torch.arange(tokens.shape[1], device=tokens.device)
            parents = torch.cat(self._parents, dim=1)
            metadata = AttentionMetadata(block_tables, columns, tree_starts=lengths + 1, parents=parents)
        else:
            columns = inputs._replace(lengths=lengths + 1).last_columns(NEW_POSITIONS)
            tokens = inputs.tokens_at(columns)
            metadata = AttentionMetadata(block_tables, columns)
        backend = self.model.backend
        assert isinstance(backend, TorchBackend)
        logits, _ = backend.forward_padded(self.runner.cache, self._known(tokens), metadata, last=not frontier.depth)
        return F.pad(logits, (0, self.vocab_size - logits.shape[2]), value=-torch.inf)
