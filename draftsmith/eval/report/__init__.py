"""Results for people: a summary in the terminal, and a page."""

from draftsmith.eval.report.page import merge, write_report

__all__ = ["merge", "write_report"]
