"""What follows from an evaluation: two sentences that can be forwarded, and the reasons to fail it."""

import math
from typing import TYPE_CHECKING

from draftsmith.intervals import as_gain, with_interval

if TYPE_CHECKING:
    from draftsmith.eval.results import Results, VariantEntry

# A smaller gain does not repay a second model to look after.
WORTHWHILE_SPEEDUP = 1.05
# With fewer, a bootstrap interval is far too narrow. The bundled prompts are just enough.
MIN_PROMPTS = 10


def verdict_of(results: "Results") -> str:
    """An engine's advice comes before the two sentences, as that is what the user will serve with."""
    lines = [f"{advice.run}: {advice.text}" if advice.run else advice.text for advice in results.engine_advice]
    if results.config.eval.engine and not lines:
        lines.append(f"Speed in {results.config.eval.engine} is unknown: its measurement did not finish.")
    best = results.ranking[0]
    if best.is_plain or best.speedup is None:
        return "\n".join([*lines, "No drafting was measured. Name a drafter, and allow several new tokens."])
    speedup = with_interval(best.end_to_end_speedup, best.end_to_end_interval, "x")
    head = f"the head of {best.run}" if best.run else "the head"
    drafters = " and ".join({"head": head, "model": "the small model"}.get(name, name) for name in best.mix)
    gain = f"with {drafters}, draftsmith answers {speedup} as fast on {results.environment.machine}"
    gain += f" at temperature {best.temperature:g}" if best.temperature else ""
    details = _latency(results, best) + _sameness(best)
    first = f"{_advice(results, best)}: {gain}{_lead(results)}."
    return "\n".join([*lines, f"{first} {details[0].upper()}{details[1:]}."])


def _advice(results: "Results", best: "VariantEntry") -> str:
    if wrong_outputs(results):
        return "Check the differences first"
    if best.prompts < MIN_PROMPTS:
        return "Too few prompts to judge"
    low, high = best.end_to_end_interval or best.speedup_interval or (0.0, math.inf)
    if low > WORTHWHILE_SPEEDUP:
        return "Worth deploying"
    return "Not worth deploying here" if high < WORTHWHILE_SPEEDUP else "No clear gain"


def _lead(results: "Results") -> str:
    if not results.comparison:
        return ""
    best, second, *_ = results.ranking
    lead = results.pair(best, second)
    if (lead.speedup_interval or [0])[0] > 1:
        return f"; against the next head, {second.run}, that is {as_gain(lead.speedup, lead.speedup_interval)}"
    return f"; the next head, {second.run}, may be just as fast"


def _latency(results: "Results", best: "VariantEntry") -> str:
    if best.latency_median is None:
        return ""
    plains = [entry for entry in results.baselines if entry.is_plain and entry.temperature == best.temperature]
    # In merged results each run has its own.
    plain = next(entry for entry in plains if not entry.run or best.name.startswith(f"{entry.run}: "))
    return (
        f"the median answer takes {seconds(best.latency_median)} instead of {seconds(plain.latency_median)}, "
        f"the 95th percentile {seconds(best.latency_p95)} instead of {seconds(plain.latency_p95)}, and "
    )


def _sameness(entry: "VariantEntry") -> str:
    if entry.lossy:
        return "lossy sampling changes the output"
    if entry.identical_outputs is None:
        return "the sampled outputs cannot be compared"
    words = f"{entry.identical_outputs} of {entry.prompts} outputs are identical"
    if entry.identical_to_generate not in (None, entry.identical_outputs):
        return f"{words}, {entry.identical_to_generate} to those of transformers"
    return f"{words} under the same seed" if entry.temperature else words


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.{int(value < 0.1)}f} ms"


def wrong_outputs(results: "Results") -> list[str]:
    """A sentence for each decoder whose output differs by more than rounding."""
    # transformers is the reference: if it differs from our plain decoding, every figure rests on a wrong runtime.
    entries = [entry for entry in results.baselines + results.results if entry.drafter or entry.is_generate]
    compared = [(entry.name, entry.differences, entry.prompts) for entry in entries]
    for loaded in results.load:
        compared.append((f"{loaded.name} at concurrency {loaded.concurrency}", loaded.differences, loaded.requests))
    return [
        f"Wrong output: {name} and plain decoding differ by more than rounding on {wide} of {prompts} prompts."
        for name, differences, prompts in compared
        if (wide := sum(not difference.near_tie for difference in differences))
    ]


def missed_thresholds(results: "Results") -> list[str]:
    """A sentence for each `eval.min_*` that a drafter misses."""
    settings, best = results.config.eval, results.best
    # The first mix is the one that the user named. Those that were added to compare with it pass or fail nothing.
    gated = [entry for entry in results.own if settings.drafters or entry.drafter == results.results[0].drafter]
    checks = [(entry.name, "acceptance", entry.acceptance_length) for entry in gated]
    # With `eval.engine`, the speed-up that counts is the head's in that engine.
    if not settings.engine:
        checks += [(entry.name, "speedup", entry.speedup or 0.0) for entry in gated]
    elif not results.engine_advice:
        checks.append((f"The head, unmeasured in {settings.engine},", "speedup", 0.0))
    checks += [(f"The head in {advice.title}", "speedup", advice.speedup) for advice in results.engine_advice]
    rivals = [entry for entry in results.ranking if entry is not best]
    checks += [(f"Against {one.run}, {best.run}", "gain", results.pair(best, one).speedup) for one in rivals[:1]]
    return [
        f"{name} has {metric} {value:.2f}, below eval.min_{metric}={least}."
        for name, metric, value in checks
        if (least := getattr(settings, f"min_{metric}")) is not None and value < least
    ]
