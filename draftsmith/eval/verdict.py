"""Whether drafting pays."""

from typing import Any

Entry = dict[str, Any]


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
