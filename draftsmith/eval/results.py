"""The typed form of `results.json`. docs/evaluation.md describes each field."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from draftsmith.errors import UserError
from draftsmith.eval import verdict
from draftsmith.files import read_json
from draftsmith.layout import RunFolder

FORMAT_VERSION = 1
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
"""The low and high end of a 95% bootstrap interval over prompts."""


class Record(BaseModel):
    """A part of `results.json`. Keys are added within a format version, so unknown ones are kept."""

    model_config = ConfigDict(extra="allow")


class Environment(Record):
    """What was measured, and on what. The library versions come with it."""

    target: str
    target_fingerprint: str
    head: str | None
    """A digest of the head's weights."""
    hardware: str
    dtype: str
    runtime: str


class EvalSettings(Record):
    """The `eval.*` settings that are needed to read the results."""

    path: str | None
    max_new_tokens: int
    min_speedup: float | None
    min_acceptance: float | None


class TreeSettings(Record):
    """The `tree.*` settings that are needed to read the results."""

    kind: str


class Settings(Record):
    """All settings of the run."""

    eval: EvalSettings
    tree: TreeSettings


class Metrics(Record):
    """One decoder's main figures on a set of prompts. A rate is None if no answer got past its first token."""

    acceptance_length: float
    acceptance_length_interval: Interval | None
    tokens_per_second: float | None
    speedup: float | None
    speedup_interval: Interval | None
    end_to_end_speedup: float | None
    time_to_first_token: float
    identical_outputs: int | None
    """None for sampled output, which is not compared."""
    prompts: int
    new_tokens: int
    rounds: int
    speedup_over_generate: float | None = None
    identical_to_generate: int | None = None


class Difference(Record):
    """Where a greedy answer parts from that of plain decoding."""

    question: Any
    turn: int
    position: int
    logit_gap: float | None
    """None if one answer only stops before the other."""
    near_tie: bool = False
    """Whether rounding explains it."""


class Entry(Metrics):
    """One decoder at one temperature. The baselines from transformers leave the drafting fields at their defaults."""

    name: str
    temperature: float
    drafter: str | None = None
    """The drafters, as in `head+lookup`, or `plain`."""
    nodes: int | None = None
    """The most nodes that a round verifies, the root included."""
    paced: bool = False
    """Whether `auto` chose the size, and shrank trees that would not repay their time."""
    lossy: bool = False
    parameters: int = 0
    added_memory_bytes: int = 0
    acceptance_by_depth: list[float]
    mean_tree_size: float
    time_split: dict[str, float | None] | None
    break_even_acceptance: float | None
    looping_share: float
    without_loops: Metrics | None
    differences: list[Difference]
    categories: dict[str, Metrics]
    tasks: dict[str, Metrics]


class Sample(Record):
    """An answer as `[text, source]` pieces, where the source is a drafter's name or `target`."""

    category: str
    prompt: Any
    pieces: list[Annotated[list[str], Field(min_length=2, max_length=2)]]


class ExampleTree(Record):
    """The nodes that one round verified, and the path that it accepted."""

    tokens: list[int]
    words: list[str]
    parents: list[int]
    sources: list[str]
    path: list[int]


class Examples(Record):
    """Output of the drafter that accepted most, for the report."""

    drafter: str
    samples: list[Sample]
    tree: ExampleTree | None


class TrainingPoint(Record):
    """One step of the head's training curve."""

    step: int
    loss: float
    acceptance_length: float | None = None


class Results(Record):
    """A whole evaluation."""

    format_version: int
    environment: Environment
    config: Settings
    prompt_source: str | None = None
    """Where the prompts came from. Files without it have only `config.eval.path`."""
    results: Annotated[list[Entry], Field(min_length=1)]
    """An entry for each mix of drafters, tree size and temperature; or plain decoding, if there is no drafter."""
    baselines: list[Entry]
    warnings: list[str]
    examples: Examples
    training: list[TrainingPoint]

    @classmethod
    def read(cls, path: Path | str) -> "Results":
        """Open a `results.json`, or the one in a folder."""
        path = Path(path)
        if path.is_dir():
            path = RunFolder(path).results
        content = read_json(path, FORMAT_VERSION)
        if not content.get("results"):
            raise UserError(f"{path} holds no evaluation. Give a results.json that `draftsmith eval` wrote.")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(str(part) for part in problem["loc"])
            raise UserError(
                f"{path} is damaged at {place}: {problem['msg']}. Restore the file, or run `draftsmith eval` again."
            ) from error

    @property
    def content(self) -> dict[str, Any]:
        """The JSON, as a dict."""
        return self.model_dump(exclude_unset=True)

    @property
    def verdict(self) -> str:
        """Whether drafting pays, and where that holds."""
        return verdict.verdict(self.content)

    @property
    def shortfalls(self) -> list[str]:
        """A sentence for each `eval.min_*` threshold that a drafter misses."""
        settings = self.config.eval
        found = []
        for entry in self.results:
            checks = [
                ("speedup", entry.speedup or 0.0, "eval.min_speedup", settings.min_speedup),
                ("acceptance_length", entry.acceptance_length, "eval.min_acceptance", settings.min_acceptance),
            ]
            for metric, value, key, least in checks:
                if least is not None and value < least:
                    found.append(f"{entry.name} has {metric} {value:.2f}, below {key}={least}.")
        return found
