"""Give a forward pass what its images change: embeddings, rotary positions, and what their tokens see."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.ops.batch import ForwardBatch, Integers, ancestors_of
from draftsmith.target.backends.base import Backend
from draftsmith.target.vision.spans import ImageSpan, Spans

CACHE_BYTES = 2**28


class ImageInputs:
    """It keeps the latest embeddings, as a prompt may take several passes, and an image may have many questions."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.cache: OrderedDict[tuple[str, str | None], Tensor] = OrderedDict()

    def add_to(self, batch: ForwardBatch, images: Sequence[Spans], salts: Sequence[str | None] = ()) -> ForwardBatch:
        """`images` and the cache's `salts` are those of each sequence. A chunk must end at a `chunk_end`."""
        if not any(images):
            return batch
        layout = batch.layout
        shifts = np.zeros((len(layout.columns), 3), dtype=np.int64)  # of each row's position in time, height and width
        sees_ahead = np.zeros_like(layout.columns)
        pieces: list[tuple[slice, Tensor]] = []
        salts = salts or [None] * len(images)
        for spans, salt, first_row, start, end in zip(
            images, salts, layout.first_rows, layout.starts, layout.ends, strict=True
        ):
            for place, span in spans.items():
                low, high = (min(max(column, start), end) for column in (place, place + span.length))
                rows = slice(first_row + low - start, first_row + high - start)
                shifts[rows.stop : first_row + end - start] += span.position_offset
                if low == high:
                    continue
                pieces.append((rows, self._embeddings(span, salt)[low - place : high - place]))
                inside = np.arange(low, high) - place
                if span.grid_width:
                    in_grid = np.stack([0 * inside, *np.divmod(inside, span.grid_width)], axis=1)
                    shifts[rows] += in_grid - inside[:, None]
                if span.bidirectional:
                    sees_ahead[rows] = inside[-1] - inside

        if shifts.any():
            positions = torch.from_numpy(_positions_in_text(batch)[:, None] + shifts)
            batch = replace(batch, positions=positions if pieces else positions[:, 0].contiguous())
        if sees_ahead.any():
            batch = replace(batch, sees_ahead=torch.from_numpy(sees_ahead))
        if pieces:
            embeddings = self.backend.embed(batch.tokens)
            # Text has zeros where an image has its DeepStack.
            embeddings = F.pad(embeddings, (0, pieces[0][1].shape[1] - embeddings.shape[1]))
            for rows, piece in pieces:
                embeddings[rows] = piece
            batch = replace(batch, embeddings=embeddings)
        return batch

    def _embeddings(self, span: ImageSpan, salt: str | None) -> Tensor:
        """Only sequences with the same `salt` share them, as a hit shows in the latency."""
        tower = self.backend.vision_tower
        key = (span.image.digest, salt)
        if key not in self.cache:
            if tower is None or span not in tower.processor.expansion(span.image).spans:
                raise span.image.error("was stored for another model, or other target.processor_args. Use those")
            while sum(embeddings.nbytes for embeddings in self.cache.values()) > CACHE_BYTES:
                self.cache.popitem(last=False)
            self.cache[key] = tower.embed(span.image)
        self.cache.move_to_end(key)
        return self.cache[key][span.first : span.first + span.length]


def _positions_in_text(batch: ForwardBatch) -> Integers:
    """`[rows]`: its column, or for a node the tree's start and then its depth."""
    layout = batch.layout
    positions = layout.columns.copy()
    if batch.parents is not None:
        depths = ancestors_of(batch.parents.cpu()).sum(2).numpy() - 1  # [sequences, nodes]
        is_node = np.arange(depths.shape[1]) < layout.tree_sizes[:, None]
        is_in_tree = layout.tree_sizes[layout.row_sequences] > 0
        positions[is_in_tree] = (layout.starts[:, None] + depths)[is_node]
    return positions
