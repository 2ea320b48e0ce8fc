"""What a caller asks of one generation. Settings are checked against it, so it imports no torch."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from draftsmith.errors import UserError, explained

# Logits are divided by the temperature in float32, which ends near 1e38.
MIN_TEMPERATURE = 1e-30
MAX_TEMPERATURE = 1e30
# Far past any use, and far from overflowing a logit.
MAX_REPETITION = 100
MAX_BIAS = 100
MAX_LOGPROBS = 20
#: The kind of each number that may be None, and its least and its greatest value.
OPTIONAL_NUMBERS: dict[str, tuple[type, float, float]] = {
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "seed": (Integral, -(2**63), 2**64 - 1),  # 64 bits, with or without a sign
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 1 / MAX_REPETITION, MAX_REPETITION),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
}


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
    json_schema: Any = None
    """The answer is JSON of this schema: a dict, its JSON, a file, or a pydantic model. It is kept as JSON."""
    regex: str | None = None
    """The whole answer matches this."""
    logprobs: int | None = None
    """Report each token's log-probability, and so many of the likeliest tokens."""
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
    lark: str | None = None
    """The answer matches the rule `answer` of this grammar."""

    def __post_init__(self) -> None:
        _check("max_new_tokens", self.max_new_tokens, Integral, 1)
        _check("min_new_tokens", self.min_new_tokens, Integral, 0)
        _check("temperature", self.temperature, Real, 0, MAX_TEMPERATURE)
        _check("presence_penalty", self.presence_penalty, Real, -MAX_BIAS, MAX_BIAS)
        _check("frequency_penalty", self.frequency_penalty, Real, -MAX_BIAS, MAX_BIAS)
        for name, limits in OPTIONAL_NUMBERS.items():
            if getattr(self, name) is not None:
                _check(name, getattr(self, name), *limits)
        if 0 < self.temperature < MIN_TEMPERATURE:
            raise UserError(f"temperature must be at least {MIN_TEMPERATURE}. Use 0 for greedy decoding.")
        if self.top_p == 0:
            raise UserError("top_p must be above 0. For greedy decoding, use temperature=0.")
        for token, bias in self.logit_bias.items():
            _check("A token id in logit_bias", token, Integral, 0)
            _check("A bias in logit_bias", bias, Real, -MAX_BIAS, MAX_BIAS)
        object.__setattr__(self, "stop", _stop_strings(self.stop))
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
        object.__setattr__(params, "seed", (self.seed + index) % 2**64)
        return params


def _check(name: str, value: float, kind: type, least: float, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise UserError(f"{name} must be a {'whole number' if kind is Integral else 'number'}, not {value!r}.")
    if not least <= value <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise UserError(f"{name} must be {limits}, not {value}.")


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
