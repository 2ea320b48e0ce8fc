"""How the target chooses each token, and when it stops. Both follow transformers' own processors and criteria."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StopStringCriteria

from draftsmith.decode.streaming import StopStrings
from draftsmith.decode.tree import Tree
from draftsmith.errors import UserError, first_line, require_at_least
from draftsmith.target.target import Target

TYPICAL_THRESHOLD, TYPICAL_ALPHA = 0.09, 0.3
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


@dataclass
class Sampler:
    """Processors are called once for each emitted token, in order, with that token's own history."""

    processors: list[Any] = field(default_factory=list)
    sample: bool = False
    generator: torch.Generator | None = None
    rule: str = "exact"
    temperature: float = 1.0

    def draw(self, probabilities: Tensor) -> int:
        return int(torch.multinomial(probabilities[None], 1, generator=self.generator))

    def proposal(self, logits: Tensor) -> Tensor:
        return (logits.float() / self.temperature).softmax(-1)

    def _scores(self, logits: Tensor, history: list[int]) -> Tensor:
        scores = logits[None].to(torch.float32, copy=True)
        tokens = torch.tensor([history], device=logits.device) if self.processors else None
        for processor in self.processors:
            scores = processor(tokens, scores)
        return scores[0]

    def chooser(self, tree: Tree, logits: Tensor) -> Callable[[int, list[int]], int]:
        """A function from a node and the tokens up to it to the next token."""
        if not self.sample and not self.processors:
            # On a CPU only the rows on the path are worth reading. Elsewhere one transfer beats several.
            if logits.device.type == "cpu":
                rows = logits.float().numpy()
                return lambda node, history: int(rows[node].argmax())
            best = logits.argmax(-1).tolist()
            return lambda node, history: best[node]
        return lambda node, history: self._choose(tree, node, self._scores(logits[node], history))

    def _choose(self, tree: Tree, node: int, scores: Tensor) -> int:
        if not self.sample:
            return int(scores.argmax())
        target = scores.softmax(-1)
        if node < len(tree.proposals):
            token, draft = tree.tokens[node + 1], tree.proposals[node].to(target.device)
            luck = torch.rand((), generator=self.generator, device=target.device)
            residual = (target - draft).clamp_min(0)
            return token if luck * draft[token] < target[token] or not residual.any() else self.draw(residual)
        if self.rule == "typical":
            least = min(TYPICAL_THRESHOLD, TYPICAL_ALPHA * float(torch.special.entr(target).sum().neg().exp()))
            if plausible := [token for token in tree.children(node) if target[token] > least]:
                return plausible[0]
        return self.draw(target)


@dataclass
class Stop:
    max_length: int
    tokens: set[int] = field(default_factory=set)
    criteria: list[Any] = field(default_factory=list)
    device: torch.device | None = None
    strings: StopStrings | None = None

    @classmethod
    def from_criteria(cls, criteria: Any, target: Target) -> "Stop":
        stop = cls(target.spec.context + 1, device=target.device)
        for criterion in criteria:
            if type(criterion) is MaxLengthCriteria:
                stop.max_length = min(stop.max_length, criterion.max_length)
            elif type(criterion) is EosTokenCriteria:
                stop.tokens |= set(criterion.eos_token_id.flatten().tolist())
            else:
                stop.criteria.append(criterion)
        return stop

    def reached(self, tokens: list[int]) -> bool:
        if len(tokens) >= self.max_length or tokens[-1] in self.tokens:
            return True
        if self.strings and self.strings.completed_by(tokens[-1]):
            return True
        sequence = torch.tensor([tokens], device=self.device) if self.criteria else None
        return any(criterion(sequence, None) for criterion in self.criteria)


def generate_arguments(target: Target, temperature: float, top_k: int | None, top_p: float | None) -> dict[str, Any]:
    """The arguments that make `model.generate` choose tokens as we do. None means the model's own setting."""
    require_at_least(0, {"temperature": temperature, "top_k": top_k})
    if top_p is not None and not 0 < top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {top_p}.")
    own = target.model.generation_config
    arguments = {"do_sample": temperature > 0, "num_beams": 1, "num_return_sequences": 1}
    if temperature == 0:
        return arguments
    # Left unset, transformers would keep only 50 tokens.
    top_k, top_p = own.top_k or 0 if top_k is None else top_k, own.top_p or 1.0 if top_p is None else top_p
    return arguments | {"temperature": float(temperature), "top_k": top_k, "top_p": top_p}


def prepare(target: Target, prompt: list[int], max_new_tokens: int, arguments: dict[str, Any]) -> tuple[Sampler, Stop]:
    """Let `generate` assemble processors and criteria from the model's `generation_config`, and take them."""

    def capture(model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **others: Any) -> Any:
        return list(logits_processor), list(stopping_criteria)

    tokens = torch.tensor([prompt], device=target.device)
    options = arguments | {"max_new_tokens": max_new_tokens, "stop_strings": None, "use_cache": False}
    try:
        processors, criteria = target.model.generate(
            tokens, attention_mask=torch.ones_like(tokens), custom_generate=capture, **options
        )
    except ValueError as error:
        raise UserError(f"transformers refuses these generation settings: {first_line(error)}") from error
    if strings := target.model.generation_config.stop_strings:
        criteria.append(StopStringCriteria(target.chat.tokenizer, strings))
    sampler = Sampler(processors, arguments["do_sample"], temperature=arguments.get("temperature", 1.0))
    return sampler, Stop.from_criteria(criteria, target)
