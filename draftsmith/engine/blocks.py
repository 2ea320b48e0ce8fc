"""Blocks of a fixed pool, and the keys by which the prefix cache finds them."""

import hashlib
import itertools
from collections import OrderedDict

from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.target.vision.spans import token_key


def extend_prefix_keys(keys: list[bytes], tokens: list[int], salt: str | None) -> None:
    """Add to `keys`, so that `keys[t]` stands for the positions up to t, for all but the last of `tokens`.

    A key is the hash of all earlier blocks, and then its own block's tokens and images. It covers token t + 1 too,
    as a head reads that at position t.
    """
    del keys[len(keys) - len(keys) % BLOCK_SIZE :]
    for start in range(len(keys), len(tokens) - 1, BLOCK_SIZE):
        earlier = hashlib.sha256(keys[-1] if keys else ascii(salt).encode()).digest()
        first, *following = (b"%x," % token_key(token) for token in tokens[start : start + BLOCK_SIZE + 1])
        keys += list(itertools.accumulate(following, initial=earlier + first))[1:]


class BlockPool:
    """Hands out numbers below `size`. One that nobody holds stays findable by its keys until it is needed again.

    A CPU pays for memory only once it is written. So old blocks are evicted before new ones are touched, once more
    are cached than were ever held at once, and more than `keep`.
    """

    def __init__(self, size: int, keep: int) -> None:
        self.size = size
        self.keep = keep
        #: The block that has each key.
        self.by_key: dict[bytes, int] = {}
        self._keys: dict[int, list[bytes]] = {}
        #: For each block that was ever taken, how many hold it.
        self._holders: list[int] = []
        self._empty: list[int] = []
        #: Least recently used first.
        self._cached: OrderedDict[int, None] = OrderedDict()

    @property
    def held(self) -> int:
        return len(self._holders) - len(self._empty) - len(self._cached)

    @property
    def available(self) -> int:
        return self.size - self.held

    def take(self) -> int:
        self.keep = max(self.keep, self.held + 1)
        if self._empty:
            block = self._empty.pop()
        elif len(self._holders) < self.size and len(self._cached) <= self.keep:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._cached.popitem(last=False)
            self._forget(block)
        self._holders[block] = 1
        return block

    def hold(self, blocks: list[int]) -> None:
        """Share blocks that were found by their keys."""
        for block in blocks:
            self._holders[block] += 1
            self._cached.pop(block, None)

    def release(self, blocks: list[int]) -> None:
        # A text's end is evicted before its start, which more texts share.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, keys: list[bytes]) -> None:
        """`keys` include any that the block had. Of two blocks with one content, only the later is found again."""
        self._keys[block] = keys
        self.by_key.update(dict.fromkeys(keys, block))

    def clear(self) -> None:
        """Forget all keys."""
        self.by_key.clear()
        self._keys.clear()
        self._empty += self._cached
        self._cached.clear()

    def _forget(self, block: int) -> None:
        for key in self._keys.pop(block):
            if self.by_key.get(key) == block:
                del self.by_key[key]
