"""A ragged batch as the rectangle that torch's attention takes. NumPy builds it, being much faster on small arrays."""

import numpy as np
import torch
from torch import Tensor

from draftsmith.target.backends.base import Segment
from draftsmith.target.backends.parts import Tails
from draftsmith.target.cache import BLANK_PAGE, PAGE_ROWS, SCRATCH_PAGE, as_slice, pages_for
from draftsmith.target.recurrent_state import RECORD_PAGE_ROWS
from draftsmith.transfers import to_device

#: Chunks of prompts share a rectangle while it has at most this many cells for each token.
MOST_CELLS_PER_TOKEN = 1.5


def is_prompt(segment: Segment) -> bool:
    return not segment.parents and len(segment.tokens) > 1


def similar_runs(segments: list[Segment]) -> list[list[Segment]]:
    """The segments in order, in runs that are worth padding to one length: trees, or prompts of like size."""
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and _belongs(segment, runs[-1]):
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs


def _belongs(segment: Segment, run: list[Segment]) -> bool:
    if is_prompt(segment) != is_prompt(run[0]):
        return False
    if not is_prompt(segment):
        return True
    lengths = [len(member.tokens) for member in (*run, segment)]
    return max(lengths) * len(lengths) <= MOST_CELLS_PER_TOKEN * sum(lengths)


class Rectangle:
    """Segments padded to `sequences` by `rows` cells, which attend to `span` rows of the cache.

    Padding comes before a segment's tokens, so the rows that want logits are the last columns. A padding cell sees
    its sequence's first row, as a softmax over nothing gives NaN.
    """

    def __init__(self, segments: list[Segment], sequences: int, rows: int, span: int) -> None:
        self.segments = segments
        self.span = span
        shape = (sequences, rows)
        self.tokens = np.zeros(shape, dtype=np.int64)
        self.positions = np.zeros(shape, dtype=np.int64)
        #: Where each cell's key and value are written.
        self.cache_rows = np.full(shape, SCRATCH_PAGE * PAGE_ROWS, dtype=np.int64)
        self.is_token = np.zeros(shape, dtype=bool)
        self.pages = np.full((sequences, pages_for(span)), BLANK_PAGE, dtype=np.int64)
        self._visible = np.zeros((*shape, span), dtype=bool)
        self._visible[:, :, 0] = True
        self._key_positions = np.tile(np.arange(span), (sequences, 1))
        for index, segment in enumerate(segments):
            self._place(index, segment)

    @classmethod
    def around(cls, segments: list[Segment]) -> "Rectangle":
        """The smallest rectangle."""
        rows = max(len(segment.tokens) for segment in segments)
        return cls(segments, len(segments), rows, span=max(segment.end for segment in segments))

    def _place(self, index: int, segment: Segment) -> None:
        count = len(segment.tokens)
        cells = np.s_[index, -count:]
        own_rows = np.arange(segment.start, segment.end)
        used_pages = pages_for(segment.end)
        self.pages[index, :used_pages] = segment.pages[:used_pages]
        self.tokens[cells] = segment.tokens
        self.is_token[cells] = True
        self.cache_rows[cells] = self.pages[index, own_rows // PAGE_ROWS] * PAGE_ROWS + own_rows % PAGE_ROWS
        self._visible[cells] = np.arange(self.span) <= own_rows[:, None]

        if len(segment.parents) > 1:
            # The tree attention mask of SpecInfer and Medusa.
            ancestors = np.eye(len(segment.parents), dtype=bool)
            for node, parent in enumerate(segment.parents):
                if parent >= 0:
                    ancestors[node] |= ancestors[parent]
            tree_start = segment.end - len(ancestors)
            self._visible[index, -count:, tree_start : segment.end] = ancestors[-count:]
            self._key_positions[index, tree_start : segment.end] = tree_start + ancestors.sum(1) - 1
        self.positions[cells] = self._key_positions[index, own_rows]

    def visible(self, window: int | None) -> Tensor:
        """Which of its sequence's rows each cell attends to, as `[sequences, rows, span]`."""
        if not window:
            return torch.from_numpy(self._visible)
        # A sliding window counts positions, not rows of the cache.
        in_window = self._key_positions[:, None] > self.positions[..., None] - window
        return torch.from_numpy(self._visible & in_window)

    def tails(self, row_step: int = 1) -> Tails:
        """The same for a hybrid's recurrent layers. Earlier rows are padded to a multiple of `row_step`.

        A padding cell sees only itself, and its record goes to the scratch page.
        """
        sequences, cells = self.tokens.shape
        states = [segment.state for segment in self.segments if segment.state]
        taps = states[0].cache.shape.taps
        earlier = max(1, *(segment.start - state.folded for segment, state in zip(self.segments, states, strict=True)))
        earlier += -earlier % row_step

        matrix_pages = np.full(sequences, BLANK_PAGE, dtype=np.int64)
        rows = np.full((sequences, earlier + cells), BLANK_PAGE * RECORD_PAGE_ROWS, dtype=np.int64)
        rows[:, earlier:] = SCRATCH_PAGE * RECORD_PAGE_ROWS
        sees = np.zeros((sequences, cells, earlier + cells), dtype=bool)
        sees[:, :, earlier:] = np.eye(cells, dtype=bool)
        for index, (segment, state) in enumerate(zip(self.segments, states, strict=True)):
            count = len(segment.tokens)
            columns = np.r_[: segment.start - state.folded, earlier + cells - count : earlier + cells]
            matrix_pages[index] = state.page
            rows[index, columns] = state.cache_rows(range(state.folded, segment.end))
            sees[index, -count:][:, columns] = self._visible[index, -count:, state.folded : segment.end]

        # Before a sequence's first token, the convolution reads the blank page's zeros.
        input_rows = np.full((sequences, cells, taps), BLANK_PAGE * RECORD_PAGE_ROWS, dtype=np.int64)
        steps_back = sees[..., ::-1].cumsum(-1, dtype=np.int32)[..., ::-1]  # 1 for the cell itself
        sequence, cell, column = np.nonzero(sees & (steps_back <= taps))
        input_rows[sequence, cell, taps - steps_back[sequence, cell, column]] = rows[sequence, column]
        return Tails(*map(torch.from_numpy, (matrix_pages, rows[:, :earlier].copy(), sees, input_rows)))

    def pages_to_read(self, device: torch.device) -> Tensor | slice:
        """As `read_pages` takes them."""
        consecutive = as_slice(self.pages[0].tolist()) if len(self.pages) == 1 else None
        return consecutive or to_device(torch.from_numpy(self.pages), device)
