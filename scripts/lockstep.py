"""Decode with several engines round by round, so that all meet the same swings in the machine's speed."""

from collections.abc import Iterator

import torch

from draftsmith.decode.engine import Engine
from draftsmith.decode.loop import Round
from draftsmith.target.session import TreeSession

SPARE_CACHE_ROWS = 256  # room for the answer, so that no timed round pays for growing the cache


@torch.inference_mode()
def primed(engine: Engine, prefilled: TreeSession, features: torch.Tensor) -> Engine:
    """A twin of `engine` that has read what `prefilled` has, without a pass of its own. `features` are for its head."""
    twin = engine.twin()
    (caches,) = twin.idle
    caches.session.tokens = list(prefilled.tokens)
    caches.session.cache = engine.target.backend.new_cache(1, prefilled.cache.capacity + SPARE_CACHE_ROWS)
    caches.session.cache.take_over(prefilled.cache)
    # Any token will do as the root: a generation starts by reading the last position again.
    caches.proposer.observe([*prefilled.tokens, 0], features)
    return twin


def in_lockstep(streams: dict[str, Iterator[Round]]) -> dict[str, list[Round]]:
    """Whichever has the fewest tokens goes next. The first pass of each, which reads the prompt, is included."""
    passes = {name: [] for name in streams}
    token_counts = dict.fromkeys(streams, 0)  # of the streams that have not finished
    while token_counts:
        name = min(token_counts, key=token_counts.get)
        round_ = next(streams[name], None)
        if round_ is None:
            del token_counts[name]
        else:
            passes[name].append(round_)
            token_counts[name] += len(round_.tokens)
    return passes
