"""Results in the terminal."""

import sys

from rich.console import Console
from rich.table import Table

from draftsmith.eval.report import wording
from draftsmith.eval.results import EngineAdvice, Results
from draftsmith.terminal import printable

MAX_NOTES = 10  # the page has them all
PIPED_WIDTH = 120


def print_summary(results: Results) -> None:
    """Print the tables, the verdict and the notes to standard output."""
    width = None if sys.stdout.isatty() else PIPED_WIDTH
    output = Console(markup=False, highlight=False, emoji=False, width=width)

    def say(text: str) -> None:
        output.print(printable(text), soft_wrap=True)

    say(wording.speed_caption(results))
    output.print(_speed_table(results))
    if results.load:
        say(f"\n{wording.LOAD_CAPTION}")
        output.print(_load_table(results))
    if results.chain:
        say(f"\n{wording.CHAIN_CAPTION}")
        output.print(_chain_table(results))
    for advice in results.engine_advice:
        say(f"\n{wording.engine_caption(advice)}")
        output.print(_engine_table(results, advice))
    say(f"\n{results.verdict}")
    for note in wording.notes(results)[:MAX_NOTES]:
        say(note)


def _new_table(row_title: str, titles: list[str]) -> Table:
    table = Table(row_title, box=None, pad_edge=False, header_style="bold")
    for title in titles:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _speed_table(results: Results) -> Table:
    # A title of two lines leaves room for the names in 80 columns.
    titles = ["nodes\n(mean)", "acceptance", "tokens/s", "vs plain (95%)", "vs generate", "same"]
    table = _new_table("decoder", titles)
    for entry in results.results + results.baselines:
        table.add_row(
            printable(entry.name),
            wording.tree_size(entry),
            wording.number(entry.acceptance_length),
            wording.number(entry.tokens_per_second, "{:.1f}"),
            wording.with_interval(entry.speedup, entry.speedup_interval, "x"),
            wording.number(entry.speedup_over_generate, "{:.2f}x"),
            wording.sameness(entry),
        )
    return table


def _load_table(results: Results) -> Table:
    table = _new_table(
        "at\nonce", ["accept-\nance", "tokens/s", "vs plain (95%)", "first\ntoken, ms", "ms a\ntoken", "same"]
    )
    names = {entry.name for entry in results.load}
    for entry in results.load:
        acceptance, throughput, speedup, first_token, _, per_token, same = wording.load_cells(entry)
        title = f"{printable(entry.name)}, {entry.concurrency}" if len(names) > 1 else str(entry.concurrency)
        table.add_row(title, acceptance, throughput, speedup, first_token, per_token, same)
    return table


def _chain_table(results: Results) -> Table:
    rows = wording.chain_rows(results)
    first_row = next(iter(rows.values()))
    table = _new_table("drafted tokens", [str(entry.drafted) for entry in first_row])
    for title, entries in rows.items():
        table.add_row(printable(title), *(wording.number(entry.acceptance_length) for entry in entries))
    return table


def _engine_table(results: Results, advice: EngineAdvice) -> Table:
    titles = ["drafted", "at\nonce", "acceptance", "our\nchain", "vs plain (95%)", "same"]
    table = _new_table("setting", titles)
    for entry in wording.engine_entries(results, advice):
        table.add_row(
            printable(entry.name),
            str(entry.drafted),
            str(entry.concurrency),
            wording.number(entry.acceptance_length),
            wording.our_chain(results, entry),
            wording.with_interval(entry.speedup, entry.speedup_interval, "x"),
            f"{entry.identical_outputs}/{entry.requests}",
        )
    return table
