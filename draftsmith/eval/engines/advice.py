"""What to do about the entries. Nothing here starts or asks a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from draftsmith.eval.engines.base import HEAD
from draftsmith.eval.engines.entries import Entry
from draftsmith.eval.verdict import MIN_PROMPTS

ACCEPTANCE_TOLERANCE = 0.05  # rounding and an answer's last round explain a gap up to this share


@dataclass(frozen=True)
class Advice:
    """Whether and how to draft in one engine, judged at the lightest load that was measured."""

    use_head: bool
    best: Entry | None
    """The fastest setting that clearly beats plain decoding, with or without the head. None: serve plainly."""
    best_with_head: Entry
    """The best setting that uses the head, be it a gain or a loss."""
    stops_paying_at: int | None
    """The lightest load at which `best` has no clear gain. None if it had one at every load."""
    text: str

    @property
    def head_speedup(self) -> float:
        return self.best_with_head.speedup


def advise(engine: str, entries: Sequence[Entry]) -> Advice:
    """`engine` is the name to print. At least one of the entries at the lightest load must use the head."""
    lightest = min(entry.concurrency for entry in entries)
    candidates = [entry for entry in entries if entry.concurrency == lightest]
    with_head = [entry for entry in candidates if entry.uses_head]
    best = _fastest_gain(candidates)
    best_with_head = _fastest_gain(with_head) or max(with_head, key=lambda entry: entry.speedup)
    use_head = best is not None and best.uses_head

    if use_head:
        lines = [f"Use this head in {engine} here: {_describe(best_with_head)}."]
    else:
        lines = [f"Do not use this head in {engine} here. Its best was {_describe(best_with_head)}."]
        if best_with_head.speedup > 1 and not _gains(best_with_head):
            lines.append("That is no clear gain. More prompts, on a quiet machine, would narrow the interval.")
        if best is None:
            lines.append("Serve the model plainly.")
        else:
            lines.append(f"The engine does better without it: {_describe(best)}.")

    stops_paying_at = None
    if best is not None:
        if best.command:
            lines.append(f"Serve it with: {best.command}")
        stops_paying_at, sentence = _under_load(best, entries)
        lines.append(sentence)
    lines += _gains_at_other_loads(best, entries, lightest)
    if best_with_head.prompts < MIN_PROMPTS:
        lines[0] += f" This rests on too few prompts: {best_with_head.prompts}. Use at least {MIN_PROMPTS}."
    return Advice(use_head, best, best_with_head, stops_paying_at, "\n".join(lines))


def acceptance_warnings(engine: str, entries: Sequence[Entry], chain: Sequence[Mapping[str, float]]) -> list[str]:
    """Where the head alone accepts otherwise than `chain` of results.json, or less under load.

    `chain` must come from the same prompts and the same number of new tokens.
    """
    ours = {row["drafted"]: row["acceptance_length"] for row in chain}
    warnings = []
    for drafted in sorted({entry.drafted for entry in entries if entry.name == HEAD}):
        lightest, *heavier = _by_load(entries, HEAD, drafted)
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
                f"{accepts} at {_load(lightest.concurrency)}, but {worst.acceptance_length:.2f} at "
                f"{_load(worst.concurrency)}. Load does not change what a head predicts, so this points to a fault "
                "in how the engine batches drafts."
            )
    return warnings


def _gains(entry: Entry) -> bool:
    """Whether the whole interval lies above plain decoding."""
    return entry.speedup_interval[0] > 1


def _fastest_gain(entries: Sequence[Entry]) -> Entry | None:
    return max(filter(_gains, entries), key=lambda entry: entry.speedup, default=None)


def _by_load(entries: Sequence[Entry], name: str, drafted: int) -> list[Entry]:
    """One setting's entries, from the lightest load up."""
    own = [entry for entry in entries if (entry.name, entry.drafted) == (name, drafted)]
    return sorted(own, key=lambda entry: entry.concurrency)


def _under_load(best: Entry, entries: Sequence[Entry]) -> tuple[int | None, str]:
    """The load at which this setting stops paying, and a sentence about it."""
    own = _by_load(entries, best.name, best.drafted)
    for entry in own:
        if not _gains(entry):
            return entry.concurrency, f"It stops paying at {_load(entry.concurrency)}: {_speedup(entry)}."
    if len(own) == 1:
        return None, "No other load was measured. Drafting pays less under load, so set eval.concurrency to yours."
    heaviest = own[-1]
    return None, f"It still pays at {_load(heaviest.concurrency)}, the most that was measured: {_speedup(heaviest)}."


def _gains_at_other_loads(best: Entry | None, entries: Sequence[Entry], lightest: int) -> list[str]:
    """A line for each heavier load at which another setting is the fastest."""
    own = _by_load(entries, best.name, best.drafted) if best else []
    lines = []
    for load in sorted({entry.concurrency for entry in entries} - {lightest}):
        fastest = _fastest_gain([entry for entry in entries if entry.concurrency == load])
        if fastest is not None and fastest not in own:
            lines.append(f"Under more load the fastest is {_describe(fastest)}.")
            if fastest.command:
                lines.append(f"Serve that with: {fastest.command}")
    return lines


def _describe(entry: Entry) -> str:
    setting = f"'{entry.name}' and {entry.drafted} drafted"
    return f"{_speedup(entry)} the speed of plain decoding at {_load(entry.concurrency)}, with {setting}"


def _speedup(entry: Entry) -> str:
    low, high = entry.speedup_interval
    return f"{entry.speedup:.2f}x ({low:.2f}-{high:.2f})"


def _load(concurrency: int) -> str:
    return "one request" if concurrency == 1 else f"{concurrency} requests at once"
