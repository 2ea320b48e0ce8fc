"""A paged KV cache, as in vLLM's PagedAttention: memory follows the tokens held, and a shared prefix is held once."""

import heapq
import math
import sys
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from draftsmith.kernel.binding import PAGE_ROWS
from draftsmith.target.backends.graphs import Graphs
from draftsmith.target.spec import TargetSpec
from draftsmith.transfers import to_device

#: Pads a list of pages. It is never written, so it holds zeros.
BLANK_PAGE = 0
#: Takes the keys and values of padding rows. It is never read.
SCRATCH_PAGE = 1
RESERVED_PAGES = 2
#: Growing a cache loses its CUDA graphs, so one that has graphs starts larger.
FIRST_ROWS = 256
FIRST_ROWS_WITH_GRAPHS = 2048
CACHE_LINE_BYTES = 64

#: Makes a block of zeros with this many pages.
BlockMaker = Callable[[int], Tensor]


def pages_for(rows: int, page_rows: int = PAGE_ROWS) -> int:
    return -(-rows // page_rows)


def bytes_per_token(spec: TargetSpec, dtype: torch.dtype) -> int:
    """What one token's keys and values take in all layers."""
    return 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim * dtype.itemsize


def index_for(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """`rows` as an index on the device of `tensor`. Indexing with the list itself would wait for the device."""
    return to_device(torch.tensor(rows, dtype=torch.long), tensor.device)


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that on a CPU take memory only once they are written. torch.zeros would write them all."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + CACHE_LINE_BYTES, dtype=np.uint8)
    aligned = -memory.ctypes.data % CACHE_LINE_BYTES
    return torch.from_numpy(memory[aligned : aligned + size]).view(dtype).view(*shape)


class KVCache:
    """A pool of pages, in blocks shaped `[..., heads, pages, page_rows, head size]`. It grows when none is free."""

    #: A mask multiplies a stale value by 0, which does not hide a NaN. So a page is cleared for its next owner.
    clears_pages = True

    def __init__(
        self, device: torch.device, graphs: Graphs | None = None, page_rows: int = PAGE_ROWS, first_rows: int = 0
    ) -> None:
        #: The CUDA graphs that point into the blocks.
        self.graphs = graphs or Graphs(device)
        self.page_rows = page_rows
        self.blocks: dict[Hashable, Tensor] = {}
        self._makers: dict[Hashable, BlockMaker] = {}
        #: For each page, how many page tables list it.
        self._owners = [1] * RESERVED_PAGES
        #: A heap, so that the lowest pages are used again and the highest stay untouched.
        self._free: list[int] = []
        self.reserve(first_rows or (FIRST_ROWS_WITH_GRAPHS if self.graphs.working else FIRST_ROWS))

    @property
    def pages(self) -> int:
        return len(self._owners)

    @property
    def rows_held(self) -> int:
        """The rows of all pages that are in use."""
        return (self.pages - RESERVED_PAGES - len(self._free)) * self.page_rows

    def add_block(self, name: Hashable, make: BlockMaker) -> None:
        self._makers[name] = make
        self.blocks[name] = make(self.pages)

    def block_like(self, name: Hashable, rows: Tensor) -> Tensor:
        """The block for such `rows` `[..., heads, rows, head size]`. It is made on first use, on their device."""
        if name not in self.blocks:
            *heads, _, head_dim = rows.shape
            dtype, device = rows.dtype, rows.device
            self.add_block(name, lambda pages: lazy_zeros((*heads, pages, PAGE_ROWS, head_dim), dtype, device))
        return self.blocks[name]

    def reserve(self, rows: int) -> None:
        """Make room for this many rows in all."""
        old_pages = self.pages
        new_pages = RESERVED_PAGES + pages_for(rows, self.page_rows)
        if new_pages <= old_pages:
            return
        self.graphs.forget()
        for name, make in self._makers.items():
            grown = make(new_pages)
            grown[..., :old_pages, :, :] = self.blocks[name]
            self.blocks[name] = grown
        self._owners += [0] * (new_pages - old_pages)
        self._free += range(old_pages, new_pages)  # above all that are in the heap, so it stays one

    def take_page(self) -> int:
        if not self._free:
            self.reserve(self.pages * 3 // 2 * self.page_rows)
        page = heapq.heappop(self._free)
        self._owners[page] = 1
        if self.clears_pages:
            for block in self.blocks.values():
                block[..., page, :, :] = 0
        return page

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._owners[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self._owners[page] -= 1
            if not self._owners[page]:
                heapq.heappush(self._free, page)

    def writable(self, page: int) -> int:
        """Copy on write: the page itself, or a copy in its place if others list it too."""
        if self._owners[page] == 1:
            return page
        copy = self.take_page()
        for block in self.blocks.values():
            block[..., copy, :, :] = block[..., page, :, :]
        self.release([page])
        return copy

    def move_rows(self, sources: list[int], destinations: list[int]) -> None:
        """Rows are numbered through all pages. All are read before any is written."""
        for block in self.blocks.values():
            rows = index_for(block, sources + destinations).view(2, -1)
            (from_page, to_page), (from_row, to_row) = rows // self.page_rows, rows % self.page_rows
            block[..., to_page, to_row, :] = block[..., from_page, from_row, :]


class PageTable:
    """The pages that hold one sequence's rows, in order. They return to the cache when the table is dropped."""

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.page_rows = cache.page_rows
        self.pages: list[int] = []

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # As Python exits, this module's globals may be gone already.
        if not exiting():
            self.cache.release(self.pages)

    def prepare(self, start: int, end: int) -> None:
        """Make the rows from `start` to `end` ready to be written."""
        for index in range(start // self.page_rows, len(self.pages)):
            self.pages[index] = self.cache.writable(self.pages[index])
        while len(self.pages) < pages_for(end, self.page_rows):
            self.pages.append(self.cache.take_page())

    def truncate(self, length: int) -> None:
        """Give back the pages that lie wholly after the first `length` rows."""
        kept = pages_for(length, self.page_rows)
        self.cache.release(self.pages[kept:])
        del self.pages[kept:]

    def drop_first(self, pages: int) -> None:
        """Give back the first pages. Rows are then counted from the first page that is left."""
        self.cache.release(self.pages[:pages])
        del self.pages[:pages]

    def inherit(self, source: "PageTable", length: int) -> None:
        """Start with the first `length` rows of another sequence, in the very same pages."""
        self.truncate(0)
        self.pages = source.pages[: pages_for(length, self.page_rows)]
        self.cache.share(self.pages)

    def cache_rows(self, rows: Sequence[int]) -> list[int]:
        """Where these rows of the sequence lie, numbered through all pages of the cache."""
        size = self.page_rows
        return [self.pages[row // size] * size + row % size for row in rows]


def write_rows(block: Tensor, cache_rows: Tensor, rows: Tensor) -> None:
    """Store `rows` `[..., heads, rows, head size]` at `cache_rows` `[rows]`."""
    block.flatten(-3, -2).index_copy_(-2, cache_rows, rows)


def read_pages(block: Tensor, pages: Tensor | slice, span: int) -> Tensor:
    """The first `span` rows of each sequence, as `[..., heads, sequences, span, head size]`.

    `pages` is `[sequences, pages]`, which costs a copy. One sequence on consecutive pages may give a slice instead.
    """
    if isinstance(pages, slice):
        gathered = block[..., None, pages, :, :]
    else:
        gathered = block.index_select(-3, pages.flatten()).unflatten(-3, pages.shape)
    return gathered.flatten(-3, -2)[..., :span, :]


def as_slice(pages: list[int]) -> slice | None:
    """The pages as a slice, if they are consecutive."""
    first = pages[0]
    end = first + len(pages)
    return slice(first, end) if pages == list(range(first, end)) else None
