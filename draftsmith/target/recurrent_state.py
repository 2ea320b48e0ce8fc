"""What a hybrid's Gated DeltaNet layers remember of a sequence, in a form that can be cut and branched like a KV cache.

Such a layer folds every token into one matrix for each head, from which no token can be taken out again. So the
matrix lags behind, as in ReplaySSM. Each row after it has a small record, which a pass reads as attention reads keys
and values. A rejected node's record is simply dropped, and old records are folded in a page at a time.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from draftsmith.kernel.binding import RECORD_PAGE_ROWS
from draftsmith.target.backends.graphs import Graphs
from draftsmith.target.cache import BLANK_PAGE, KVCache, PageTable, index_for, lazy_zeros
from draftsmith.target.chat import shared_length

#: Folding reads and writes the whole matrix, so it waits for this many records.
FOLD_ROWS = 16
#: A sequence can always go back this many tokens. A chat template may drop the few that opened an answer.
REWIND_ROWS = 8
#: About the most records that a sequence has between passes.
USUAL_RECORDS = FOLD_ROWS + REWIND_ROWS + RECORD_PAGE_ROWS
#: A weight below exp(this) is as good as 0, and a smaller one would be a subnormal number, which CPUs are slow at.
LEAST_LOG_DECAY = -40.0
#: Beyond one for each sequence that is remembered, for the prefixes that sequences share.
SPARE_CHECKPOINTS = 4


@dataclass(frozen=True)
class StateShape:
    """The sizes of all recurrent layers of a model."""

    layers: int
    heads: int
    key_size: int
    value_size: int
    #: The width and the length of the convolution before the recurrence.
    channels: int
    taps: int
    #: Of the convolution's inputs. All else is in float32.
    dtype: torch.dtype

    @classmethod
    def of(cls, config: PreTrainedConfig, dtype: torch.dtype) -> "StateShape | None":
        """From a text config of a tuned family. None if it has no recurrent layers."""
        layers = (getattr(config, "layer_types", None) or []).count("linear_attention")
        if not layers:
            return None
        heads = config.linear_num_value_heads
        key_size = config.linear_key_head_dim
        value_size = config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * key_size + heads * value_size
        return cls(layers, heads, key_size, value_size, channels, config.linear_conv_kernel_dim, dtype)

    @property
    def update_sizes(self) -> list[int]:
        """A head's update is a key, the value that is written under it, and the log of the matrix's decay."""
        return [self.key_size, self.value_size, 1]

    @property
    def bytes_per_sequence(self) -> int:
        """Its matrices, and the most records that wait to be folded."""
        matrices = self.heads * self.key_size * self.value_size * torch.float32.itemsize
        record = self.heads * sum(self.update_sizes) * torch.float32.itemsize + self.channels * self.dtype.itemsize
        return self.layers * (matrices + record * USUAL_RECORDS)


def decay(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=LEAST_LOG_DECAY).exp()


class Updates(NamedTuple):
    """What some rows do to a matrix. Each part is `[..., rows, size]`, with the sizes of `StateShape.update_sizes`."""

    keys: Tensor
    written: Tensor
    log_decays: Tensor


def fold_into(matrices: Tensor, updates: Updates) -> None:
    """Apply the updates in order to `matrices` `[count, key size, value size]`, in place."""
    so_far = updates.log_decays.cumsum(1)
    in_all = so_far[:, -1:]
    matrices.mul_(decay(in_all)).baddbmm_((updates.keys * decay(in_all - so_far)).mT, updates.written)


class _Checkpoint(NamedTuple):
    """A state that is kept for later sequences, and the tokens that led to it."""

    tokens: list[int]
    state: "RecurrentState"


class StateCache:
    """The matrices and the records of all sequences. Both lie in pages, which are shared until they are written."""

    def __init__(self, shape: StateShape, graphs: Graphs) -> None:
        """`graphs` are those of the KV cache, which point into these blocks too."""
        self.shape = shape
        device = graphs.device
        layers, heads = shape.layers, shape.heads

        def matrices(pages: int) -> Tensor:
            return lazy_zeros((layers, heads, pages, shape.key_size, shape.value_size), torch.float32, device)

        def updates(pages: int) -> Tensor:
            return lazy_zeros((layers, heads, pages, RECORD_PAGE_ROWS, sum(shape.update_sizes)), torch.float32, device)

        def inputs(pages: int) -> Tensor:
            return lazy_zeros((layers, pages, RECORD_PAGE_ROWS, shape.channels), shape.dtype, device)

        #: A page is one sequence's matrices. The blank page is the state before any token.
        self.matrices = KVCache(device, graphs, page_rows=1, first_rows=2)
        self.matrices.add_block("matrices", matrices)
        self.records = KVCache(device, graphs, RECORD_PAGE_ROWS, first_rows=8 * FOLD_ROWS)
        self.records.add_block("updates", updates)
        self.records.add_block("inputs", inputs)
        # Neither is read before it is written.
        self.matrices.clears_pages = self.records.clears_pages = False

    def reserve(self, sequences: int, pass_rows: int) -> None:
        """Make room for this many states, and for the records of one pass."""
        self.matrices.reserve(sequences)
        self.records.reserve(sequences * USUAL_RECORDS + pass_rows)

    def fold(self, page: int, rows: list[int]) -> None:
        """Apply the updates in these rows of the records, in order, to the matrices on `page`."""
        updates = self.records.blocks["updates"].flatten(2, 3)  # [layers, heads, rows of all pages, update]
        updates = updates.index_select(2, index_for(updates, rows)).flatten(0, 1)  # [layers * heads, rows, update]
        matrices = self.matrices.blocks["matrices"][:, :, page].flatten(0, 1)  # a view, [layers * heads, key, value]
        fold_into(matrices, Updates(*updates.split(self.shape.update_sizes, dim=-1)))


class RecurrentState:
    """One sequence's matrices after its first `folded` tokens, and the records of its rows from there on."""

    def __init__(self, cache: StateCache) -> None:
        self.cache = cache
        self.folded = 0
        self.matrices = PageTable(cache.matrices)
        self.records = PageTable(cache.records)

    @property
    def page(self) -> int:
        """Where its matrices lie."""
        return self.matrices.pages[0] if self.matrices.pages else BLANK_PAGE

    def reaches(self, length: int) -> bool:
        """Whether it can go back to `length` tokens. The convolution then needs the inputs before that."""
        return not self.folded or length >= self.folded + self.cache.shape.taps - 1

    def fork(self, length: int) -> "RecurrentState":
        """The state after `length` tokens, which it `reaches`. Nothing is copied until one of the two is written."""
        fork = RecurrentState(self.cache)
        fork.folded = self.folded
        fork.matrices.inherit(self.matrices, 1)
        fork.records.inherit(self.records, length - self.folded)
        return fork

    def cache_rows(self, rows: Sequence[int]) -> list[int]:
        """Where the records of these rows of the sequence lie."""
        return self.records.cache_rows([row - self.folded for row in rows])

    def advance(self, length: int, least: int = FOLD_ROWS) -> None:
        """Fold in what a sequence of `length` tokens will not go back to, if that is at `least` so many rows."""
        pages = (length - REWIND_ROWS - (self.cache.shape.taps - 1) - self.folded) // RECORD_PAGE_ROWS
        count = pages * RECORD_PAGE_ROWS
        if count < least:
            return
        if not self.matrices.pages:
            self.matrices.pages = [BLANK_PAGE]
            self.cache.matrices.share(self.matrices.pages)
        self.matrices.prepare(0, 1)
        self.cache.fold(self.page, self.records.cache_rows(range(count)))
        self.records.drop_first(pages)
        self.folded += count


class Checkpoints:
    """States at the points where sequences are expected to part ways. The least recently used gives way."""

    def __init__(self) -> None:
        self.most = SPARE_CHECKPOINTS
        self._kept: OrderedDict[int, _Checkpoint] = OrderedDict()

    def __len__(self) -> int:
        return len(self._kept)

    def clear(self) -> None:
        self._kept.clear()

    def add(self, tokens: list[int], state: RecurrentState) -> None:
        key = hash(tuple(tokens))
        self._kept[key] = _Checkpoint(tokens, state.fork(len(tokens)))
        self._kept.move_to_end(key)
        while len(self._kept) > self.most:
            self._kept.popitem(last=False)

    def longest(self, tokens: list[int]) -> tuple[RecurrentState | None, int]:
        """The state that reaches the longest prefix of `tokens`, and the length of that prefix."""
        best_key, best_length = None, 0
        for key, (its_tokens, state) in self._kept.items():
            if its_tokens[: state.folded] != tokens[: state.folded]:
                continue
            length = state.folded + shared_length(its_tokens[state.folded :], tokens[state.folded :])
            if length > best_length and state.reaches(length):
                best_key, best_length = key, length
        if best_key is None:
            return None, 0
        self._kept.move_to_end(best_key)
        return self._kept[best_key].state, best_length
