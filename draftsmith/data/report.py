"""What a user should know about the rows that were kept: which columns were read, and what was left out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

#: A file whose every row has keys of its own must not flood the store's notes, or the terminal.
MOST_NAMES = 30
LONGEST_NAME = 60


@dataclass
class DataReport:
    """Each shard keeps the report on its rows."""

    columns_used: list[str] = field(default_factory=list)
    #: Those that some row did not use. Another may have.
    columns_left_out: list[str] = field(default_factory=list)
    #: For each note, how many rows it holds for.
    notes: Counter[str] = field(default_factory=Counter)

    def add_columns(self, used: Iterable[str], left_out: Iterable[str]) -> None:
        for names, more in ((self.columns_used, used), (self.columns_left_out, left_out)):
            for name in more:
                if len(names) < MOST_NAMES and name[:LONGEST_NAME] not in names:
                    names.append(name[:LONGEST_NAME])

    def note(self, text: str, rows: int = 1) -> None:
        if text in self.notes or len(self.notes) < MOST_NAMES:
            self.notes[text] += rows

    def add(self, other: "DataReport", rows: int | None = None) -> None:
        """`rows` is how many `other` is about, if a note may have been made at several turns of one."""
        self.add_columns(other.columns_used, other.columns_left_out)
        for text, count in other.notes.items():
            self.note(text, rows or count)

    def lines(self) -> list[str]:
        lines = []
        if self.columns_used:
            left_out = ", ".join(self.columns_left_out) or "none"
            lines.append(f"Columns used: {', '.join(self.columns_used)}. Left out: {left_out}.")
        return lines + [f"In {rows:,} {'row' if rows == 1 else 'rows'}, {text}." for text, rows in self.notes.items()]


def reasons_in_words(counts: dict[str, int]) -> str:
    """As in `3 no prompt, 1 duplicate`, the commonest first."""
    commonest = Counter(counts).most_common(MOST_NAMES // 3)
    words = [f"{count} {reason}" for reason, count in commonest]
    others = sum(counts.values()) - sum(count for _, count in commonest)
    return ", ".join([*words, f"{others} for other reasons"] if others else words)
