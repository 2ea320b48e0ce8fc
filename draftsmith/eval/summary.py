"""Results in words and as a table, for the terminal and the report alike."""

from typing import Any

from rich.table import Table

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


def best_entry(results: dict[str, Any]) -> Entry:
    """The fastest drafter, a lossless one if there is any."""
    return max(results["results"], key=lambda entry: (not entry["lossy"], entry["speedup"] or 0))


def verdict(results: dict[str, Any]) -> str:
    entry = best_entry(results)
    if entry["drafter"] == "plain" or entry["speedup"] is None:
        return "No drafting was measured, so there is nothing to decide: name a drafter and allow several new tokens."
    low, high = entry["speedup_interval"] or (0, float("inf"))
    advice = "Worth deploying" if low > 1.05 else "Not worth deploying here" if high < 1.05 else "No clear gain"
    ties = sum(bool(difference.get("near_tie")) for difference in entry["differences"])
    if entry["identical_outputs"] is None:
        output = (
            "lossy sampling, which changes the output" if entry["lossy"] else "sampled output, which is not compared"
        )
    else:
        output = f"{entry['identical_outputs']} of {entry['prompts']} outputs identical"
        output += f" and {ties} parting at a near-tie" if ties else ""
        advice = "Check the differences first" if ties < len(entry["differences"]) else advice
    return f"{advice}: {entry['name']} decodes {entry['speedup']:.2f}x as fast as plain decoding, with {output}."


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
