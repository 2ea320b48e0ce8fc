"""The `eval.*` settings."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from draftsmith.engine.params import SamplingParams
from draftsmith.errors import UserError, require_at_least, require_choice
from draftsmith.spec.config import check_nodes

BASELINES = ("generate", "prompt_lookup", "assistant")
MAX_COUNT = 1024  # of requests at once, and of drafted tokens
DRAFTERS = ("head", "model", "lookup")
GATES = ("min_speedup", "min_acceptance", "min_gain")
#: These mean nothing without `eval.engine`.
ENGINE_OPTIONS = ("engine_command", "engine_url", "plain_url", "drafted", "levers", "side_by_side")
#: The settings of the measurement in a serving engine.
ENGINE_SETTINGS = ("engine", "concurrency", *ENGINE_OPTIONS)


@dataclass
class EvalConfig:
    """What an evaluation asks, which decoders it compares, and what they must reach."""

    path: str | None = None
    """The prompts: anything that `data.path` takes, `gsm8k` or `humaneval`. Unset, ten bundled ones."""
    split: str | None = None
    """The split of a hub data set. Unset, `test`."""
    subset: str | None = None
    """The subset of a hub data set."""
    columns: dict[str, str] = field(default_factory=dict)
    """As `data.columns`."""
    limit: int | None = None
    """The most rows, after `eval.stride`."""
    stride: int = 1
    """Take every n-th row."""
    turns: int | None = None
    """The most turns of each row, from its first. Unset, all."""
    max_new_tokens: int = 128
    """The most tokens in an answer. The default is four times this for a model that thinks."""
    temperature: Any = 0.0
    """One, or a list to compare. 0 is greedy."""
    top_k: int | None = None
    """Top-k sampling; `0` keeps all. Unset, the model's own."""
    top_p: float | None = None
    """Nucleus sampling. Unset, the model's own."""
    json_schema: str | None = None
    """A JSON schema that every answer keeps to, as a file or as JSON."""
    regex: str | None = None
    """A regular expression that every answer matches."""
    drafters: list[str] = field(default_factory=list)
    """Mixes of `head`, `model` and `lookup` to compare, as in `[head,head+lookup]`. Unset, all together, and
    a head and a small model each without the other."""
    nodes: list[Any] = field(default_factory=list)
    """Tree sizes to compare, as in `[4,16,auto]`. Unset, `tree.nodes`."""
    compare: Any = None
    """Other heads to decode in the same run, as in `[runs/a,runs/b]`: runs, heads, globs or a sweep's folder."""
    baselines: list[str] = field(default_factory=lambda: ["generate"])
    """transformers' decoders to time too: `generate`, `prompt_lookup`, and `assistant` with `drafter.model`."""
    answers: bool = False
    """Write Spec-Bench answer files."""
    engine: str | None = None
    """Also measure the head, and any small model, in `llama.cpp`, `vllm` or `sglang`."""
    engine_command: str | None = None
    """The command that serves the target without drafts, such as `llama-server -m model.gguf`."""
    engine_url: str | None = None
    """In place of the command, a running server with this head."""
    plain_url: str | None = None
    """With `eval.engine_url`, a running server without drafts."""
    drafted: Any = None
    """Draft lengths to try in the engine. Unset, 2, 4 and a block head's whole block."""
    concurrency: Any = None
    """Requests at once, or a list, to measure throughput and latency at. In an engine, 1 and 4 by default."""
    levers: bool = True
    """Also try the engine's other drafting modes, such as n-grams."""
    side_by_side: bool = False
    """Keep the plain server loaded beside each drafting one. That is less noisy, but takes twice the memory."""
    min_speedup: float | None = None
    """Exit with 1 below this speed-up. With `eval.engine`, the head's there counts."""
    min_acceptance: float | None = None
    """Exit with 1 below this acceptance length."""
    min_gain: float | None = None
    """Exit with 1 unless the head is this many times as fast, end to end, as the best of `eval.compare`."""

    def __post_init__(self) -> None:
        require_at_least(1, {"eval.limit": self.limit, "eval.stride": self.stride, "eval.turns": self.turns})
        for nodes in self.nodes:
            check_nodes("eval.nodes", nodes)
        for baseline in self.baselines:
            require_choice("eval.baselines", baseline, BASELINES)
        for name in itertools.chain(*self.mixes):
            require_choice("eval.drafters", name, DRAFTERS)
        for name, value in {"drafted": self.drafted, "concurrency": self.concurrency}.items():
            if not all(type(count) is int and 1 <= count <= MAX_COUNT for count in _as_list(value)):
                raise UserError(f"eval.{name} must be whole numbers from 1 to {MAX_COUNT}, not {value}.")
        # No figure is below NaN, so such a gate would always pass.
        for name in GATES:
            if (least := getattr(self, name)) is not None and not math.isfinite(least):
                raise UserError(f"eval.{name} must be a finite number, not {least}.")
        if self.min_gain is not None and not self.compared:
            raise UserError("eval.min_gain needs a head to beat. Add eval.compare=[<the deployed head>].")
        self._check_sampling()
        self._check_engine()

    @property
    def temperatures(self) -> list[float]:
        return list(dict.fromkeys(_as_list(self.temperature)))

    @property
    def mixes(self) -> list[list[str]]:
        """The drafters' names in each item of `drafters`."""
        return [mix.split("+") for mix in self.drafters]

    @property
    def compared(self) -> list[str]:
        return [str(name) for name in _as_list(self.compare)]

    @property
    def draft_lengths(self) -> list[int]:
        return sorted(set(_as_list(self.drafted)))

    @property
    def concurrencies(self) -> list[int]:
        return sorted(set(_as_list(self.concurrency)))

    def sampling(self, temperature: float, seed: int | None = None) -> SamplingParams:
        grammar: dict[str, Any] = {"json_schema": self.json_schema, "regex": self.regex}
        return SamplingParams(self.max_new_tokens, temperature, self.top_k, self.top_p, seed, **grammar)

    def _check_engine(self) -> None:
        """How the keys go together. The plan of the measurement checks the engine, its command and its addresses."""
        if self.engine is None:
            for name in ENGINE_OPTIONS:
                if getattr(self, name) != getattr(EvalConfig, name):
                    raise UserError(f"eval.{name} needs eval.engine. Set that to llama.cpp, vllm or sglang.")
        elif self.compared:
            raise UserError("eval.engine measures one head. Compare the heads first, and then measure the best.")
        elif 0 not in self.temperatures:
            raise UserError(
                f"Engines are measured only in greedy decoding, and eval.temperature is {self.temperature}. "
                "Add 0, as in eval.temperature=[0,0.7], or leave eval.engine out."
            )

    def _check_sampling(self) -> None:
        """Refuse now what decoding would refuse only after training."""
        given = _as_list(self.temperature)
        if not given or not all(isinstance(one, int | float) for one in given):
            raise UserError(f"eval.temperature must be a number, or a list of them, not {self.temperature}.")
        for temperature in self.temperatures:
            try:
                self.sampling(temperature)
            except UserError as error:
                # Each of these messages starts with the name of its field.
                raise UserError(f"eval.{error}") from None
        if self.sampling(0).is_constrained and (self.engine or set(self.baselines) - {"generate"}):
            raise UserError(
                "Under eval.json_schema or eval.regex, only draftsmith and plain generate are measured. "
                "Leave out eval.engine and the other eval.baselines."
            )


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
