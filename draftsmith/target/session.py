"""Sequences on the target: prefill, verify a tree, keep a path. Those of one pool share a cache and their passes."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from draftsmith.target.backends.base import Backend, Output, Segment
from draftsmith.target.cache import PageTable

#: Prompts go through in chunks of this many tokens, which bounds the memory of masks and activations.
PREFILL_ROWS = 512


def prefill_chunks(tokens: list[int], start: int = 0) -> Iterator[tuple[int, list[int]]]:
    """The position and the tokens of each chunk in which `tokens[start:]` are prefilled."""
    for position in range(start, len(tokens), PREFILL_ROWS):
        yield position, tokens[position : position + PREFILL_ROWS]


class Feed(NamedTuple):
    """One session's tokens in a pass."""

    session: "Session"
    tokens: list[int]
    #: Logits are wanted for this many last tokens.
    logit_rows: int
    #: None commits the tokens. Otherwise they are pending nodes: each has the index of its parent among all pending
    #: nodes, or -1 if it follows the committed tokens.
    parents: list[int] | None = None


class Session(ABC):
    """One sequence. `tokens` are committed. A pass may add `pending` nodes, and `keep` commits one path of them."""

    def __init__(self, pool: "SessionPool") -> None:
        self.pool = pool
        self.tokens: list[int] = []
        self.pending: list[int] = []

    def prefill(self, tokens: list[int], every_logit: bool = False) -> Output:
        """Commit `tokens`, alone. Features come for all of them, logits for the last unless `every_logit`."""
        outputs = []
        for position, chunk in prefill_chunks(tokens):
            is_last = position + len(chunk) == len(tokens)
            outputs.append(self.pool.run([Feed(self, chunk, len(chunk) if every_logit else int(is_last))]))
        return Output.join(outputs)

    def verify(self, tokens: list[int], parents: list[int]) -> Output:
        """Add pending nodes, alone."""
        return self.pool.run([Feed(self, tokens, len(tokens), parents)])

    def keep(self, path: list[int]) -> None:
        """Commit the pending nodes on `path`, and drop the others."""
        self.pool.keep([(self, path)])

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens; `tokens` tells how many were kept."""

    def inherit(self, source: "Session", length: int) -> None:  # noqa: B027
        """Start with at most `length` tokens of another session of the pool; `tokens` tells how many it could."""

    def expect_branch(self, length: int) -> None:  # noqa: B027
        """Other sessions may want to inherit about `length` tokens, which this one has yet to pass."""


class SessionPool(ABC):
    """Opens sessions, and runs any of them together. Features are the entries `layers` of `hidden_states`."""

    #: Whether a session can inherit another's tokens.
    shares_prefixes = False
    #: Whether every tree in a batch costs as much as the largest.
    pads_trees = False
    #: What a session holds whatever its length, in tokens of cache.
    tokens_per_session = 0

    def __init__(self, layers: tuple[int, ...]) -> None:
        self.layers = layers
        self._open: weakref.WeakSet[Session] = weakref.WeakSet()

    def open(self) -> Session:
        """A new sequence. Dropping it frees its part of the cache."""
        session = self._new_session()
        self._open.add(session)
        return session

    @property
    def tokens_held(self) -> int:
        """The tokens that all sessions together keep in memory."""
        return sum(len(session.tokens) for session in self._open)

    def reserve(self, tokens: int, sequences: int = 1) -> None:  # noqa: B027
        """Make room at once for this many tokens in this many sequences, which spares growing."""

    def expect_remembered(self, sessions: int) -> None:  # noqa: B027
        """This many finished sessions may be kept for their prefixes."""

    def forget(self) -> None:  # noqa: B027
        """Drop what is kept only for later sessions."""

    @abstractmethod
    def _new_session(self) -> Session: ...

    @abstractmethod
    def run(self, feeds: list[Feed]) -> Output:
        """One pass. The rows of the feeds are concatenated."""

    @abstractmethod
    def keep(self, paths: list[tuple[Session, list[int]]]) -> None:
        """For each session, commit the pending nodes on its path, and drop the others."""


class TreeSession(Session):
    """Its pages hold the committed tokens, and then the pending nodes in their order."""

    def __init__(self, pool: "TreePool") -> None:
        super().__init__(pool)
        self.table = PageTable(pool.cache)
        self.parents: list[int] = []

    def segment(self, feed: Feed) -> Segment:
        """Take the feed's tokens, and find rows for them."""
        start = len(self.tokens) + len(self.pending)
        self.table.prepare(start, start + len(feed.tokens))
        if feed.parents is None:
            self.tokens += feed.tokens
        else:
            self.pending += feed.tokens
            self.parents += feed.parents
        return Segment(self.table.pages, feed.tokens, start, feed.logit_rows, self.parents)

    def commit(self, path: list[int]) -> tuple[list[int], list[int]]:
        """Take the nodes on `path`. Returns the rows of the cache that must move, and where to."""
        committed = len(self.tokens)
        self.tokens += [self.pending[node] for node in path]
        self.pending = []
        self.parents = []
        # A path that starts 0, 1, 2 has those rows where they belong already.
        in_place = sum(node == depth for depth, node in enumerate(path))
        sources = self.table.cache_rows([committed + node for node in path[in_place:]])
        destinations = self.table.cache_rows(range(committed + in_place, len(self.tokens)))
        self.table.truncate(len(self.tokens))
        return sources, destinations

    def rewind(self, length: int) -> None:
        del self.tokens[length:]
        self.commit([])

    def inherit(self, source: Session, length: int) -> None:
        assert isinstance(source, TreeSession)
        self.tokens = source.tokens[:length]
        self.table.inherit(source.table, len(self.tokens))


class TreePool(SessionPool):
    """Sessions on a backend, in one paged cache."""

    shares_prefixes = True

    def __init__(self, backend: Backend, layers: tuple[int, ...]) -> None:
        super().__init__(layers)
        self.backend = backend
        self.pads_trees = backend.pads_trees
        self.cache = backend.new_cache()

    @property
    def tokens_held(self) -> int:
        return self.cache.rows_held

    def reserve(self, tokens: int, sequences: int = 1) -> None:
        self.cache.reserve(tokens)

    def _new_session(self) -> Session:
        return TreeSession(self)

    def run(self, feeds: list[Feed]) -> Output:
        segments = []
        for feed in feeds:
            assert isinstance(feed.session, TreeSession)
            segments.append(feed.session.segment(feed))
        return self.backend.forward(segments, self.cache, self.layers)

    def keep(self, paths: list[tuple[Session, list[int]]]) -> None:
        all_sources = []
        all_destinations = []
        for session, path in paths:
            assert isinstance(session, TreeSession)
            sources, destinations = session.commit(path)
            all_sources += sources
            all_destinations += destinations
        if all_sources:
            self.cache.move_rows(all_sources, all_destinations)
