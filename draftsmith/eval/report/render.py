"""One or several evaluations, or a sweep, as a self-contained page, in Markdown and in the terminal."""

import sys
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
from rich.console import Console
from rich.table import Column, Table

from draftsmith.eval.report import wording
from draftsmith.eval.report.charts import charts_of
from draftsmith.eval.report.tables import PAGE_ONLY_COLUMNS, ReportTable, tables_of
from draftsmith.eval.results import Examples, LoadEntry, Results, VariantEntry, of_run
from draftsmith.files import write_text
from draftsmith.layout import RunFolder
from draftsmith.terminal import printable

COMPARED_SETTINGS = ("target", "hardware", "dtype", "runtime")
ENTRY_LISTS = ("results", "baselines", "load", "chain", "engine", "engine_advice")
MAX_NOTES = 10  # the page has them all
PIPED_WIDTH = 120
TITLE_WIDTH = 11


class Report(NamedTuple):
    """What is shown. The terminal has only the tables, the verdict and the notes."""

    title: str
    verdict: str
    notes: list[str]
    tables: list[ReportTable]
    #: Images by their titles.
    charts: dict[str, str]
    setup: list[str]
    examples: Examples | None = None


def merge(runs: dict[str, Results]) -> Results:
    """Each entry is named after its run. The environment and examples are those of the run with the best drafter."""
    if len(runs) == 1:
        return next(iter(runs.values()))
    best_run = max(runs.values(), key=lambda run: run.merit(run.best))
    merged = best_run.model_copy(update={key: [] for key in (*ENTRY_LISTS, "comparison", "warnings")} | {"heads": {}})
    for name, run in runs.items():
        for key in ENTRY_LISTS:
            for entry in getattr(run, key):
                names = {"run": f"{name}: {entry.run}" if entry.run else name}
                if isinstance(entry, VariantEntry | LoadEntry):
                    names["name"] = of_run(name, entry.name)
                getattr(merged, key).append(entry.model_copy(update=names))
        merged.warnings += [of_run(name, warning) for warning in run.warnings]
    for key in COMPARED_SETTINGS:
        values = {name: getattr(run.environment, key) for name, run in runs.items()}
        if len(set(values.values())) > 1:
            each = "; ".join(f"{name}: {wording.without_model_folders(value)}" for name, value in values.items())
            merged.warnings.append(f"The runs differ in {key} ({each}). Each speed-up is over its own plain decoding.")
    return merged


def report_of(runs: dict[str, Results], for_page: bool = True) -> Report:
    """`runs` are by name. The name of a single run is not shown."""
    results = merge(runs)
    return Report(
        f"Speculative decoding of {wording.without_model_folders(results.environment.target)}",
        results.verdict,
        wording.notes(results),
        tables_of(results, for_page),
        charts_of(results) if for_page else {},
        [f"{name}: " * (len(runs) > 1) + wording.setup(run) for name, run in runs.items()],
        results.examples,
    )


def rendered(report: Report, template: str = "report.html") -> str:
    loader = jinja2.PackageLoader("draftsmith.eval", "report")
    is_html = template.endswith("html")
    templates = jinja2.Environment(loader=loader, autoescape=is_html, undefined=jinja2.StrictUndefined)
    templates.filters["text"] = wording.as_markdown
    return templates.get_template(f"{template}.jinja").render(report=report, shared=wording.shared)


def write_report(report: Report, folder: RunFolder) -> None:
    for path in (folder.report, folder.markdown):
        write_text(path, rendered(report, path.name))


def print_report(report: Report) -> None:
    """To standard output."""
    width = None if sys.stdout.isatty() else PIPED_WIDTH
    output = Console(markup=False, highlight=False, emoji=False, width=width)
    for table in filter(lambda table: table.caption, report.tables):
        titles = [title for title in table.rows[0] if title not in PAGE_ONLY_COLUMNS]
        cells = [titles, *([str(row[title]) for title in titles] for row in table.rows)]
        # rich would cut cells, or whole columns, from a table that is too wide. Transposed, most tables fit.
        layouts = [_terminal_table(cells, output), _terminal_table(list(zip(*cells, strict=True)), output)]
        output.print(printable(table.caption), soft_wrap=True)
        output.print(min(layouts, key=lambda layout: max(layout.width or 0, output.width)), crop=False)
        output.print()
    for line in [report.verdict, "", *report.notes[:MAX_NOTES]]:
        output.print(printable(line), soft_wrap=True)


def _terminal_table(cells: Sequence[Sequence[str]], output: Console) -> Table:
    """As wide as its cells need. The first row has the titles."""
    first, *others = (printable(title).strip() for title in cells[0])
    columns = [Column(textwrap.fill(title, TITLE_WIDTH, break_long_words=False), justify="right") for title in others]
    table = Table(first, *columns, box=None, pad_edge=False)
    for row in cells[1:]:
        table.add_row(*(printable(cell).strip() for cell in row))
    table.width = output.measure(table, options=output.options.update_width(sys.maxsize)).maximum
    return table
