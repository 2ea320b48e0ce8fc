"""Drafting with any head in torch: one step of the head for each depth of the trees."""

from collections.abc import Hashable

import torch
from torch import Tensor

from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import PagedContext
from draftsmith.ops.attention import AttentionMetadata, PaddedShape, PagedAttention, attention_metadata
from draftsmith.ops.batch import addresses_of
from draftsmith.ops.kv_cache import CacheSize, KVCache
from draftsmith.ops.sampling import topk_logprobs
from draftsmith.spec.drafters.base import Candidates, DraftBatch, DraftInputs, Frontier, History
from draftsmith.spec.drafters.head import NEW_POSITIONS, HeadDrafter
from draftsmith.transfers import send, to_device


class TorchHead(HeadDrafter):
    """A node's own keys along its path travel in the head's carry, so only committed positions are cached."""

    capturable = True

    def __init__(self, head: Head, attention: type[PagedAttention] = PagedAttention) -> None:
        super().__init__(head)
        self.attention = attention

    def allocate(self, size: CacheSize, history: History) -> None:
        super().allocate(size, history)
        self.cache = KVCache(size, self.device)

    def copy_block(self, source: int, destination: int) -> None:
        self.cache.copy_block(source, destination)

    def catch_up(self, batch: DraftBatch) -> None:
        for layout in self.claim_missing(batch, batch.lengths - 1):
            shape = PaddedShape.around(layout)
            on_host = attention_metadata(layout, None, shape)
            metadata = AttentionMetadata._make(
                part if part is None else to_device(part, self.device) for part in on_host
            )
            following = addresses_of(layout.block_tables, layout.row_sequences, layout.columns + 1)
            self.head.remember(
                self.features(send(layout.addresses, self.device)),
                self.history.read("tokens", send(following, self.device)),
                PagedContext(self.attention(self.cache, metadata, shape.columns)),
            )

    def prepare(self, batch: DraftBatch) -> Hashable:
        new = int((batch.lengths - self.lengths[batch.indices]).max())
        if new > NEW_POSITIONS:
            self.catch_up(batch)
            new = 1
        self.lengths[batch.indices] = batch.lengths
        # Taking in a position again changes nothing, and lets one graph serve every round.
        self._new = NEW_POSITIONS if self.captured else max(1, new)
        return self._new

    def begin(self, inputs: DraftInputs) -> None:
        self._inputs = inputs
        columns = inputs.last_columns(self._new)
        attention = self.attention(self.cache, AttentionMetadata(inputs.block_tables, columns))
        roots = inputs.tokens_at(columns + 1)  # [sequences, new positions]
        # A head never commits, so its slots are the addresses of the history too.
        summaries = self.head.remember(self.features(attention.slots), roots.flatten(), PagedContext(attention))
        self._context = self._context_of(width=1)
        self._carry: Carry = self.head.begin(attention.as_padded(summaries)[:, -1], roots[:, -1], self._context)

    def expand(self, frontier: Frontier, count: int) -> Candidates:
        head = self.head
        sequences, width = frontier.tokens.shape
        tokens = frontier.tokens
        if not head.path_dependent:
            tokens = tokens[:, :1]  # One row serves a tree's whole depth.
        elif frontier.depth:
            last_width = len(self._carry[0]) // sequences
            rows = frontier.parents + last_width * torch.arange(sequences, device=self.device)[:, None]
            self._carry = tuple(part.index_select(0, rows.flatten()) for part in self._carry)
            if width != last_width:
                self._context = self._context_of(width)
        state, self._carry = head.step(self._carry, tokens.flatten(), frontier.depth, self._context)
        parts = self._likeliest(state, frontier.depth, count)
        return Candidates(*(part.unflatten(0, tokens.shape).expand(-1, width, -1) for part in parts))

    def _context_of(self, width: int) -> PagedContext:
        """For `width` rows in each sequence, which all stand at its last position."""
        columns = (self._inputs.lengths - 1).expand(-1, width)
        return PagedContext(self.attention(self.cache, AttentionMetadata(self._inputs.block_tables, columns)))

    def _likeliest(self, state: Tensor, depth: int, count: int) -> tuple[Tensor, Tensor]:
        """Tokens and their probabilities, each `[rows, count]`."""
        logprobs, draft_ids = topk_logprobs(self.head.logits(state, depth), count)
        probabilities = logprobs.exp()
        confidence = self.head.confidence(state)
        if confidence is not None:
            # Where the head is less confident than its best token says, take the geometric mean of the two.
            ratio = confidence.sigmoid()[:, None] / probabilities[:, :1]  # [rows, 1]
            probabilities = probabilities * ratio.clamp(max=1).sqrt()
        return self.head.vocabulary[draft_ids], probabilities
