"""One report on several runs: those that `draftsmith report` is given, or the jobs of a sweep."""

from pathlib import Path
from typing import Any

from draftsmith.errors import UserError
from draftsmith.eval.report.charts import dot_chart
from draftsmith.eval.report.render import Report, report_of
from draftsmith.eval.report.tables import ReportTable, Row
from draftsmith.eval.report.wording import without_model_folders
from draftsmith.eval.results import Results
from draftsmith.heads.folder import head_target
from draftsmith.intervals import as_gain, interval, with_interval
from draftsmith.layout import RunFolder
from draftsmith.train.best_head import SCORE, training_notes

CAPTION = "Held-out acceptance length of each head alone, in greedy chains of 3 drafted tokens."
NOTE = "Ranges are 95% bootstrap intervals over rows. Two heads are paired row by row, which narrows theirs."


def summary(runs: dict[str, Path], for_page: bool = True, by_evaluation: bool = True) -> Report:
    """Their evaluations side by side or, if one was only trained, their held-out scores."""
    only_trained = [path for path in map(RunFolder, runs.values()) if path.head.exists() and not path.results.exists()]
    if by_evaluation and not only_trained:
        return report_of({name: Results.read(path) for name, path in runs.items()}, for_page)

    folders = {name: RunFolder(path) for name, path in runs.items()}
    notes = {name: training_notes(folder.head) for name, folder in folders.items()}
    if unscored := [path for name, path in runs.items() if SCORE not in notes[name]]:
        raise UserError(f"{unscored[0]} has no head with a held-out score. Leave it out, or evaluate all the runs.")
    notes = dict(sorted(notes.items(), key=lambda item: -item[1][SCORE]))
    scores = {name: (one[SCORE], one.get(f"{SCORE}_interval")) for name, one in notes.items()}
    best, *others = notes
    gaps = {name: _paired(notes[name], notes[best]) for name in others}

    all_evaluated = all(folder.results.exists() for folder in folders.values())
    rows = []
    for name, one in notes.items():
        gap = gaps.get(name)
        row: Row = {"run": name, "steps": one["step"], "acceptance (95%)": with_interval(*scores[name])}
        row["against the best (95%)"] = as_gain(*gap) if gap else "-" if name == best else "other rows"
        if all_evaluated:
            entry = Results.read(runs[name]).best
            row["speed-up, timed apart"] = with_interval(entry.end_to_end_speedup, entry.end_to_end_interval, "x")
        rows.append(row)

    rivals = [name for name, gap in gaps.items() if not (gap and gap[1] and gap[1][1] < 1)]
    lead = f", but cannot be told from {', '.join(rivals)}" if rivals else ", clearly more than any other" * bool(gaps)
    verdict = (
        f"{best} accepts the most, {with_interval(*scores[best])} tokens a round{lead}. "
        "A cheaper head can be faster all the same, so time them side by side with eval.compare."
    )
    remarks = ["Some heads were scored on other rows. data.validation_path gives all the same prompts."]
    target = head_target(folders[best].head)
    held_out = notes[best].get("held_out", {}).get("tokens")
    return Report(
        f"Draft heads for {without_model_folders(target.name if target else '')}",
        verdict,
        [] if all(gaps.values()) else remarks,
        [ReportTable("Held-out acceptance", CAPTION, rows, NOTE)],
        {"The heads": dot_chart("held-out acceptance length", {"": scores})} if for_page else {},
        [f"{best} was scored on {len(held_out)} rows, with {sum(held_out):,} tokens."] if held_out else [],
    )


def _paired(notes: dict[str, Any], other: dict[str, Any]) -> tuple[float, list[float] | None] | None:
    """The ratio of two scores and its interval, if they are of the same rows."""
    own, theirs = notes.get("held_out"), other.get("held_out")
    if not own or not theirs or own["id"] != theirs["id"]:
        return None
    return notes[SCORE] / other[SCORE], interval([own["tokens"], theirs["rounds"]], [own["rounds"], theirs["tokens"]])
