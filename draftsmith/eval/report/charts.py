"""The page's charts."""

import base64
import io
import textwrap
from collections.abc import Callable
from operator import attrgetter
from typing import Any, cast

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from draftsmith.eval.metrics import grouped
from draftsmith.eval.results import PLAIN, EngineEntry, LoadEntry, Results, TrainingPoint, VariantEntry, label_of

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
MAX_TASK_CHARACTERS = 24
MAX_DEPTH = 10
BAR_GROUP_HEIGHT = 0.8  # the share of a task's row that its bars take
HEADROOM = 1.1  # how far an axis reaches beyond its data


@matplotlib.rc_context(STYLE)
def charts_of(results: Results) -> dict[str, str]:
    """Each as an SVG image in a data URL, by its title."""
    charts = {}
    if results.comparison:
        fastest, *others = results.ranking
        pairs = {str(entry.run): results.pair(entry, fastest) for entry in others}
        figures = {name: (pair.speedup, pair.speedup_interval) for name, pair in pairs.items()}
        charts["The heads"] = ranking_chart("speed against the fastest", {str(fastest.run): (1.0, None)} | figures)
    for advice in results.engine_advice:
        entries = [entry for entry in results.engine if entry.run == advice.run]
        where = f"{advice.title}, {advice.run}" if advice.run else advice.title
        charts[f"Speed-up against load in {where}"] = speedup_by_load(entries)
    if results.load:
        throughputs = attrgetter("tokens_per_second", "plain_tokens_per_second")
        latencies = attrgetter("latency.time_per_token", "plain_latency.time_per_token")
        charts["Throughput against load"] = by_load(results.load, "tokens a second", throughputs)
        charts["Latency against load"] = by_load(results.load, "median seconds a token", latencies)
    charts["Speed-up by task"] = speedup_by_task(results.results)
    charts["Acceptance by depth"] = acceptance_by_depth(results.results)
    charts["Speed against tree size"] = speed_by_tree_size(results.results, results.baselines)
    if results.training:
        charts["Training"] = training_curve(results.training)
    return charts


@matplotlib.rc_context(STYLE)
def ranking_chart(title: str, figures: dict[str, tuple[float, list[float] | None]]) -> str:
    """A dot for each name, from the top, with a line for its interval."""
    axes = _new_axes(xlabel=f"{title},\nwith 95% interval")
    for row, (value, bounds) in enumerate(figures.values()):
        axes.plot(bounds or [value] * 2, [row, row], "-", [value], [row], "o", color="C0")
    axes.set_yticks(range(len(figures)), [textwrap.fill(name, MAX_TASK_CHARACTERS + 8) for name in figures])
    axes.set_ylim(len(figures) - 0.5, -0.5)
    return _render(axes, 1.2 + 0.4 * len(figures))


def speedup_by_task(entries: list[VariantEntry]) -> str:
    tasks = list(dict.fromkeys(task for entry in entries for task in entry.tasks))[:MAX_TASKS]
    bar_height = BAR_GROUP_HEIGHT / len(entries)
    axes = _new_axes(xlabel="end-to-end speed-up, with 95% interval")
    for index, entry in enumerate(entries):
        offset = (index + 0.5) * bar_height - BAR_GROUP_HEIGHT / 2
        bars = {row + offset: entry.tasks[task] for row, task in enumerate(tasks) if task in entry.tasks}
        speedups = [metrics.end_to_end_speedup or 0.0 for metrics in bars.values()]
        axes.barh(list(bars), speedups, height=bar_height, edgecolor="white", label=entry.name)
        for y, metrics in bars.items():
            if metrics.end_to_end_interval:
                axes.plot(metrics.end_to_end_interval, [y, y], color="#222", linewidth=1)
    axes.axvline(1, **REFERENCE_LINE)
    labels = ["".join(filter(str.isprintable, task))[:MAX_TASK_CHARACTERS] for task in tasks]
    axes.set_yticks(range(len(tasks)), labels)
    axes.set_ylim(len(tasks) - 0.5, -0.5)
    task_height = 0.2 + 0.1 * len(entries)
    return _render(axes, max(HEIGHT, 1 + task_height * len(tasks)))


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


def by_load(entries: list[LoadEntry], title: str, figures: Callable[[LoadEntry], tuple[float, float]]) -> str:
    """For each decoder, a line of the first of `figures`, and a dashed one of the second, which is plain decoding's."""
    axes = _load_axes(entries, title)
    for label, points in grouped(entries, lambda entry: entry.name).items():
        loads = [point.concurrency for point in points]
        drafting, plain = zip(*map(figures, points), strict=True)
        (line,) = axes.plot(loads, drafting, "o-", label=label)
        plain_label = f"{points[0].run}: plain" if points[0].run else "plain"
        axes.plot(loads, plain, "o--", color=line.get_color(), fillstyle="none", linewidth=1, label=plain_label)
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
    lines = grouped(entries, lambda entry: (entry.run, label_of(str(entry.drafter), entry.temperature)))
    for (run, label), points in lines.items():
        points.sort(key=lambda entry: entry.mean_tree_size)
        speeds = [point.tokens_per_second or 0.0 for point in points]
        axes.plot([point.mean_tree_size for point in points], speeds, "o-", label=f"{run}: {label}" if run else label)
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
