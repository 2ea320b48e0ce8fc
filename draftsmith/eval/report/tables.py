"""The tables of an evaluation. The page has room for more columns than the terminal."""

import itertools
from typing import Any, NamedTuple

from draftsmith.eval.report.wording import OWN_DECODER, chains_by_run, number, shared, speed_caption
from draftsmith.eval.results import EngineAdvice, EngineEntry, LoadEntry, Results, VariantEntry, of_run
from draftsmith.eval.verdict import seconds
from draftsmith.integrations.base import HEAD, QUANTISED_HEAD
from draftsmith.intervals import as_gain, with_interval

#: Cells by the title of their column.
Row = dict[str, object]

PAGE_ONLY_COLUMNS = ("first token", "median latency", "p95 latency", "95th percentile")
#: Spec-Bench's tasks, in its order and under its titles.
SPEC_BENCH_TASKS = {
    "mt_bench": "multi-turn",
    "translation": "translation",
    "summarization": "summarization",
    "qa": "question answering",
    "math_reasoning": "math reasoning",
    "rag": "RAG",
}
MOST_TASKS = 10
HEADS_CAPTION = "The heads, fastest first, each against the next on the same prompts. A range around 0 decides nothing."
SPEED_NOTE = (
    "Acceptance is new tokens for each pass of the target; plain decoding scores 1. Nodes are the most that "
    "a pass verifies, the root included. An auto tree aims at speed, not acceptance. "
    "Ranges are 95% bootstrap intervals over prompts. Only the end-to-end figure and the latency include the prefill."
)
ENGINE_NOTE = "An engine rounds differently in a batch of another shape, so an output can diverge at a near-tie."
LOAD_CAPTION = "all requests together, with their prefill. Plain decoding is in brackets."
CHAIN_CAPTION = "Acceptance length of the head alone in greedy chains, as vLLM, SGLang and llama.cpp draft."


class ReportTable(NamedTuple):
    """The terminal shows only a table that has a `caption`, and not its `note`."""

    title: str
    caption: str
    rows: list[Row]
    note: str = ""


def tables_of(results: Results, for_page: bool) -> list[ReportTable]:
    """An engine's come first, as that is what the user will serve with."""
    speeds = [_speed_row(entry, _acceptance(entry, for_page)) for entry in results.results + results.baselines]
    chains: list[Row] = [
        {"drafted tokens": title} | {str(entry.drafted): _acceptance(entry, for_page) for entry in entries}
        for title, entries in chains_by_run(results).items()
    ]
    turns: list[Row] = [
        {"decoder": entry.name} | {turn: _acceptance(entry.turns[turn]) for turn in ("first", "later")}
        for entry in results.results
        if len(entry.turns) > 1 and not entry.is_plain
    ]
    loads = list(map(_load_row, results.load))
    of_tasks = f", for the first {MOST_TASKS}" if len(results.best.tasks) > MOST_TASKS else ""
    tables = [
        *(_engine_table(results, advice) for advice in results.engine_advice),
        ReportTable("The heads compared", HEADS_CAPTION, _head_rows(results)),
        ReportTable(f"Speed in {OWN_DECODER}", speed_caption(results), speeds, SPEED_NOTE),
        ReportTable("By task", f"End-to-end speed-up by task, as in Spec-Bench{of_tasks}.", _task_rows(results)),
        ReportTable("By turn", "Acceptance length by a chat's turn.", turns),
        ReportTable("Under load", f"Under load, the fastest decoder: {LOAD_CAPTION}", loads),
        ReportTable("What an engine would accept", CHAIN_CAPTION, chains),
        ReportTable(f"Cost of drafting in {OWN_DECODER}", "", list(map(_cost_row, results.results))),
    ]
    return [table for table in tables if table.rows]


def _acceptance(entry: Any, has_room: bool = True) -> str:
    return with_interval(entry.acceptance_length, entry.acceptance_length_interval if has_room else None)


def _head_rows(results: Results) -> list[Row]:
    ranking = results.ranking if results.comparison else []
    pairs = [results.pair(*neighbours) for neighbours in itertools.pairwise(ranking)]
    return [
        {
            "head": entry.run,
            "end to end (95%)": with_interval(entry.end_to_end_speedup, entry.end_to_end_interval, "x"),
            "speed over the next": as_gain(pair.speedup, pair.speedup_interval) if pair else "-",
            "acceptance": number(entry.acceptance_length),
            "acceptance over the next": as_gain(pair.acceptance_ratio, pair.acceptance_ratio_interval) if pair else "-",
        }
        for entry, pair in itertools.zip_longest(ranking, pairs)
    ]


def _task_rows(results: Results) -> list[Row]:
    entries = [entry for entry in results.results + results.baselines if not (entry.is_plain or entry.is_generate)]
    found = {task: task for entry in entries for task in entry.tasks}
    tasks = {task: title for task, title in SPEC_BENCH_TASKS.items() if task in found}
    tasks |= {task: task for task in list(found)[:MOST_TASKS] if task not in tasks}
    rows: list[Row] = []
    for entry in entries if len(tasks) > 1 else ():
        speedups = {title: getattr(entry.tasks.get(task), "end_to_end_speedup", None) for task, title in tasks.items()}
        # A space keeps a task of the user's apart from a column of ours.
        cells = {f" {title}": number(speedup, "{:.2f}x") for title, speedup in speedups.items()}
        cells["mean accepted"] = number(entry.acceptance_length)
        rows.append({"decoder": entry.name, **cells, "overall": number(entry.end_to_end_speedup, "{:.2f}x")})
    return rows


def _speed_row(entry: VariantEntry, acceptance: str) -> Row:
    return {
        "decoder": entry.name,
        "nodes (mean)": "-" if entry.nodes is None or entry.is_plain else f"{entry.nodes} ({entry.mean_tree_size:.1f})",
        "acceptance": acceptance,
        "tokens/s": number(entry.tokens_per_second, "{:.1f}"),
        "vs plain (95%)": with_interval(entry.speedup, entry.speedup_interval, "x"),
        "vs generate": number(entry.speedup_over_generate, "{:.2f}x"),
        "end to end": number(entry.end_to_end_speedup, "{:.2f}x"),
        "first token": seconds(entry.time_to_first_token),
        "median latency": seconds(entry.latency_median),
        "p95 latency": seconds(entry.latency_p95),
        "same": "lossy" if entry.lossy else _sameness(entry.identical_outputs, entry.prompts),
    }


def _engine_table(results: Results, advice: EngineAdvice) -> ReportTable:
    chains = [chain for chain in results.chain if chain.run == advice.run and chain.drafted == chain.depth]
    ours = {chain.drafted: chain.acceptance_length for chain in chains}
    rows = [
        {
            "mode": entry.name,
            "drafted": entry.drafted,
            "at once": entry.concurrency,
            "acceptance": number(entry.acceptance_length),
            "our chain": number(ours.get(entry.drafted) if entry.name in (HEAD, QUANTISED_HEAD) else None),
            **_throughput_cells(entry),
        }
        for entry in results.engine
        if entry.run == advice.run
    ]
    title = of_run(advice.run, f"Speed in {advice.title}")
    plain = f" Plain decoding is: {shared(advice.plain_command)}" if advice.plain_command else ""
    return ReportTable(title, f"{title}, greedy: {LOAD_CAPTION}", rows, ENGINE_NOTE + plain)


def _load_row(entry: LoadEntry) -> Row:
    def both(name: str) -> str:
        return f"{seconds(getattr(entry.latency, name))} ({seconds(getattr(entry.plain_latency, name))})"

    return {
        **({"run": entry.run} if entry.run else {}),
        "at once": entry.concurrency,
        "acceptance": number(entry.acceptance_length),
        **_throughput_cells(entry),
        "to the first token": both("time_to_first_token"),
        "95th percentile": both("time_to_first_token_p95"),
        "a later token": both("time_per_token"),
    }


def _throughput_cells(entry: EngineEntry | LoadEntry) -> Row:
    digits = 1 if entry.plain_tokens_per_second < 100 else 0
    return {
        "tokens/s": f"{entry.tokens_per_second:.{digits}f} ({entry.plain_tokens_per_second:.{digits}f})",
        "vs plain (95%)": with_interval(entry.speedup, entry.speedup_interval, "x"),
        "same": _sameness(entry.identical_outputs, entry.requests),
    }


def _cost_row(entry: VariantEntry) -> Row:
    return {
        "drafter": entry.name,
        **{part: number((entry.time_split or {}).get(part), "{:.0%}") for part in ("draft", "verify", "rest")},
        "breaks even at": number(entry.break_even_acceptance),
        "parameters": f"{entry.parameters / 1e6:.1f} M",
        "added memory": f"{entry.added_memory_bytes / 1e6:.0f} MB",
        "looping outputs": f"{entry.looping_share:.0%}",
        "acceptance, no loops": number(entry.without_loops.acceptance_length if entry.without_loops else None),
    }


def _sameness(identical: int | None, outputs: int) -> str:
    return "sampled" if identical is None else f"{identical}/{outputs}"
