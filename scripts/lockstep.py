"""Decode with several engines round by round, so that all meet the same swings in the machine's speed."""

from collections.abc import Iterator

import torch

from draftsmith.decode.engine import Engine
from draftsmith.decode.loop import Round
from draftsmith.target.backends.base import KVCache


@torch.inference_mode()
def primed(engine: Engine, text: list[int], cache: KVCache, features: torch.Tensor) -> Engine:
    """A twin of `engine` that has read `text`, given the target's cache and the head's features for it."""
    twin = engine.twin()
    session, drafting = twin.idle[0]
    session.tokens, session.cache = list(text), engine.target.backend.new_cache(1, cache.capacity + 256)
    session.cache.take_over(cache)
    drafting.observe([*text, 0], features)
    return twin


def in_lockstep(streams: dict[object, Iterator[Round]]) -> dict[object, list[Round]]:
    """Whichever has the fewest tokens goes next. The first pass of each, which reads the prompt, is included."""
    passes, counts = {name: [] for name in streams}, dict.fromkeys(streams, 0)
    while counts:
        name = min(counts, key=counts.get)
        if one := next(streams[name], None):
            passes[name].append(one)
            counts[name] += len(one.tokens)
        else:
            del counts[name]
    return passes
