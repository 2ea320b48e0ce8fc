"""What differs from one serving engine to the next, behind one protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from draftsmith.eval.engines.client import Client

# The names of settings that more than one engine has.
HEAD = "head"
QUANTISED_HEAD = "quantised head"
NGRAMS = "n-grams"


@dataclass(frozen=True)
class ExportedHead:
    """A head in the engine's own format."""

    path: Path
    """What the engine is pointed at: a GGUF file for llama.cpp, a folder for the others."""
    method: str
    """The engines' name for the head's algorithm, in lower case."""
    block_overhead: int | None = None
    """For a head that drafts a whole block in one pass: its block size less the tokens that it drafts, 0 or 1."""


@dataclass(frozen=True)
class Setting:
    """One way for an engine to draft."""

    name: str
    drafted: int
    """The most tokens that a round drafts."""
    flags: tuple[str, ...]
    """What to add to the command that serves the target plainly."""
    uses_head: bool = True


@dataclass(frozen=True)
class DraftCounts:
    """An engine's own count of its drafting. Rounds that had no draft are not in it."""

    rounds: int = 0
    proposed: int = 0
    accepted: int = 0

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(self.rounds + other.rounds, self.proposed + other.proposed, self.accepted + other.accepted)

    def __sub__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(self.rounds - other.rounds, self.proposed - other.proposed, self.accepted - other.accepted)


@dataclass(frozen=True)
class Answer:
    """The new tokens of one request."""

    tokens: list[int]
    counts: DraftCounts = DraftCounts()
    """Zero in an engine that keeps running totals instead."""


class Engine(Protocol):
    """A serving engine's flags and its HTTP interface."""

    name: str
    health_path: str
    """Answers 200 once the server takes requests."""
    version_path: str
    version_field: str
    """Where the server tells its version: a page of JSON, and the key in it."""
    draft_flags: tuple[str, ...]
    """Patterns, as `fnmatch` reads them, for every flag that turns drafting on or tunes it."""
    counter_flags: tuple[str, ...]
    """What the server needs in order to publish its counters."""

    def head_flags(self, head: ExportedHead, drafted: int) -> tuple[str, ...]:
        """The flags that make the head draft a chain of this length in every round."""

    def levers(self, head: ExportedHead, drafted: Sequence[int]) -> list[Setting]:
        """The engine's other ways to draft that are worth a try, given the draft lengths being measured."""

    def complete(self, client: Client, prompt: Sequence[int], max_new_tokens: int) -> Answer:
        """Decode greedily, reusing nothing that was cached for an earlier request."""

    def detokenize(self, client: Client, tokens: Sequence[int]) -> str:
        """The text of these tokens in the server's vocabulary."""

    def totals(self, client: Client) -> DraftCounts:
        """The server's running totals. Zero in an engine that puts the counts in each answer instead."""


def prometheus_totals(metrics: str, prefix: str) -> DraftCounts:
    """Read the counters that vLLM named and llama.cpp took over. One that is absent counts as zero."""

    def total(counter: str) -> int:
        name = f"{prefix}:spec_decode_num_{counter}_total"
        # A sample is `name value` or `name{labels} value`, and there is one for each data-parallel replica.
        samples = [line for line in metrics.splitlines() if line.startswith((f"{name} ", f"{name}{{"))]
        return round(sum(float(sample.split()[-1]) for sample in samples))

    return DraftCounts(rounds=total("drafts"), proposed=total("draft_tokens"), accepted=total("accepted_tokens"))
