"""`results.json` as types, and the verdict that follows from it. docs/evaluation.md describes each field."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from draftsmith import migrations
from draftsmith.errors import UserError
from draftsmith.files import read_json
from draftsmith.intervals import as_gain, with_interval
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
# A smaller gain does not repay a second model to look after.
WORTHWHILE_SPEEDUP = 1.05
# With fewer, a bootstrap interval is far too narrow. The bundled prompts are just enough.
MIN_PROMPTS = 10
OWN_DECODER = "draftsmith's own decoder"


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
    """The `eval.*` settings that are needed to read the results."""

    path: str | None
    max_new_tokens: int
    min_speedup: float | None
    min_acceptance: float | None
    min_gain: float | None = None
    engine: str | None = None
    drafters: list[str] = []


class TreeSettings(Record):
    """The `tree.*` settings that are needed to read the results."""

    kind: str


class DrafterSettings(Record):
    """The `drafter.*` settings that are needed to read the results."""

    model: str | None = None


class RecordedSettings(Record):
    """All settings of the run."""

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
    """Seconds for a whole answer."""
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
    """The tokens to draft in a round."""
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
    """One step of the head's training curve."""

    step: int
    loss: float
    acceptance_length: float | None = None
    """On held-out text, in trees."""
    chain_acceptance_length: float | None = None
    """The same in chains, as engines draft."""


def is_exact(entry: VariantEntry, entries: Sequence[VariantEntry], load: Sequence[LoadEntry] = ()) -> bool:
    """Whether its mix of drafters gave no wrong output, at any tree size or load."""
    same_mix = [other for other in entries if (other.run, other.drafter) == (entry.run, entry.drafter)]
    loaded = [one for one in load if one.name in [other.name for other in same_mix]]
    differences = [one.differences for one in same_mix] + [one.differences for one in loaded]
    return all(difference.near_tie for some in differences for difference in some)


def fastest(entries: Sequence[VariantEntry], load: Sequence[LoadEntry] = ()) -> VariantEntry:
    """Speed counts last: a mix with wrong output is below all others, and then a lossy entry is."""
    return max(entries, key=lambda entry: (is_exact(entry, entries, load), not entry.lossy, entry.speedup or 0.0))


def label_of(name: str, temperature: float) -> str:
    """What tells a variant from the others of its evaluation. It is the `name` of its entry."""
    return f"{name}, T={temperature:g}" if temperature else name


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
        """The fastest of `own`, an exact and lossless one if there is any."""
        return fastest(self.own, self.load)

    @property
    def draft_model(self) -> str | None:
        """The name of the drafter `model`."""
        return self.config.drafter.model

    def is_exact(self, entry: VariantEntry) -> bool:
        return is_exact(entry, self.results, self.load)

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
        path = Path(path)
        if path.is_dir():
            path = RunFolder(path).results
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
        """Two sentences on whether drafting pays. An engine's advice comes before them, as that is what will serve."""
        lines = [f"{advice.run}: {advice.text}" if advice.run else advice.text for advice in self.engine_advice]
        if self.config.eval.engine and not lines:
            lines.append(f"Speed in {self.config.eval.engine} is unknown: its measurement did not finish.")
        best = self.ranking[0]
        if best.is_plain or best.speedup is None:
            return "\n".join([*lines, "No drafting was measured. Name a drafter, and allow several new tokens."])
        speedup = with_interval(best.end_to_end_speedup, best.end_to_end_interval, "x")
        head = f"the head of {best.run}" if best.run else "the head"
        drafters = " and ".join({"head": head, "model": "the small model"}.get(name, name) for name in best.mix)
        gain = f"with {drafters}, draftsmith answers {speedup} as fast on {self.environment.machine}"
        gain += f" at temperature {best.temperature:g}" if best.temperature else ""
        cost = self._latency(best) + _sameness(best)
        return "\n".join([*lines, f"{self._advice(best)}: {gain}. {cost[0].upper()}{cost[1:]}."])

    def _advice(self, best: VariantEntry) -> str:
        if self.wrong_outputs:
            return "Check the differences first"
        if best.prompts < MIN_PROMPTS:
            return "Too few prompts to judge"
        low, high = best.end_to_end_interval or best.speedup_interval or (0.0, math.inf)
        advice = "Not worth deploying here" if high < WORTHWHILE_SPEEDUP else "No clear gain"
        advice = "Worth deploying" if low > WORTHWHILE_SPEEDUP else advice
        if not self.comparison:
            return advice
        second = self.ranking[1]
        lead = self.pair(best, second)
        how = "clearly" if (lead.speedup_interval or [0])[0] > 1 else "not clearly"
        return f"{advice}, and {how} ahead of {second.run}, at {as_gain(lead.speedup, lead.speedup_interval)}"

    def _latency(self, best: VariantEntry) -> str:
        plains = [entry for entry in self.baselines if entry.is_plain and entry.temperature == best.temperature]
        plain = next(entry for entry in plains if f"{best.run}:".startswith(f"{entry.run or best.run}:"))
        if best.latency_median is None:
            return ""
        return (
            f"The median answer takes {seconds(best.latency_median)} instead of {seconds(plain.latency_median)}, "
            f"the 95th percentile {seconds(best.latency_p95)} instead of {seconds(plain.latency_p95)}, and "
        )

    @property
    def faults(self) -> list[str]:
        """Why the figures do not hold, if they do not."""
        return self.wrong_outputs + migrations.trained_prompt_warnings(self.warnings)

    @property
    def shortfalls(self) -> list[str]:
        """Why `eval` exits with 1: a sentence for each wrong output, and each `eval.min_*` that a drafter misses."""
        settings = self.config.eval
        # The first mix is the one that the user named. Those that were added to compare with it pass or fail nothing.
        gated = [entry for entry in self.own if settings.drafters or entry.drafter == self.results[0].drafter]
        checks = [(entry.name, "acceptance", entry.acceptance_length) for entry in gated]
        # With `eval.engine`, the speed-up that counts is the head's in that engine.
        if not settings.engine:
            checks += [(entry.name, "speedup", entry.speedup or 0.0) for entry in gated]
        elif not self.engine_advice:
            checks.append((f"The head, unmeasured in {settings.engine},", "speedup", 0.0))
        checks += [(f"The head in {advice.title}", "speedup", advice.speedup) for advice in self.engine_advice]
        return (
            self.wrong_outputs
            + self._missed_gains()
            + [
                f"{name} has {metric} {value:.2f}, below eval.min_{metric}={least}."
                for name, metric, value in checks
                if (least := getattr(settings, f"min_{metric}")) is not None and value < least
            ]
        )

    def _missed_gains(self) -> list[str]:
        least, best = self.config.eval.min_gain, self.best
        rival = next((entry for entry in self.ranking if entry is not best), None)
        if least is None or rival is None or (pair := self.pair(best, rival)).speedup >= least:
            return []
        gain = with_interval(pair.speedup, pair.speedup_interval, "x")
        return [f"The head of {best.run} is {gain} as fast as that of {rival.run}, below eval.min_gain={least}."]

    @property
    def wrong_outputs(self) -> list[str]:
        """A sentence for each decoder whose output differs by more than rounding."""
        # transformers is the reference: if it differs from our plain decoding, every figure rests on a wrong runtime.
        entries = [entry for entry in self.baselines + self.results if entry.drafter or entry.is_generate]
        compared = [(entry.name, entry.differences, entry.prompts) for entry in entries]
        compared += [
            (f"{one.name} at concurrency {one.concurrency}", one.differences, one.requests) for one in self.load
        ]
        return [
            f"Wrong output: {name} and plain decoding differ by more than rounding on {wide} of {prompts} prompts."
            for name, differences, prompts in compared
            if (wide := sum(not difference.near_tie for difference in differences))
        ]


def number(value: float | None, pattern: str = "{:.2f}") -> str:
    return "-" if value is None else pattern.format(value)


def seconds(value: float | None) -> str:
    return number(value, "{:.2f} s") if (value or 0) >= 0.1 else number(value and value * 1000, "{:.0f} ms")


def _sameness(entry: VariantEntry) -> str:
    if entry.lossy:
        return "lossy sampling changes the output"
    if entry.identical_outputs is None:
        return "the sampled outputs cannot be compared"
    words = f"{entry.identical_outputs} of {entry.prompts} outputs are identical"
    if entry.identical_to_generate not in (None, entry.identical_outputs):
        return f"{words}, {entry.identical_to_generate} to those of transformers"
    return f"{words} under the same seed" if entry.temperature else words
