"""The report's pictures."""

import base64
import io
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from draftsmith.eval.report.summary import Entry

# Names come from users' files, so they are never read as formulas.
STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
MAX_TASKS = 24


def _picture(draw: Callable[[Axes], None], height: float = 3.2) -> str:
    with matplotlib.rc_context(STYLE):
        figure, output = Figure(figsize=(5.2, height), layout="constrained"), io.BytesIO()
        axes = figure.subplots()
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", frameon=False, fontsize=9)
        figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(output.getvalue()).decode()


def speedup_by_task(entries: list[Entry]) -> str:
    tasks = list(dict.fromkeys(task for entry in entries for task in entry["tasks"]))[:MAX_TASKS]

    def draw(axes: Axes) -> None:
        for index, entry in enumerate(entries):
            rows = [(row, entry["tasks"][task]) for row, task in enumerate(tasks) if task in entry["tasks"]]
            places = [row + 0.8 * ((index + 0.5) / len(entries) - 0.5) for row, _ in rows]
            axes.barh(places, [task["speedup"] or 0 for _, task in rows], 0.75 / len(entries), label=entry["name"])
            for place, (_, task) in zip(places, rows, strict=True):
                axes.plot(
                    task["speedup_interval"] or [], [place] * len(task["speedup_interval"] or []), color="#222", lw=1
                )
        axes.axvline(1, color="#666", ls="--", lw=1)
        axes.set_yticks(range(len(tasks)), ["".join(filter(str.isprintable, task))[:24] for task in tasks])
        axes.invert_yaxis()
        axes.set_xlabel("speed-up over plain decoding, with 95% interval")

    return _picture(draw, max(3.2, 1 + (0.2 + 0.1 * len(entries)) * len(tasks) + 0.2 * len(entries)))


def acceptance_by_depth(entries: list[Entry]) -> str:
    def draw(axes: Axes) -> None:
        for entry in entries:
            shares = entry["acceptance_by_depth"][:10]
            axes.plot(range(1, len(shares) + 1), shares, "o-", label=entry["name"])
        axes.set(xlabel="depth", ylabel="share of rounds that get this far", ylim=(0, 1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    return _picture(draw, 3 + 0.2 * len(entries))


def speed_by_size(entries: list[Entry], plain: Entry | None) -> str:
    def draw(axes: Axes) -> None:
        families: dict[str, list[Entry]] = {}
        for entry in entries:
            families.setdefault(
                entry["drafter"] + (f", T={entry['temperature']:g}" if entry["temperature"] else ""), []
            ).append(entry)
        for name, family in families.items():
            points = sorted((entry["mean_tree_size"], entry["tokens_per_second"] or 0) for entry in family)
            axes.plot(*zip(*points, strict=True), "o-", label=name)
        if plain and plain["tokens_per_second"]:
            axes.axhline(plain["tokens_per_second"], color="#666", ls="--", lw=1, label="plain")
        axes.set(xlabel="nodes verified in a round, on average", ylabel="tokens a second")
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])

    return _picture(draw, 3.5)


def training_curve(lines: list[dict[str, Any]]) -> str:
    def draw(axes: Axes) -> None:
        axes.plot([line["step"] for line in lines], [line["loss"] for line in lines], lw=1)
        axes.set_xlabel("step")
        axes.set_ylabel("training loss", color="C0")
        measured, right = [line for line in lines if "acceptance_length" in line], axes.twinx()
        right.plot(
            [line["step"] for line in measured], [line["acceptance_length"] for line in measured], "o-", color="C1"
        )
        right.set_ylabel("held-out acceptance length", color="C1")
        right.spines["right"].set_visible(True)

    return _picture(draw)


def tree_layout(tree: dict[str, Any]) -> dict[str, Any]:
    """A column for each depth and a row for each leaf. A parent stands level with its first child."""
    nodes: list[dict[str, Any]] = []

    def place(node: int, column: int, row: int, parent_row: int) -> int:
        word = tree["words"][node].replace("\n", "↵").replace(" ", "·")
        facts = {"word": word if len(word) < 13 else word[:11] + "…", "source": tree["sources"][node]}
        nodes.append(facts | {"column": column, "row": row, "parent_row": parent_row, "accepted": node in tree["path"]})
        end = row
        for child in (child for child, parent in enumerate(tree["parents"]) if parent == node):
            end = place(child, column + 1, end, row)
        return max(end, row + 1)

    return {"rows": place(0, 0, 0, 0), "nodes": nodes, "columns": 1 + max(node["column"] for node in nodes)}
