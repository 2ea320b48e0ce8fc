"""Sessions on a hybrid, which have a recurrent state beside their keys and values."""

import math
import weakref

from draftsmith.target.backends.base import Backend, Output, Segment
from draftsmith.target.cache import bytes_per_token
from draftsmith.target.recurrent_state import (
    RECORD_PAGE_ROWS,
    SPARE_CHECKPOINTS,
    Checkpoints,
    RecurrentState,
    StateCache,
)
from draftsmith.target.session import PREFILL_ROWS, Feed, Session, TreePool, TreeSession
from draftsmith.target.spec import TargetSpec


class HybridSession(TreeSession):
    """Its recurrent state goes back only a few tokens, or to a checkpoint of the pool."""

    def __init__(self, pool: "HybridPool") -> None:
        super().__init__(pool)
        self.checkpoints = pool.checkpoints
        self.state = RecurrentState(pool.states)
        #: The lengths at which it is to leave a checkpoint.
        self.branches: set[int] = set()

    def expect_branch(self, length: int) -> None:
        self.branches.add(length)

    def segment(self, feed: Feed) -> Segment:
        segment = super().segment(feed)
        self.state.records.prepare(segment.start - self.state.folded, segment.end - self.state.folded)
        segment.state = self.state
        return segment

    def fold(self) -> None:
        """Fold old records into the matrices, and leave a checkpoint at each branch on the way."""
        for length in sorted(length for length in self.branches if length <= len(self.tokens)):
            self.branches.remove(length)
            self.state.advance(length, least=RECORD_PAGE_ROWS)
            if self.state.reaches(length):
                self.checkpoints.add(self.tokens[:length], self.state)
        self.state.advance(len(self.tokens))

    def record_moves(self, path: list[int]) -> tuple[list[int], list[int]]:
        """The records that must move before `path` is committed, and where to."""
        committed = len(self.tokens)
        moved = [(node, depth) for depth, node in enumerate(path) if node != depth]
        sources = self.state.cache_rows([committed + node for node, _ in moved])
        return sources, self.state.cache_rows([committed + depth for _, depth in moved])

    def commit(self, path: list[int]) -> tuple[list[int], list[int]]:
        self.state.records.truncate(len(self.tokens) + len(path) - self.state.folded)
        return super().commit(path)

    def rewind(self, length: int) -> None:
        if length < len(self.tokens):
            length = self._take_state(self, length)
        super().rewind(length)

    def inherit(self, source: Session, length: int) -> None:
        assert isinstance(source, HybridSession)
        length = min(length, len(source.tokens))
        # Where two sequences part, a third probably will: after a system prompt, say.
        if length:
            self.expect_branch(length)
        super().inherit(source, self._take_state(source, length))

    def _take_state(self, source: "HybridSession", length: int) -> int:
        """Take the state after as many as possible of the source's first `length` tokens. Returns how many."""
        state: RecurrentState | None = source.state
        if not source.state.reaches(length):
            state, length = self.checkpoints.longest(source.tokens[:length])
        self.state = state.fork(length) if state else RecurrentState(self.state.cache)
        return length


class HybridPool(TreePool):
    """Sessions on a backend that has a `state_shape`."""

    def __init__(self, backend: Backend, layers: tuple[int, ...], spec: TargetSpec) -> None:
        super().__init__(backend, layers)
        shape = backend.state_shape
        assert shape
        self.states = StateCache(shape, self.cache.graphs)
        self.checkpoints = Checkpoints()
        self.tokens_per_session = math.ceil(shape.bytes_per_sequence / bytes_per_token(spec, shape.dtype))
        #: They are folded only before the next pass, so that meanwhile others can inherit any part of the last.
        self._unfolded: weakref.WeakValueDictionary[int, HybridSession] = weakref.WeakValueDictionary()

    @property
    def tokens_held(self) -> int:
        return super().tokens_held + self.tokens_per_session * (len(self._open) + len(self.checkpoints))

    def reserve(self, tokens: int, sequences: int = 1) -> None:
        super().reserve(tokens, sequences)
        self.states.reserve(sequences + self.checkpoints.most, PREFILL_ROWS)

    def expect_remembered(self, sessions: int) -> None:
        self.checkpoints.most = sessions + SPARE_CHECKPOINTS

    def forget(self) -> None:
        self.checkpoints.clear()

    def _new_session(self) -> Session:
        return HybridSession(self)

    def run(self, feeds: list[Feed]) -> Output:
        outputs = []
        for one_pass in _short_passes(feeds):
            sessions = [_hybrid(feed.session) for feed in one_pass]
            for session in (*self._unfolded.values(), *sessions):
                session.fold()
            self._unfolded = weakref.WeakValueDictionary(enumerate(sessions))
            outputs.append(super().run(one_pass))
        return Output.join(outputs)

    def keep(self, paths: list[tuple[Session, list[int]]]) -> None:
        moves = [_hybrid(session).record_moves(path) for session, path in paths]
        sources = [row for rows, _ in moves for row in rows]
        if sources:
            self.states.records.move_rows(sources, [row for _, rows in moves for row in rows])
        super().keep(paths)


def pool_on(backend: Backend, layers: tuple[int, ...], spec: TargetSpec) -> TreePool:
    """The kind of pool that a backend needs."""
    return HybridPool(backend, layers, spec) if backend.state_shape else TreePool(backend, layers)


def _hybrid(session: Session) -> HybridSession:
    assert isinstance(session, HybridSession)
    return session


def _short_passes(feeds: list[Feed]) -> list[list[Feed]]:
    """The feeds in order, cut so that a pass commits at most PREFILL_ROWS. A row's records outweigh its keys by far."""
    passes: list[list[Feed]] = [[]]
    rows_left = PREFILL_ROWS
    for feed in feeds:
        while feed.parents is None and len(feed.tokens) > rows_left:
            rest = feed.tokens[rows_left:]
            if rows_left:
                passes[-1].append(Feed(feed.session, feed.tokens[:rows_left], max(0, feed.logit_rows - len(rest))))
            feed = Feed(feed.session, rest, min(feed.logit_rows, len(rest)))
            passes.append([])
            rows_left = PREFILL_ROWS
        passes[-1].append(feed)
        if feed.parents is None:
            rows_left -= len(feed.tokens)
    return passes
