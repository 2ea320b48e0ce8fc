"""The page's charts."""

import base64
import io
import textwrap
from operator import attrgetter
from typing import Any, cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from draftsmith.eval.metrics import grouped
from draftsmith.eval.report.wording import one_line
from draftsmith.eval.results import (
    PLAIN,
    EngineEntry,
    LoadEntry,
    Results,
    TrainingPoint,
    VariantEntry,
    label_of,
    of_run,
)

STYLE: Any = {
    # Names come from users' files, so they are never read as formulas.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
REFERENCE_LINE: dict[str, Any] = {"color": "#666", "linestyle": "--", "linewidth": 1}
# Sizes are in inches.
WIDTH = 5.2
HEIGHT = 3.0
LEGEND_LINE_HEIGHT = 0.2
MAX_TASKS = 24
LABEL_WIDTH = 28  # characters
MAX_DEPTH = 10
ROW_SHARE = 0.8  # of a row's height, over which its dots are spread
HEADROOM = 1.1  # how far an axis reaches beyond its data

#: A value and its interval, by the name of their row.
Dots = dict[str, tuple[float, list[float] | None]]


@matplotlib.rc_context(STYLE)
def charts_of(results: Results) -> dict[str, str]:
    """Each as an SVG image in a data URL, by its title."""
    charts = {}
    if results.comparison:
        fastest, *others = results.ranking
        pairs = {str(entry.run): results.pair(entry, fastest) for entry in others}
        dots: Dots = {name: (pair.speedup, pair.speedup_interval) for name, pair in pairs.items()}
        charts["The heads"] = dot_chart("speed against the fastest", {"": {str(fastest.run): (1.0, None)} | dots})
    for advice in results.engine_advice:
        entries = [entry for entry in results.engine if entry.run == advice.run]
        charts[of_run(advice.run, f"Speed-up against load in {advice.title}")] = speedup_by_load(entries)
    if results.load:
        charts["Throughput against load"] = by_load(results.load, "tokens a second", "tokens_per_second")
        charts["Latency against load"] = by_load(results.load, "median seconds a token", "latency.time_per_token")
    by_task = {entry.name: _task_dots(entry) for entry in results.results}
    charts["Speed-up by task"] = dot_chart("end-to-end speed-up", by_task, reference=1)
    charts["Acceptance by depth"] = acceptance_by_depth(results.results)
    charts["Speed against tree size"] = speed_by_tree_size(results.results, results.baselines)
    if results.training:
        charts["Training"] = training_curve(results.training)
    return charts


@matplotlib.rc_context(STYLE)
def dot_chart(title: str, series: dict[str, Dots], reference: float | None = None) -> str:
    """Each series has a colour, and in each row a dot with a line for its interval."""
    rows = list(dict.fromkeys(name for dots in series.values() for name in dots))
    axes = _new_axes(xlabel=f"{title},\nwith 95% interval", ylim=(len(rows) - 0.5, -0.5))
    for index, (label, dots) in enumerate(series.items()):
        offset = ROW_SHARE * ((index + 0.5) / len(series) - 0.5)
        heights = [rows.index(name) + offset for name in dots]
        (line,) = axes.plot([value for value, _ in dots.values()], heights, "o", label=label)
        for height, (value, bounds) in zip(heights, dots.values(), strict=True):
            axes.plot(bounds or [value, value], [height, height], color=line.get_color())
    if reference:
        axes.axvline(reference, **REFERENCE_LINE)
    axes.set_yticks(range(len(rows)), [textwrap.fill(one_line(name), LABEL_WIDTH, max_lines=3) for name in rows])
    return _render(axes, 1.2 + (0.3 + 0.1 * len(series)) * len(rows))


def _task_dots(entry: VariantEntry) -> Dots:
    tasks = list(entry.tasks.items())[:MAX_TASKS]
    return {task: (one.end_to_end_speedup or 0.0, one.end_to_end_interval) for task, one in tasks}


def speedup_by_load(entries: list[EngineEntry]) -> str:
    """A line for each of an engine's drafting modes."""
    axes = _load_axes(entries, "speed-up, with 95% interval")
    for label, points in grouped(entries, lambda entry: f"{entry.name}, {entry.drafted} drafted").items():
        loads = [point.concurrency for point in points]
        (line,) = axes.plot(loads, [point.speedup for point in points], "o-", label=label)
        lows, highs = zip(*(point.speedup_interval for point in points), strict=True)
        axes.vlines(loads, lows, highs, color=line.get_color(), linewidth=6, alpha=0.3)
    axes.axhline(1, label=PLAIN, **REFERENCE_LINE)
    return _render(axes)


def by_load(entries: list[LoadEntry], title: str, field: str) -> str:
    """For each decoder a line of that field, and a dashed one of plain decoding's."""
    axes = _load_axes(entries, title)
    for label, points in grouped(entries, lambda entry: entry.name).items():
        loads, drafting, plain = zip(*map(attrgetter("concurrency", field, f"plain_{field}"), points), strict=True)
        (line,) = axes.plot(loads, drafting, "o-", label=label)
        axes.plot(loads, plain, "o--", color=line.get_color(), fillstyle="none", label=of_run(points[0].run, PLAIN))
    return _render(axes)


def acceptance_by_depth(entries: list[VariantEntry]) -> str:
    axes = _new_axes(xlabel="depth", ylabel="share of rounds that get this far", ylim=(0, 1))
    for entry in entries:
        shares = entry.acceptance_by_depth[:MAX_DEPTH]
        axes.plot(range(1, len(shares) + 1), shares, "o-", label=entry.name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _render(axes)


def speed_by_tree_size(entries: list[VariantEntry], baselines: list[VariantEntry]) -> str:
    """A line for each run, mix of drafters and temperature."""
    axes = _new_axes(xlabel="nodes verified in a round, on average", ylabel="tokens a second")
    lines = grouped(entries, lambda entry: of_run(entry.run, label_of(str(entry.drafter), entry.temperature)))
    for label, line in lines.items():
        sizes, speeds = zip(*sorted((one.mean_tree_size, one.tokens_per_second or 0.0) for one in line), strict=True)
        axes.plot(sizes, speeds, "o-", label=label)
    # Merged runs have no one plain decoding, and none of their entries has this name.
    for entry in baselines:
        if entry.name == PLAIN and entry.tokens_per_second:
            axes.axhline(entry.tokens_per_second, label=PLAIN, **REFERENCE_LINE)
    axes.set_xlim(0, HEADROOM * axes.get_xlim()[1])
    return _render(axes)


def training_curve(points: list[TrainingPoint]) -> str:
    axes = _new_axes(xlabel="step")
    axes.plot([point.step for point in points], [point.loss for point in points], linewidth=1)
    axes.set_ylabel("training loss", color="C0")
    right = axes.twinx()
    for key, style, label in [
        ("chain_acceptance_length", "o-", "in chains of 3 drafted tokens, as engines draft"),
        ("acceptance_length", "x:", "in draftsmith's trees of 16 nodes"),
    ]:
        if scores := {point.step: getattr(point, key) for point in points if getattr(point, key)}:
            right.plot(list(scores), list(scores.values()), style, color="C1", label=label)
    right.set_ylabel("held-out acceptance length", color="C1")
    right.spines["right"].set_visible(True)
    return _render(axes)


def _new_axes(**settings: Any) -> Axes:
    return Figure(layout="constrained").add_subplot(**settings)


def _load_axes(entries: list[Any], ylabel: str) -> Axes:
    axes = _new_axes(xlabel="requests at once", ylabel=ylabel, xscale="log")
    loads = sorted({entry.concurrency for entry in entries})
    axes.set_xticks(loads, [str(load) for load in loads])
    axes.minorticks_off()
    return axes


def _render(axes: Axes, height: float = HEIGHT) -> str:
    """A chart of that height, with the legend below it."""
    figure = cast(Figure, axes.figure)
    if axes.get_autoscaley_on():
        axes.set_ylim(0, HEADROOM * axes.get_ylim()[1])
    labels = [label for drawn in figure.axes for label in drawn.get_legend_handles_labels()[1]]
    figure.set_size_inches(WIDTH, height + LEGEND_LINE_HEIGHT * len(labels))
    if labels:
        figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
