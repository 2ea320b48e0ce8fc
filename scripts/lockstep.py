"""Decode with several engines round by round, so that all meet the same swings in the machine's speed."""

from collections.abc import Iterator

from draftsmith.decode.generation import Round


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
