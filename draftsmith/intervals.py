"""95% bootstrap intervals, for held-out scores and evaluations alike."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000


def interval(numerators: Sequence[ArrayLike], denominators: Sequence[ArrayLike]) -> list[float] | None:
    """That of a product of sums divided by another. None if fewer than two samples count.

    Each numerator and denominator has a value for each sample, such as a prompt. All are resampled together.
    """
    values = np.array([*numerators, *denominators], dtype=float)  # [factors, samples]
    # An answer with no rounds says nothing, and a resample of such answers would divide by zero.
    values = values[:, values.all(axis=0)]
    samples = values.shape[1]
    if samples < 2:
        return None
    drawn = np.random.default_rng(0).integers(samples, size=(RESAMPLES, samples))
    sums = values[:, drawn].sum(-1)  # [factors, resamples]
    ratios = sums[: len(numerators)].prod(0) / sums[len(numerators) :].prod(0)
    return np.percentile(ratios, [2.5, 97.5]).tolist()


def with_interval(value: float | None, bounds: list[float] | None, unit: str = "") -> str:
    """As in `1.52x (1.41-1.66)`."""
    text = "-" if value is None else f"{value:.2f}{unit}"
    return f"{text} ({bounds[0]:.2f}-{bounds[1]:.2f})" if bounds else text


def as_gain(ratio: float, bounds: list[float] | None) -> str:
    """As in `+4.1% (+2.0% to +6.2%)`."""
    return f"{ratio - 1:+.1%}" + (f" ({bounds[0] - 1:+.1%} to {bounds[1] - 1:+.1%})" if bounds else "")
