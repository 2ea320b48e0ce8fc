"""Drafting with a small language model."""

from collections.abc import Hashable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.ops.batch import Flags, ForwardBatch, Layout
from draftsmith.ops.kv_cache import CacheSize
from draftsmith.ops.sampling import topk_logprobs
from draftsmith.spec.drafters.base import CachedDrafter, Candidates, DraftBatch, Frontier, History
from draftsmith.target.runner import ModelRunner
from draftsmith.target.target import Target
from draftsmith.transfers import select_rows, send

MAX_DEPTH = 8
# Logits are multiplied by this: the model's own probabilities understate how often its best token is the target's.
SHARPNESS = 2.0


class ModelDrafter(CachedDrafter):
    """Runs the draft model over each depth of the trees. It rests on a sequence that has outgrown its context."""

    name = "model"
    depth = MAX_DEPTH
    caches_nodes = True

    def __init__(self, model: Target, vocab_size: int) -> None:
        """`vocab_size` is the target's. The two models may pad their vocabularies to different sizes."""
        if not model.backend.verifies_trees:
            raise UserError(f"{model.spec.name} cannot grow trees. Choose a drafter.model that can, such as a Qwen.")
        self.model = model
        self.attention = model.backend.attention
        self.vocab_size = vocab_size

    def allocate(self, size: CacheSize, history: History) -> None:
        super().allocate(size, history)
        self.runner = ModelRunner(self.model.backend, (), CacheSize(size.sequences, size.blocks, size.lookahead))

    def admit(self, index: int, blocks: list[int], length: int) -> None:
        if self.runner.states:  # The prefix cache keeps only the target's recurrent states.
            self.runner.states.reset(index)
            length = 0
        super().admit(index, blocks, length)

    def copy_block(self, source: int, destination: int) -> None:
        self.runner.cache.copy_block(source, destination)

    def catch_up(self, batch: DraftBatch) -> None:
        batch = self._within_context(batch)
        for layout in self.claim_missing(batch, batch.lengths - 1):
            self._prefill(layout)

    def prepare(self, batch: DraftBatch) -> Hashable:
        self._fits = batch.lengths + MAX_DEPTH < self.model.spec.context
        self._batch = batch
        #: For each depth below the root, its nodes' parents, counted through all nodes that are in the cache.
        self._parents: list[Tensor] = []
        return None

    def expand(self, frontier: Frontier, count: int) -> Candidates:
        logits, wanted = self._logits(frontier)
        logprobs, ids = topk_logprobs(logits * SHARPNESS, count)
        return Candidates(_padded(ids, wanted), _padded(logprobs.exp(), wanted))

    def distributions(self, frontier: Frontier, temperatures: Tensor) -> Tensor:
        """`[sequences, vocabulary]`, after the one node of each chain. It is 0 where the model rests."""
        logits, wanted = self._logits(frontier)
        return (_padded(logits, wanted)[:, 0].float() / temperatures).softmax(-1) * send(wanted, logits.device)

    def _logits(self, frontier: Frontier) -> tuple[Tensor, Flags]:
        """`[rows, the target's vocabulary]`, and which nodes of the frontier those rows are."""
        counts = frontier.counts * self._fits
        wanted = np.arange(frontier.tokens.shape[1]) < counts[:, None]
        device = frontier.tokens.device
        earlier = self._add_nodes(frontier) if frontier.depth else 0
        if not wanted.any():
            return torch.zeros(0, self.vocab_size, device=device), wanted
        if frontier.depth:
            indices, block_tables, lengths = self._batch
            layout = Layout(indices, block_tables, lengths + 1 + earlier, counts, counts, earlier + counts)
            tokens = select_rows(frontier.tokens.flatten(), wanted.ravel())
            parents = select_rows(torch.cat(self._parents, dim=1), counts > 0)
            logits = self.runner.run(ForwardBatch(layout.select(counts > 0), self._known(tokens), parents)).logits
        else:
            logits = self._read_roots(self._within_context(self._batch))
        # A negative amount of padding cuts off the ids that the target lacks.
        return F.pad(logits.to(device), (0, self.vocab_size - logits.shape[1]), value=-torch.inf), wanted

    def _add_nodes(self, frontier: Frontier) -> int:
        """Note the parents of a frontier below the root. Returns how many nodes were in the cache before it."""
        earlier = sum(parents.shape[1] for parents in self._parents)
        # The root is a committed token, so its children have -1.
        last_depth_start = earlier - self._parents[-1].shape[1] if self._parents else -1
        self._parents.append(frontier.parents + last_depth_start)
        return earlier

    def _read_roots(self, batch: DraftBatch) -> Tensor:
        """Commit the tokens that were accepted since its last round, the root last."""
        self.lengths[batch.indices] = np.minimum(self.lengths[batch.indices], batch.lengths)
        return torch.cat([self._prefill(layout) for layout in self.claim_missing(batch, batch.lengths + 1, logits=1)])

    def _prefill(self, layout: Layout) -> Tensor:
        tokens = self.history.read("tokens", send(layout.addresses, self.history.tensors["tokens"].device))
        logits = self.runner.run(ForwardBatch(layout, self._known(tokens))).logits
        self.runner.commit(layout)
        return logits

    def _within_context(self, batch: DraftBatch) -> DraftBatch:
        fits = batch.lengths + MAX_DEPTH < self.model.spec.context
        return DraftBatch(*(array[fits] for array in batch))

    def _known(self, tokens: Tensor) -> Tensor:
        """An id that the draft model lacks is read as its last one, which can only spoil a draft."""
        return tokens.clamp(max=self.model.spec.vocab_size - 1)


def _padded(rows: Tensor, wanted: Flags) -> Tensor:
    """`[*wanted.shape, ...]`, with `rows` where it is set, and zeros elsewhere."""
    if not wanted.all():
        zeros = rows.new_zeros(wanted.size, *rows.shape[1:])
        rows = zeros.index_copy(0, send(np.flatnonzero(wanted), rows.device), rows)
    return rows.unflatten(0, wanted.shape)
