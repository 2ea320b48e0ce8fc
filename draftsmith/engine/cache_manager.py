"""Which sequence has which blocks. The target, the drafters and the history all use the same blocks."""

import numpy as np

from draftsmith.engine.blocks import BlockPool, extend_prefix_keys
from draftsmith.engine.sequence import Sequence
from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.batch import blocks_for
from draftsmith.ops.kv_cache import CacheSize
from draftsmith.spec.drafters.base import History
from draftsmith.spec.proposer import Proposer
from draftsmith.target.runner import ModelRunner

#: A shared prefix is worth a wait, or a snapshot of a recurrent state, if it spares this many tokens.
WORTHWHILE_PREFIX = 16


class CacheManager:
    """Allocates blocks, and shares those of a common prefix. A block that is shared only in part is copied."""

    def __init__(self, runner: ModelRunner, proposer: Proposer, history: History, size: CacheSize, keep: int) -> None:
        """The prefix cache may grow to `keep` blocks, even if fewer were ever in use."""
        self.runner = runner
        self.proposer = proposer
        self.history = history
        self.size = size
        self.blocks = BlockPool(size.blocks, keep)
        #: A hybrid's prefix can be used only up to where its recurrent state was kept.
        self.snapshots = BlockPool(size.snapshots, keep=size.snapshots)
        #: By the sequences' indices.
        self.block_tables = np.zeros((size.sequences, size.blocks), dtype=np.int64)
        self._free_indices = list(reversed(range(size.sequences)))

    def cached_prefix(self, sequence: Sequence) -> tuple[list[int], int]:
        """The blocks that hold the longest prefix of a sequence, and its length. The last token is never in it."""
        if not self.runner.cache.shares_blocks:
            return [], 0
        keys = sequence.prefix_keys
        extend_prefix_keys(keys, sequence.tokens, sequence.cache_salt)
        blocks: list[int] = []
        length = 0
        while length == len(blocks) * BLOCK_SIZE:
            found = [key for key in keys[length : length + BLOCK_SIZE] if key in self.blocks.by_key]
            if not found:
                break
            blocks.append(self.blocks.by_key[found[-1]])
            length = keys.index(found[-1], length) + 1
        return blocks, length

    def admit(self, sequence: Sequence, blocks: list[int], length: int, spare_blocks: int) -> bool:
        """Start a sequence on its cached prefix, if its prompt fits and `spare_blocks` are left."""
        matched = length
        if self.runner.states:
            keys = sequence.prefix_keys
            length = next((end for end in range(length, 0, -1) if keys[end - 1] in self.snapshots.by_key), 0)
        shared, partial = blocks[: length // BLOCK_SIZE], blocks[length // BLOCK_SIZE : blocks_for(length)]
        self.blocks.hold(shared + partial)
        if self._blocks_needed(sequence) - len(shared) + spare_blocks > self.blocks.available:
            self.blocks.release(shared + partial)
            return False

        sequence.index = self._free_indices.pop()
        sequence.blocks = shared[:]
        sequence.computed = length
        sequence.published = len(shared) * BLOCK_SIZE
        # Where two sequences part, a third probably will: after a system prompt, say.
        sequence.branch_point = matched if matched >= length + WORTHWHILE_PREFIX else 0
        self.grow(sequence)
        for source in partial:
            self._copy_block(source, sequence.blocks[len(shared)])
        is_alone = len(self._free_indices) == self.size.sequences - 1
        self.proposer.admit(sequence.index, shared + partial, length, is_alone)
        self.blocks.release(partial)
        self._restore_state(sequence)
        return True

    def grow(self, sequence: Sequence, coming: int = 0) -> bool:
        """Give a sequence the blocks for the round after its `coming` tokens, if there are so many."""
        missing = self._blocks_needed(sequence, coming) - len(sequence.blocks)
        if missing > self.blocks.available:
            return False
        sequence.blocks += [self.blocks.take() for _ in range(missing)]
        self.block_tables[sequence.index, : len(sequence.blocks)] = sequence.blocks
        return True

    def publish(self, sequence: Sequence, with_state: bool) -> None:
        """Let later sequences find what this one has computed."""
        if not self.runner.cache.shares_blocks:
            return
        keys = sequence.prefix_keys
        extend_prefix_keys(keys, sequence.tokens, sequence.cache_salt)
        length = min(sequence.computed, len(keys))
        for block in range(sequence.published // BLOCK_SIZE, blocks_for(length)):
            self.blocks.publish(
                sequence.blocks[block], keys[block * BLOCK_SIZE : min(length, (block + 1) * BLOCK_SIZE)]
            )
        sequence.published = length
        for drafter in self.proposer.cached:
            drafter.publish(sequence.index, self.block_tables[sequence.index, : blocks_for(length)], length)

        states = self.runner.states
        if states and with_state and length and self.size.snapshots:
            snapshot = self.snapshots.take()
            states.copy(sequence.index, self.size.sequences + snapshot)
            self.snapshots.publish(snapshot, keys[states.shortest_length(sequence.index) - 1 : length])
            self.snapshots.release([snapshot])

    def free(self, sequence: Sequence) -> None:
        if not sequence.error:
            self.publish(sequence, with_state=True)
        self.blocks.release(sequence.blocks)
        self._free_indices.append(sequence.index)
        sequence.blocks = []
        sequence.prefix_keys = []
        sequence.computed = 0

    def reset_prefix_cache(self) -> None:
        self.blocks.clear()
        self.snapshots.clear()
        self.runner.images.cache.clear()

    def _blocks_needed(self, sequence: Sequence, coming: int = 0) -> int:
        return blocks_for(len(sequence.tokens) + coming + self.size.lookahead)

    def _copy_block(self, source: int, destination: int) -> None:
        self.runner.cache.copy_block(source, destination)
        self.history.copy_block(source, destination)
        for drafter in self.proposer.cached:
            drafter.copy_block(source, destination)

    def _restore_state(self, sequence: Sequence) -> None:
        states = self.runner.states
        if states and sequence.computed:
            snapshot = self.snapshots.by_key[sequence.prefix_keys[sequence.computed - 1]]
            states.copy(self.size.sequences + snapshot, sequence.index)
            # That makes it the most recently used.
            self.snapshots.hold([snapshot])
            self.snapshots.release([snapshot])
        elif states:
            states.reset(sequence.index)
