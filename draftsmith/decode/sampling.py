"""How the target chooses each token, and when it stops: as the caller asks for it, and as the loop applies it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from draftsmith.decode.streaming import StopStrings
from draftsmith.errors import UserError, require_at_least
from draftsmith.target.target import Target

# These two are transformers' own. Each takes the tokens so far, `[1, length]`, and scores, `[1, vocabulary]`.
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
StoppingCriterion = Callable[[Tensor, Tensor | None], Tensor]

# Logits are divided by the temperature in float32, which ends near 1e38.
MIN_TEMPERATURE = 1e-30
MAX_TEMPERATURE = 1e30
# What `torch.Generator.manual_seed` takes.
MIN_SEED = -(2**63)
MAX_SEED = 2**64 - 1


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


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _check_whole(name: str, value: int, least: int) -> None:
    if not _is_number(value, Integral):
        raise UserError(f"{name} must be a whole number, not {value!r}.")
    require_at_least(least, {name: value})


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


def _stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) for string in strings):
        raise UserError(f"stop must be a string or a list of strings, not {stop!r}.")
    if "" in strings:
        raise UserError("stop has an empty string, which would match any text. Leave it out.")
    return tuple(strings)


def generate_arguments(target: Target, temperature: float, top_k: int | None, top_p: float | None) -> dict[str, Any]:
    """The arguments that make `model.generate` choose tokens as we do. None takes the model's own setting."""
    arguments = {"do_sample": bool(temperature > 0), "num_beams": 1, "num_return_sequences": 1}
    if temperature == 0:
        return arguments
    defaults = target.model.generation_config
    if top_k is None:
        # Left unset, transformers would keep only 50 tokens.
        top_k = defaults.top_k or 0
    if top_p is None:
        top_p = defaults.top_p or 1.0
    return arguments | {"temperature": float(temperature), "top_k": int(top_k), "top_p": float(top_p)}


@dataclass
class Sampler:
    """Turns the target's logits into scores, and draws tokens. The default is plain greedy decoding."""

    processors: list[LogitsProcessor] = field(default_factory=list)
    """Each is called once for each emitted token, in order, with that token's own history."""
    sample: bool = False
    generator: torch.Generator | None = None
    temperature: float = 1.0
    """For drawing drafts. The target's temperature is among `processors`."""

    def scores(self, logits: Tensor, history: list[int]) -> Tensor:
        """One position's logits, `[vocabulary]`, after the processors."""
        scores = logits[None].to(torch.float32, copy=True)  # [1, vocabulary]
        if self.processors:
            input_ids = torch.tensor([history], device=logits.device)
            for processor in self.processors:
                scores = processor(input_ids, scores)
        return scores[0]

    def draft_distribution(self, logits: Tensor) -> Tensor:
        return (logits.float() / self.temperature).softmax(-1)

    def draw(self, probabilities: Tensor) -> int:
        return int(torch.multinomial(probabilities[None], 1, generator=self.generator))


@dataclass
class Stop:
    """When one generation ends."""

    max_length: int
    """Of the prompt and the new tokens together."""
    tokens: set[int] = field(default_factory=set)
    criteria: list[StoppingCriterion] = field(default_factory=list)
    device: torch.device | None = None
    strings: StopStrings | None = None

    def reached(self, tokens: list[int]) -> bool:
        """Call this once after each new token, with the whole sequence."""
        if len(tokens) >= self.max_length or tokens[-1] in self.tokens:
            return True
        if self.strings and self.strings.completed_by(tokens[-1]):
            return True
        if not self.criteria:
            return False
        input_ids = torch.tensor([tokens], device=self.device)
        return any(criterion(input_ids, None) for criterion in self.criteria)
