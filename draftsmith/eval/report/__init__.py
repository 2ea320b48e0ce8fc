"""Results for people: a summary in the terminal, and a page."""

from draftsmith.eval.report.merging import merge
from draftsmith.eval.report.page import write_report

__all__ = ["merge", "write_report"]
