"""`results.json` as types. docs/evaluation.md describes each field."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from draftsmith import migrations
from draftsmith.errors import UserError
from draftsmith.eval.verdict import missed_thresholds, verdict_of, wrong_outputs
from draftsmith.files import read_json
from draftsmith.layout import RunFolder

FORMAT_VERSION = 1
# The names of two baselines at temperature 0.
PLAIN = "plain"
GENERATE = "transformers generate"
#: Stands in stored draft flags for the path of an export.
HEAD_PLACEHOLDER = "EXPORTED_HEAD"
UNCHECKED_PROMPTS = "The head's training data is not at hand, so these prompts were not checked against it."

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
"""The low and high end of a 95% bootstrap interval over prompts."""


class Record(BaseModel):
    """A part of `results.json`. Keys are added within a format version, so unknown ones are kept."""

    model_config = ConfigDict(extra="allow")


class Mergeable(Record):
    run: str | None = None
    """In merged results, the name of its run. With `eval.compare`, that of its head."""


class Environment(Record):
    """What was measured, and on what. The library versions come with it."""

    target: str
    target_fingerprint: str
    head: str | None
    """A digest of the head's weights."""
    hardware: str
    dtype: str
    runtime: str

    @property
    def machine(self) -> str:
        """`hardware` without the count of threads."""
        return re.sub(r", \d+ threads?$", "", self.hardware)


class EvalSettings(Record):
    path: str | None
    max_new_tokens: int
    min_speedup: float | None
    min_acceptance: float | None
    min_gain: float | None = None
    engine: str | None = None
    drafters: list[str] = []


class TreeSettings(Record):
    kind: str


class DrafterSettings(Record):
    model: str | None = None


class RecordedSettings(Record):
    """All settings of the run. Those that are needed to read the results have types."""

    eval: EvalSettings
    tree: TreeSettings
    drafter: DrafterSettings = DrafterSettings()


class VariantMetrics(Record):
    """One variant's main figures on a set of prompts. A rate is None if no answer got past its first token."""

    acceptance_length: float
    acceptance_length_interval: Interval | None
    tokens_per_second: float | None
    speedup: float | None
    speedup_interval: Interval | None
    end_to_end_speedup: float | None
    end_to_end_interval: Interval | None = None
    time_to_first_token: float
    latency_median: float | None = None
    latency_p95: float | None = None
    identical_outputs: int | None
    """None for sampled output that a seed does not fix."""
    prompts: int
    new_tokens: int
    rounds: int
    speedup_over_generate: float | None = None
    identical_to_generate: int | None = None


class Difference(Record):
    """Where an answer diverges from that of plain decoding."""

    question: Any
    turn: int
    position: int
    logit_gap: float | None
    """None if one answer only stops before the other."""
    near_tie: bool = False
    """Whether rounding explains it."""


class VariantEntry(VariantMetrics, Mergeable):
    """One way of decoding at one temperature. The baselines from transformers leave the drafting fields unset."""

    name: str
    temperature: float
    drafter: str | None = None
    """The drafters, as in `head+lookup`, or `plain`."""
    nodes: int | None = None
    """The most nodes that a round verifies, the root included."""
    tree_kind: str | None = None
    """`dynamic`, `fixed` or `chain`. Files without it have only `config.tree.kind`."""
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
    without_loops: VariantMetrics | None
    differences: list[Difference]
    categories: dict[str, VariantMetrics]
    tasks: dict[str, VariantMetrics]
    turns: dict[str, VariantMetrics] = {}
    """Of `first` and `later` turns."""

    @property
    def mix(self) -> list[str]:
        """The names of its drafters."""
        return [] if self.is_plain or not self.drafter else self.drafter.split("+")

    @property
    def is_plain(self) -> bool:
        return self.drafter == PLAIN

    @property
    def is_generate(self) -> bool:
        """Whether it is greedy `model.generate`. In merged results, the run's name comes before that of an entry."""
        return self.name.endswith(GENERATE)


class Pair(Record):
    """The entry `name` against the entry `other`, which has another head, prompt by prompt."""

    name: str
    other: str
    speedup: float
    """End to end."""
    speedup_interval: Interval | None
    acceptance_ratio: float
    acceptance_ratio_interval: Interval | None


class ChainEntry(Mergeable):
    """The head alone, drafting greedy chains of one length, as serving engines run it."""

    drafted: int
    depth: int
    """The tokens that were drafted: fewer than `drafted`, if the head's own depth ends before."""
    acceptance_length: float
    acceptance_length_interval: Interval | None


class Latency(Record):
    """Seconds that a request waits, as medians over requests."""

    time_to_first_token: float
    time_to_first_token_p95: float
    time_per_token: float | None
    """After the first. None if no answer got past it."""


class ThroughputEntry(Mergeable):
    """Drafting at one concurrency, against plain decoding of the same requests. Rates include the prefill."""

    name: str
    concurrency: int
    requests: int
    acceptance_length: float
    tokens_per_second: float
    """Of all the requests together."""
    plain_tokens_per_second: float
    speedup: float
    identical_outputs: int | None


class LoadEntry(ThroughputEntry):
    """A variant in draftsmith's own engine."""

    speedup_interval: Interval | None
    latency: Latency
    plain_latency: Latency
    differences: list[Difference] = []


class EngineEntry(ThroughputEntry):
    """A drafting mode of a serving engine. A round without a draft counts as one token."""

    speedup_interval: Interval
    """Spans the interval of each sweep, so it widens when the machine's speed changes between them."""
    drafted: int
    uses_head: bool
    command: str | None
    """Serves this mode. None for a server that was already running."""
    prompts: int


class EngineAdvice(Mergeable):
    """What follows from an engine's entries. Its figures and flags are of the best mode that uses the head."""

    engine: str
    """The value of `eval.engine`."""
    title: str
    """The engine's name, and its version if it tells."""
    use_head: bool
    speedup: float
    """At the lowest concurrency."""
    stops_paying_at: int | None
    """The lowest concurrency at which the advised command has no clear gain."""
    text: str
    summary: str
    """`text` without its commands, and so without local paths."""
    plain_command: str | None
    """None for servers that were already running."""
    draft_flags: list[str]
    """What to add to `plain_command`, with `HEAD_PLACEHOLDER` for the export."""
    export_dtype: str | None


class SampleAnswer(Record):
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

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if not 0 < len(self.tokens) == len(self.words) == len(self.parents) == len(self.sources):
            raise ValueError("each node needs a token, a word, a parent and a source")
        if any(parent >= node for node, parent in enumerate(self.parents)):
            raise ValueError("parents must come before their children")
        return self

    def children(self, node: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == node]


class Examples(Record):
    """Output of the drafter that accepted most, for the report."""

    drafter: str
    samples: list[SampleAnswer]
    tree: ExampleTree | None


class TrainingPoint(Record):
    step: int
    loss: float
    acceptance_length: float | None = None
    """On held-out text, in trees."""
    chain_acceptance_length: float | None = None
    """The same in chains, as engines draft."""


def label_of(name: str, temperature: float) -> str:
    """What tells a variant from the others of its evaluation. It is the `name` of its entry."""
    return f"{name}, T={temperature:g}" if temperature else name


def of_run(run: str | None, text: str) -> str:
    """A name or a sentence, after that of its run if there are several."""
    return f"{run}: {text}" if run else text


class Results(Record):
    """A whole evaluation. Every key of the file is an attribute."""

    format_version: int
    environment: Environment
    config: RecordedSettings
    prompt_source: str | None = None
    """Where the prompts came from. Files without it have only `config.eval.path`."""
    results: Annotated[list[VariantEntry], Field(min_length=1)]
    """An entry for each mix of drafters, tree size and temperature; or plain decoding, if there is no drafter."""
    baselines: list[VariantEntry]
    heads: dict[str, str] = {}
    """With `eval.compare`, the folder of each head by its name. All else but `results` is of the first."""
    comparison: list[Pair] = []
    chain: list[ChainEntry] = []
    """An entry for each draft length. Empty if there is no head, or if the file does not have it."""
    load: list[LoadEntry] = []
    """With `eval.concurrency` and no `eval.engine`, an entry for each load."""
    engine: list[EngineEntry] = []
    """With `eval.engine`, an entry for each mode and concurrency."""
    engine_advice: list[EngineAdvice] = []
    """One for an evaluation with `engine`. Merged results have one for each such run."""
    warnings: list[str]
    examples: Examples
    training: list[TrainingPoint]

    @property
    def best(self) -> VariantEntry:
        return max(self.own, key=self.merit)

    def merit(self, entry: VariantEntry) -> tuple[bool, bool, float]:
        """Speed counts last: a mix with wrong output is below all others, and then a lossy entry is."""
        return self.is_exact(entry), not entry.lossy, entry.speedup or 0.0

    @property
    def draft_model(self) -> str | None:
        return self.config.drafter.model

    def is_exact(self, entry: VariantEntry) -> bool:
        """Whether its mix of drafters gave no wrong output, at any tree size or load."""
        names = {one.name for one in self.results if (one.run, one.drafter) == (entry.run, entry.drafter)}
        measured: list[VariantEntry | LoadEntry] = [*self.results, *self.load]
        return all(difference.near_tie for one in measured if one.name in names for difference in one.differences)

    @property
    def own(self) -> list[VariantEntry]:
        """`results`, without those of the heads in `eval.compare`."""
        return [entry for entry in self.results if not self.heads or entry.run == self.results[0].run]

    @property
    def ranking(self) -> list[VariantEntry]:
        """`best`, and the same decoder with each other head, the fastest first."""
        names = {self.best.name, *(pair.other for pair in self.comparison if pair.name == self.best.name)}
        entries = [entry for entry in self.results if entry.name in names]
        return sorted(entries, key=lambda entry: (not self.is_exact(entry), -(entry.end_to_end_speedup or 0)))

    def pair(self, entry: VariantEntry, other: VariantEntry) -> Pair:
        return next(pair for pair in self.comparison if (pair.name, pair.other) == (entry.name, other.name))

    @classmethod
    def read(cls, path: Path | str) -> "Results":
        """Open a `results.json`, or the one in a folder."""
        path = RunFolder(Path(path)).results if Path(path).is_dir() else Path(path)
        content = read_json(path)
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}. Upgrade draftsmith to read it.")
        if version is None or not content.get("results"):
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
        return verdict_of(self)

    @property
    def faults(self) -> list[str]:
        """Why the figures do not hold, if they do not."""
        return wrong_outputs(self) + migrations.trained_prompt_warnings(self.warnings)

    @property
    def shortfalls(self) -> list[str]:
        """Why `eval` exits with 1."""
        return wrong_outputs(self) + missed_thresholds(self)
