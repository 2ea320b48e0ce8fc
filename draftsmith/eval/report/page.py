"""One self-contained page for one or several evaluations."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from draftsmith.eval.report import charts, summary
from draftsmith.eval.results import Results
from draftsmith.files import write_text


def _merge(runs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Several results as one, each entry named after its run. Examples come from the run with the best drafter."""
    if len(runs) == 1:
        return next(iter(runs.values()))
    merged = dict(max(runs.values(), key=lambda run: summary.best_entry(run)["speedup"] or 0))
    for part in ("results", "baselines"):
        merged[part] = [
            entry | {"name": f"{name}: {entry['name']}"} for name, run in runs.items() for entry in run[part]
        ]
    merged["warnings"] = [f"{name}: {warning}" for name, run in runs.items() for warning in run["warnings"]]
    for key in ("target", "hardware", "dtype"):
        if len({run["environment"][key] for run in runs.values()}) > 1:
            merged["warnings"].append(f"The runs differ in {key}. Each speed-up is over its own run's plain decoding.")
    return merged


def merge(runs: dict[str, Results]) -> Results:
    return Results.model_validate(_merge({name: run.content for name, run in runs.items()}))


def write_report(runs: dict[str, Results], path: Path) -> None:
    merged = merge(runs)
    results = merged.content
    entries, tree = results["results"], results["examples"]["tree"]
    plain = next((entry for entry in results["baselines"] if entry["name"] == "plain"), None)
    pictures = {
        "Speed-up by task": charts.speedup_by_task(entries),
        "Acceptance by depth": charts.acceptance_by_depth(entries),
        "Speed against tree size": charts.speed_by_size(entries, plain),
    }
    if results["training"]:
        pictures["Training"] = charts.training_curve(results["training"])
    pages = Environment(loader=PackageLoader("draftsmith.eval", "report"), autoescape=True, undefined=StrictUndefined)
    parts = {
        "pictures": pictures,
        "tree": tree and charts.tree_layout(tree),
        "summary": summary,
        "verdict": merged.verdict,
    }
    write_text(
        path,
        pages.get_template("report.html.jinja").render(
            results=results, runs={name: run.content for name, run in runs.items()}, **parts
        ),
    )
