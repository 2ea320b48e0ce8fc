"""Results in words and as a table, for the terminal and the report alike."""

import sys
from typing import Any

from rich.console import Console
from rich.table import Table

from draftsmith.eval.results import Results
from draftsmith.eval.verdict import best_entry
from draftsmith.terminal import printable

Entry = dict[str, Any]


def number(value: float | None, pattern: str = "{:.2f}") -> str:
    return "-" if value is None else pattern.format(value)


def with_interval(entry: Entry, figure: str, unit: str = "") -> str:
    interval = entry.get(f"{figure}_interval")
    return number(entry[figure], "{:.2f}" + unit) + (" ({:.2f}-{:.2f})".format(*interval) if interval else "")


def sameness(entry: Entry) -> str:
    if entry["identical_outputs"] is None:
        return "lossy" if entry.get("lossy") else "sampled"
    return f"{entry['identical_outputs']}/{entry['prompts']}"


def notes(results: dict[str, Any]) -> list[str]:
    found, entry = list(results["warnings"]), best_entry(results)
    if entry["drafter"] != "plain" and entry["break_even_acceptance"]:
        found.append(
            f"{entry['name']} stops paying below an acceptance length of {entry['break_even_acceptance']:.2f}."
        )
    if entry["looping_share"]:
        rest = entry["without_loops"]
        without = (
            f" Without them: acceptance {rest['acceptance_length']:.2f}, speed-up {number(rest['speedup'])}x."
            if rest
            else ""
        )
        found.append(f"{entry['looping_share']:.0%} of the outputs loop, which flatters any drafter.{without}")
    for each in results["results"] + results["baselines"]:
        for difference in each["differences"]:
            kind = "a near-tie" if difference.get("near_tie") else "too wide for rounding: please report it"
            found.append(
                f"{each['name']} parts from plain decoding at token {difference['position']} of question "
                f"{difference['question']}, turn {difference['turn']}. "
                f"The logit gap is {number(difference['logit_gap'], '{:.2g}')}, {kind}."
            )
    return found


def table(entries: list[Entry]) -> Table:
    result = Table("decoder", box=None, pad_edge=False, header_style="bold")
    for title in ("acceptance", "tokens/s", "vs plain (95%)", "vs generate", "same"):
        result.add_column(title, justify="right", no_wrap=True)
    for entry in entries:
        result.add_row(
            printable(entry["name"]),
            number(entry["acceptance_length"]),
            number(entry["tokens_per_second"], "{:.1f}"),
            with_interval(entry, "speedup", "x"),
            number(entry.get("speedup_over_generate"), "{:.2f}x"),
            sameness(entry),
        )
    return result


def print_summary(results: Results) -> None:
    """Print the table, the verdict and the notes to standard output."""
    content = results.content
    output = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 120)
    output.print(table(content["results"] + content["baselines"]))
    output.print(printable("\n".join(["", results.verdict, *notes(content)[:10]])), soft_wrap=True)
