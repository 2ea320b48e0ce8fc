"""What the parts of a tuned layer share: the means to build one, and the description of a pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig

from draftsmith.target.backends.families import Family
from draftsmith.target.backends.fused import Operators
from draftsmith.target.cache import KVCache
from draftsmith.target.recurrent_state import StateCache, StateShape

#: From rows `[rows, inputs]` to rows `[rows, outputs]`.
RowFunction = Callable[[Tensor], Tensor]


@dataclass
class Toolbox:
    """What the layers of one model are built with."""

    config: PreTrainedConfig
    family: Family
    state_shape: StateShape | None
    operators: Operators
    #: Makes one product of several projections of the same input.
    fuse: Callable[..., RowFunction]

    @property
    def epsilon(self) -> float:
        return self.config.rms_norm_eps

    def gain(self, norm: nn.Module) -> Tensor:
        """What one of the model's norms multiplies by. In half precision, 1 + weight would round the weight away."""
        weight = norm.get_parameter("weight").data
        return 1 + weight.float() if self.family.offset_norms else weight


class Tails(NamedTuple):
    """Where a pass finds the records of recurrent layers. `Rectangle.tails` makes the tensors."""

    matrix_pages: Tensor  # [sequences]
    earlier_rows: Tensor  # [sequences, earlier]: the records from before this pass
    sees: Tensor  # [sequences, cells, earlier + cells]: the path that ends with each cell
    input_rows: Tensor  # [sequences, cells, taps]: the end of that path, which the convolution reads


class Recurrence(NamedTuple):
    """What the host knows of a hybrid's pass."""

    states: StateCache
    #: `Tails.matrix_pages`, unless the pass is to be captured.
    matrix_pages: list[int] | None = None
    #: Whether all segments are parts of prompts, which may be long, but do not branch.
    reads_prompts: bool = False


@dataclass
class Pass:
    """The rows of one pass. Products take them as a list, and mixers take a rectangle of sequences by cells."""

    cache: KVCache
    cache_rows: Tensor  # [rows]: where each is written
    pages: Tensor | slice  # as `read_pages` takes them
    cell_of_row: Tensor | None  # [rows], or None if every cell is a row
    row_of_cell: Tensor  # [sequences, cells]
    #: For each type of attention layer, `[rows, 2, rotated size]`.
    cos_sin: dict[str, Tensor]
    #: For each type of attention layer, `[sequences, cells, span]`.
    visible: dict[str, Tensor]
    recurrence: Recurrence | None = None
    tails: Tails | None = None
    #: Gemma 4's embeddings for each layer, `[rows, layers, size]`.
    layer_inputs: Tensor | None = None
    #: What one layer works out and later ones use again.
    shared: dict[Hashable, Tensor] = field(default_factory=dict)

    def as_cells(self, rows: Tensor) -> Tensor:
        """From `[rows, ...]` to `[sequences, cells, ...]`."""
        if self.cell_of_row is not None:
            rows = rows.index_select(0, self.row_of_cell.flatten())
        return rows.unflatten(0, self.row_of_cell.shape)

    def as_rows(self, cells: Tensor) -> Tensor:
        """From `[sequences, cells, ...]` to `[rows, ...]`."""
        rows = cells.flatten(0, 1)
        return rows if self.cell_of_row is None else rows.index_select(0, self.cell_of_row)
