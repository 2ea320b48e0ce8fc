"""Which sequences take part in the next pass: continuous batching, with chunked prefill and preemption."""

from collections import deque
from typing import NamedTuple

import numpy as np

from draftsmith.engine.cache_manager import WORTHWHILE_PREFIX, CacheManager
from draftsmith.engine.capture import FeatureCapture
from draftsmith.engine.limits import Limits
from draftsmith.engine.sequence import Sequence
from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.batch import PREFILL_ROWS, Layout
from draftsmith.ops.kv_cache import KVCache
from draftsmith.target.vision.spans import chunk_end

#: torch's attention copies a layer's keys, padded to the longest sequence. That may be this many times its cache.
MOST_PADDED_CACHES = 4


class SchedulerOutput(NamedTuple):
    """One pass: the sequences that decode, and then those that prefill. Only the last chunk may not end its prompt."""

    sequences: list[Sequence]
    num_decodes: int
    #: With one row for each sequence that decodes, as if nothing were drafted.
    layout: Layout

    def split(self) -> tuple["SchedulerOutput", "SchedulerOutput"]:
        """The sequences that decode, and those that prefill, as passes of their own."""
        sequences, count, layout = self
        decoding = SchedulerOutput(sequences[:count], count, layout.select(slice(count)))
        return decoding, SchedulerOutput(sequences[count:], 0, layout.select(slice(count, None)))


class Scheduler:
    """First come, first served. When blocks run short, the newest sequence gives up its own and waits again."""

    def __init__(self, caches: CacheManager, limits: Limits, capture: FeatureCapture | None) -> None:
        self.caches = caches
        self.limits = limits
        self.capture = capture
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    @property
    def load(self) -> int:
        """How many sequences will decode together, once those that can be admitted are prefilled."""
        return min(self.limits.sequences, len(self.running) + len(self.waiting))

    def schedule(self) -> SchedulerOutput:
        self._make_room()
        sequences = [sequence for sequence in self.running if sequence.decoding]
        num_decodes = len(sequences)
        counts = [1] * num_decodes

        prefilling = deque([sequence for sequence in self.running if not sequence.decoding])
        rows_left = self.limits.prefill_rows if num_decodes else PREFILL_ROWS
        while rows_left > 0 and (sequence := prefilling.popleft() if prefilling else self._admit()):
            end = sequence.branch_point if sequence.branch_point > sequence.computed else len(sequence.tokens)
            sequences.append(sequence)
            counts.append(chunk_end(sequence.images, min(end, sequence.computed + rows_left)) - sequence.computed)
            rows_left -= counts[-1]
            if sequence.computed + counts[-1] < len(sequence.tokens):
                break

        facts = [(one.index, one.computed, len(one.tokens), len(one.blocks)) for one in sequences]
        indices, starts, lengths, blocks = np.array(facts, dtype=np.int64).reshape(-1, 4).T
        block_tables = self.caches.block_tables[indices, : blocks.max(initial=0)]
        rows = np.array(counts, dtype=np.int64)
        logit_counts = (starts + rows == lengths).astype(np.int64)
        layout = Layout(indices, block_tables, starts, rows, logit_counts, tree_sizes=np.zeros_like(rows))
        return SchedulerOutput(sequences, num_decodes, layout)

    def extend(self, sequences: list[Sequence], coming: int) -> bool:
        """Schedule these again while their round of up to `coming` tokens is under way, if nothing else is due."""
        if sequences != self.running or (self.waiting and len(sequences) < self.limits.sequences):
            return False
        may_end = any([len(one.tokens) + coming >= one.stop.max_length for one in sequences])  # noqa: C419
        return not may_end and all(self.caches.grow(sequence, coming) for sequence in sequences)

    def retire(self, sequences: list[Sequence]) -> None:
        """Take running sequences out, and free their blocks."""
        if self.capture and sequences:
            self.capture.collect(sequences, self.caches.block_tables)
        for sequence in sequences:
            self.running.remove(sequence)
            self.caches.free(sequence)
            sequence.decoding = False

    def _make_room(self) -> None:
        """Give each running sequence the blocks for its next round."""
        lookahead = self.caches.size.lookahead
        for sequence in self.running[:]:
            if sequence.blocks and sequence.computed >= len(sequence.tokens):
                self._preempt(sequence)  # It has dropped its last token, so the one before must be computed again.
            while sequence.blocks and len(sequence.tokens) + lookahead > len(sequence.blocks) * BLOCK_SIZE:
                if not self.caches.grow(sequence):
                    self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self.retire([sequence])
        self.waiting.appendleft(sequence)

    def _admit(self) -> Sequence | None:
        """Start the first that waits, if it can start now."""
        if not self.waiting or len(self.running) >= self.limits.sequences:
            return None
        sequence = self.waiting[0]
        blocks, length = self.caches.cached_prefix(sequence)
        if self._prefix_is_coming(sequence, length) or self._pads_too_much(sequence):
            return None
        # Each that runs keeps a block to grow into, lest this one be preempted at once.
        if not self.caches.admit(sequence, blocks, length, spare_blocks=len(self.running)):
            return None
        if len(sequence.tokens) == sequence.prompt_length:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence

    def _prefix_is_coming(self, sequence: Sequence, cached: int) -> bool:
        """Whether a prompt that is being prefilled has much more in common with this one than is cached so far."""
        further = cached + WORTHWHILE_PREFIX
        coming = [one.prefix_keys for one in self.running if one.computed <= further and not one.decoding]
        keys = sequence.prefix_keys
        return further < len(keys) and any(further < len(its) and its[further] == keys[further] for its in coming)

    def _pads_too_much(self, sequence: Sequence) -> bool:
        """Whether so many sequences beside the longest would take more memory for attention than is left for it."""
        runner = self.caches.runner
        if not isinstance(runner.cache, KVCache) or not runner.backend.attention.gathers:
            return False
        lengths = [len(one.tokens) for one in (*self.running, sequence)]
        return len(lengths) * max(lengths) > MOST_PADDED_CACHES * self.limits.tokens
