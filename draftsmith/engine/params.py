"""What a caller asks of one generation. Settings are checked against it, so it imports no torch."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from draftsmith.errors import UserError, explained, require_at_least

# Logits are divided by the temperature in float32, which ends near 1e38.
MIN_TEMPERATURE = 1e-30
MAX_TEMPERATURE = 1e30
# What `torch.Generator.manual_seed` takes.
MIN_SEED = -(2**63)
MAX_SEED = 2**64 - 1
# Far past any use, and far from overflowing a logit.
MAX_REPETITION = 100
MAX_BIAS = 100
MAX_LOGPROBS = 20


@dataclass(frozen=True)
class SamplingParams:
    """How one generation chooses its tokens, and when it ends. Wrong values raise `UserError` on construction."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    """0 is greedy decoding."""
    top_k: int | None = None
    """0 keeps every token. None takes the model's own setting."""
    top_p: float | None = None
    """None takes the model's own setting."""
    seed: int | None = None
    """None draws from torch's global generator."""
    stop: Sequence[str] = ()
    """Generation ends at the token that completes one of these. One string will do; it is kept as a tuple."""
    min_p: float | None = None
    """Tokens with less than this share of the likeliest one's probability are not drawn. None takes the model's own."""
    repetition_penalty: float | None = None
    """Divides the logits of the tokens so far, the prompt's included. None takes the model's own setting."""
    presence_penalty: float = 0.0
    """Is taken once from the logit of each token that the answer has."""
    frequency_penalty: float = 0.0
    """Is taken from a token's logit for each time that the answer has it."""
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    """What is added to the logits of these token ids."""
    min_new_tokens: int = 0
    """No stop token is chosen, and no stop string counts, before the answer has this many."""
    ignore_eos: bool = False
    """Go on past stop tokens."""
    json_schema: Any = None
    """The answer is JSON of this schema: a dict, its JSON, a file, or a pydantic model. It is kept as JSON."""
    regex: str | None = None
    """The whole answer matches this."""
    lark: str | None = None
    """The answer matches the rule `answer` of this grammar."""
    logprobs: int | None = None
    """Report each token's log-probability, and so many of the likeliest tokens."""

    def __post_init__(self) -> None:
        _check_whole("max_new_tokens", self.max_new_tokens, least=1)
        _check_temperature(self.temperature)
        if self.top_k is not None:
            _check_whole("top_k", self.top_k, least=0)
        if self.top_p is not None:
            _check_top_p(self.top_p)
        if self.seed is not None:
            _check_seed(self.seed)
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        if self.min_p is not None:
            _check_between("min_p", self.min_p, 0, 1)
        if self.repetition_penalty is not None:
            _check_between("repetition_penalty", self.repetition_penalty, 1 / MAX_REPETITION, MAX_REPETITION)
        _check_between("presence_penalty", self.presence_penalty, -MAX_BIAS, MAX_BIAS)
        _check_between("frequency_penalty", self.frequency_penalty, -MAX_BIAS, MAX_BIAS)
        _check_whole("min_new_tokens", self.min_new_tokens, least=0)
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))
        if self.logprobs is not None:
            _check_whole("logprobs", self.logprobs, least=0)
            _check_between("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", _schema_text(self.json_schema))
        if not isinstance(self.regex, str | None):
            raise UserError(f"regex must be a string, not {self.regex!r}.")
        if self.json_schema is not None and self.regex is not None:
            raise UserError("json_schema and regex each describe the whole answer. Give only one.")
        if self.is_constrained and (self.min_new_tokens or self.ignore_eos):
            raise UserError("A grammar decides where its answer may end. Leave out min_tokens and ignore_eos.")

    @property
    def is_constrained(self) -> bool:
        return (self.json_schema, self.regex, self.lark) != (None, None, None)

    def for_choice(self, index: int) -> "SamplingParams":
        """Those of one of several answers to a prompt, which differ only in their seeds."""
        if self.seed is None or index == 0:
            return self
        params = copy.copy(self)  # `replace` would check a long `logit_bias` again
        object.__setattr__(params, "seed", (self.seed + index) % (MAX_SEED + 1))
        return params


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _check_whole(name: str, value: int, least: int) -> None:
    if not _is_number(value, Integral):
        raise UserError(f"{name} must be a whole number, not {value!r}.")
    require_at_least(least, {name: value})


def _check_between(name: str, value: float, least: float, most: float) -> None:
    if not _is_number(value, Real) or not least <= value <= most:
        raise UserError(f"{name} must be from {least} to {most}, not {value!r}.")


def _biases(logit_bias: Mapping[int, float]) -> dict[int, float]:
    for token, bias in logit_bias.items():
        _check_whole("A token id in logit_bias", token, least=0)
        _check_between("A bias in logit_bias", bias, -MAX_BIAS, MAX_BIAS)
    return {int(token): float(bias) for token, bias in logit_bias.items()}


def _check_temperature(temperature: float) -> None:
    if not _is_number(temperature, Real):
        raise UserError(f"temperature must be a number, not {temperature!r}. Use 0 for greedy decoding.")
    require_at_least(0, {"temperature": temperature})
    if temperature != 0 and not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
        raise UserError(
            f"temperature must be from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}, not {temperature}. "
            "Use 0 for greedy decoding."
        )


def _check_top_p(top_p: float) -> None:
    if not _is_number(top_p, Real) or not 0 < top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {top_p!r}.")


def _check_seed(seed: int) -> None:
    if not _is_number(seed, Integral) or not MIN_SEED <= seed <= MAX_SEED:
        raise UserError(f"seed must be a whole number that fits in 64 bits, not {seed!r}.")


def _schema_text(schema: Any) -> str:
    advice = "Give a JSON file, the JSON itself, or in Python a dict or a pydantic model."
    with explained("json_schema cannot be read as JSON", advice, OSError, ValueError, TypeError, RecursionError):
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        elif isinstance(schema, str | Path):
            is_json = str(schema).lstrip().startswith("{")
            schema = json.loads(str(schema) if is_json else Path(schema).expanduser().read_bytes())
        if not isinstance(schema, dict):
            raise UserError(f"json_schema is no JSON object. {advice}")
        return json.dumps(schema, allow_nan=False)


def _stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) for string in strings):
        raise UserError(f"stop must be a string or a list of strings, not {stop!r}.")
    if "" in strings:
        raise UserError("stop has an empty string, which would match any text. Leave it out.")
    return tuple(strings)
