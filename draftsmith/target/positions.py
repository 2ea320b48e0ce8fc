"""How many positions a model can read, given the scaling of its rotary positions."""

from typing import Any

#: These spread the trained positions over `factor` times as many, whatever `max_position_embeddings` says.
STRETCHING = ("yarn", "linear")


def context_length(stated: int, rope: dict[str, Any]) -> int:
    """`stated` is the config's `max_position_embeddings`, and `rope` its `rope_parameters`."""
    kind = rope.get("rope_type")
    trained = rope.get("original_max_position_embeddings") or stated
    if kind == "longrope":
        # Past this point the model changes the frequencies of all earlier positions, which no cache survives.
        return trained
    if kind in STRETCHING:
        return max(stated, int(trained * (rope.get("factor") or 1)))
    return stated
