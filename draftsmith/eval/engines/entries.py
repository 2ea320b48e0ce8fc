"""From timed waves to the entries under `engine` in results.json."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from draftsmith.eval.engines.base import Setting
from draftsmith.eval.engines.server import Wave

Sweeps = Sequence[Sequence[Wave]]
"""For each sweep over the prompts, its waves in order."""

BOOTSTRAP_RESAMPLES = 1000


@dataclass(frozen=True)
class Entry:
    """One setting at one load, against the same engine's plain decoding of the same requests."""

    name: str
    drafted: int
    concurrency: int
    acceptance_length: float
    """Tokens from verification rounds, divided by those rounds. A round without a draft counts as one token."""
    speedup: float
    """Of whole requests, with the prompts' time."""
    speedup_interval: list[float]
    """Spans the 95% bootstrap interval of each sweep, so it widens when the machine's speed changes between them."""
    uses_head: bool
    command: str | None
    """Serves this setting. None for a server that was already running."""
    tokens_per_second: float
    """Of all the requests together."""
    plain_tokens_per_second: float
    prompts: int
    requests: int
    identical_outputs: int
    """How many of the requests got plain decoding's tokens. Rounding in another batch shape can change a close call."""


def make_entry(setting: Setting, command: str | None, prompts: int, plain: Sweeps, drafting: Sweeps) -> Entry:
    plain_waves = [wave for sweep in plain for wave in sweep]
    waves = [wave for sweep in drafting for wave in sweep]
    plain_outputs = [output for wave in plain_waves for output in wave.outputs]
    outputs = [output for wave in waves for output in wave.outputs]

    speed = _tokens_per_second(waves)
    plain_speed = _tokens_per_second(plain_waves)
    speedup = speed / plain_speed
    bounds = [speedup]
    for plain_sweep, sweep in zip(plain, drafting, strict=True):
        bounds += _speedup_interval(plain_sweep, sweep)

    rounds = sum(wave.rounds for wave in waves)
    return Entry(
        name=setting.name,
        drafted=setting.drafted,
        concurrency=len(waves[0].outputs),
        acceptance_length=sum(wave.decoded for wave in waves) / rounds if rounds else 1.0,
        speedup=speedup,
        speedup_interval=[min(bounds), max(bounds)],
        uses_head=setting.uses_head,
        command=command,
        tokens_per_second=speed,
        plain_tokens_per_second=plain_speed,
        prompts=prompts,
        requests=len(outputs),
        identical_outputs=sum(ours == theirs for ours, theirs in zip(outputs, plain_outputs, strict=True)),
    )


def _tokens_per_second(waves: Sequence[Wave]) -> float:
    return sum(wave.new_tokens for wave in waves) / sum(wave.seconds for wave in waves)


def _speedup_interval(plain: Sequence[Wave], drafting: Sequence[Wave]) -> list[float]:
    """The 95% percentile bootstrap over pairs of waves."""

    def speedup(chosen: np.ndarray) -> float:
        speed = _tokens_per_second([drafting[index] for index in chosen])
        return speed / _tokens_per_second([plain[index] for index in chosen])

    pairs = np.arange(len(plain))
    result = stats.bootstrap(
        (pairs,), speedup, vectorized=False, n_resamples=BOOTSTRAP_RESAMPLES, method="percentile", rng=0
    )
    return [float(bound) for bound in result.confidence_interval]
