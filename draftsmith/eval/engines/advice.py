"""What follows from a measurement in an engine. Nothing here starts or asks a server."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from draftsmith.eval.engines.plan import EnginePlan
from draftsmith.eval.results import HEAD_PLACEHOLDER, ChainEntry, EngineAdvice, EngineEntry
from draftsmith.eval.verdict import MIN_PROMPTS
from draftsmith.integrations.base import DRAFT_MODEL, HEAD, QUANTISED_HEAD
from draftsmith.integrations.llama_cpp import Q8_0
from draftsmith.intervals import with_interval
from draftsmith.redaction import redact_words

ACCEPTANCE_TOLERANCE = 0.05  # rounding and an answer's last round explain a gap up to this share
#: In a line of advice, it comes before a command.
BEFORE_COMMAND = " with: "


def advise(plan: EnginePlan, entries: list[EngineEntry], version: str | None) -> EngineAdvice:
    """Whether and how to draft, judged at the lowest concurrency."""
    title = " ".join(filter(None, [plan.integration.title, version]))
    lowest = min(entry.concurrency for entry in entries)
    candidates = [entry for entry in entries if entry.concurrency == lowest]
    with_head = [entry for entry in candidates if entry.uses_head]
    best = _fastest_gain(candidates)
    best_with_head = _fastest_gain(with_head) or max(with_head, key=lambda entry: entry.speedup)
    use_head = best is not None and best.uses_head

    if use_head:
        lines = [f"Use this head in {title} here: {_describe(best_with_head)}."]
    elif best and best.name.startswith(DRAFT_MODEL):
        lines = [
            f"Use the small model, and not this head, in {title} here: {_describe(best)}.",
            f"The head's best was {_describe(best_with_head)}.",
        ]
    else:
        lines = [f"Do not use this head in {title} here. Its best was {_describe(best_with_head)}."]
        if best_with_head.speedup > 1 and not _gains(best_with_head):
            lines.append("That is no clear gain. More prompts, on a quiet machine, would narrow the interval.")
        lines.append(f"The engine does better without it: {_describe(best)}." if best else "Serve the model plainly.")
    if best_with_head.prompts < MIN_PROMPTS:
        lines[0] += f" This rests on too few prompts: {best_with_head.prompts}. Use at least {MIN_PROMPTS}."

    advised = _of_mode(entries, best.name, best.drafted) if best else []
    first_loss = next((entry for entry in advised if not _gains(entry)), None)
    if best and best.command:
        lines.append(f"Serve it{BEFORE_COMMAND}{best.command}")
    if first_loss:
        lines.append(f"It stops paying at {_load(first_loss)}: {_speedup(first_loss)}.")
    elif len(advised) == 1:
        lines.append("No other load was measured. Drafting pays less under load, so set eval.concurrency to yours.")
    elif advised:
        lines.append(f"It still pays at {_load(advised[-1])}, the most that was measured: {_speedup(advised[-1])}.")
    for concurrency in sorted({entry.concurrency for entry in entries} - {lowest}):
        fastest = _fastest_gain(entry for entry in entries if entry.concurrency == concurrency)
        if fastest and fastest not in advised:
            lines.append(f"Under more load the fastest is {_describe(fastest)}.")
            if fastest.command:
                lines.append(f"Serve that{BEFORE_COMMAND}{fastest.command}")

    return EngineAdvice(
        engine=plan.integration.engine,
        title=title,
        use_head=use_head,
        speedup=best_with_head.speedup,
        stops_paying_at=first_loss.concurrency if first_loss else None,
        text="\n".join(lines),
        summary="\n".join(line for line in lines if BEFORE_COMMAND not in line),
        plain_command=shlex.join(redact_words(plan.command)) or None,
        draft_flags=_draft_flags(plan, best_with_head),
        export_dtype=Q8_0 if best_with_head.name == QUANTISED_HEAD else plan.dtype,
    )


def acceptance_warnings(engine: str, entries: list[EngineEntry], chain: list[ChainEntry]) -> list[str]:
    """Where the head alone accepts otherwise than in our `chain` of the same prompts, or less under load."""
    # An engine runs a head beyond its own depth and we do not, so those lengths cannot be compared.
    ours = {entry.drafted: entry.acceptance_length for entry in chain if entry.depth == entry.drafted}
    warnings = []
    for drafted in sorted({entry.drafted for entry in entries if entry.name == HEAD}):
        lightest, *heavier = _of_mode(entries, HEAD, drafted)
        accepts = f"With {drafted} drafted, {engine}'s acceptance length is {lightest.acceptance_length:.2f}"
        if lightest.concurrency == 1 and drafted in ours:
            gap = lightest.acceptance_length / ours[drafted] - 1
            if abs(gap) > ACCEPTANCE_TOLERANCE:
                warnings.append(
                    f"{accepts}, and draftsmith's is {ours[drafted]:.2f} ({gap:+.0%}). A quantised model writes other "
                    "answers, which explains a small gap. Otherwise check that the engine serves this head, "
                    "and the very model that it was trained for."
                )
        worst = min(heavier, key=lambda entry: entry.acceptance_length, default=lightest)
        if worst.acceptance_length < lightest.acceptance_length * (1 - ACCEPTANCE_TOLERANCE):
            warnings.append(
                f"{accepts} at {_load(lightest)}, but {worst.acceptance_length:.2f} at {_load(worst)}. Load does not "
                "change what a head predicts, so this points to a fault in how the engine batches drafts."
            )
    return warnings


def _draft_flags(plan: EnginePlan, entry: EngineEntry) -> list[str]:
    """What that entry adds to the plain command, with `HEAD_PLACEHOLDER` for the export."""
    head = plan.exports[HEAD]
    head = replace(head, path=head.path and Path(HEAD_PLACEHOLDER))
    other_modes = {mode.name: mode.flags for mode in plan.integration.other_modes(head, plan.lengths)}
    return list(other_modes.get(entry.name) or plan.integration.head_flags(head, entry.drafted))


def _gains(entry: EngineEntry) -> bool:
    """Whether the whole interval lies above plain decoding."""
    return entry.speedup_interval[0] > 1


def _fastest_gain(entries: Iterable[EngineEntry]) -> EngineEntry | None:
    return max(filter(_gains, entries), key=lambda entry: entry.speedup, default=None)


def _of_mode(entries: list[EngineEntry], name: str, drafted: int) -> list[EngineEntry]:
    """One mode's entries, from the lowest concurrency up."""
    own = [entry for entry in entries if (entry.name, entry.drafted) == (name, drafted)]
    return sorted(own, key=lambda entry: entry.concurrency)


def _describe(entry: EngineEntry) -> str:
    mode = f"'{entry.name}' and {entry.drafted} drafted"
    return f"{_speedup(entry)} the speed of plain decoding at {_load(entry)}, with {mode}"


def _speedup(entry: EngineEntry) -> str:
    return with_interval(entry.speedup, entry.speedup_interval, "x")


def _load(entry: EngineEntry) -> str:
    return "one request" if entry.concurrency == 1 else f"{entry.concurrency} requests at once"
