"""How the target chooses each token, and when it stops."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftsmith.decode.streaming import StopStrings
from draftsmith.target.signals import teacher_of
from draftsmith.target.target import Target
from draftsmith.transfers import to_host

# These two are transformers' own. Each takes the tokens so far, `[1, length]`, and scores, `[1, vocabulary]`.
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
StoppingCriterion = Callable[[Tensor, Tensor | None], Tensor]


def generate_arguments(target: Target, temperature: float, top_k: int | None, top_p: float | None) -> dict[str, Any]:
    """The arguments that make `model.generate` choose tokens as we do. None takes the model's own setting."""
    arguments = {"do_sample": bool(temperature > 0), "num_beams": 1, "num_return_sequences": 1}
    if temperature == 0:
        return arguments
    defaults = target.generation_model.generation_config
    if top_k is None:
        # Left unset, transformers would keep only 50 tokens.
        top_k = defaults.top_k or 0
    if top_p is None:
        top_p = defaults.top_p or 1.0
    return arguments | {"temperature": float(temperature), "top_k": int(top_k), "top_p": float(top_p)}


class PassLogits:
    """The logits of one pass, `[rows, vocabulary]`. Each way of reading them waits for the device only once."""

    def __init__(self, logits: Tensor, top_k: int = 1, features: Tensor | None = None) -> None:
        """`features` are those to be captured, if any."""
        self.logits = logits
        self.top_k = top_k
        self.features = features

    def best(self, row: int) -> int:
        if self.logits.is_cpu:
            # Only the rows on accepted paths are worth reading.
            return int(self._on_host[row].argmax())
        return self._all_best[row]

    def candidates(self, row: int) -> list[tuple[int, float]]:
        """The row's `top_k` tokens with their log-probabilities, best first, rounded as a store holds them."""
        ids, logprobs, *_ = self.captured
        return list(zip(ids[row].tolist(), logprobs[row].tolist(), strict=True))

    @functools.cached_property
    def captured(self) -> list[Tensor]:
        """On the CPU: the teacher's ids and log-probabilities, and any features in bfloat16."""
        features = [] if self.features is None else [self.features.bfloat16()]
        return to_host(*teacher_of(self.logits, self.top_k), *features)

    @functools.cached_property
    def _on_host(self) -> np.ndarray:
        return self.logits.float().numpy()

    @functools.cached_property
    def _all_best(self) -> list[int]:
        return self.logits.argmax(-1).tolist()


def stop_arguments(target: Target, prompt: list[int]) -> dict[str, Any]:
    """The arguments that make `model.generate` end a chat's answer at the template's end of turn too."""
    stops = target.stop_tokens
    return {"eos_token_id": sorted(stops)} if stops and target.chat.awaits_answer(prompt) else {}


@dataclass
class Sampler:
    """Turns the target's logits into scores, and draws tokens. The default is plain greedy decoding."""

    processors: list[LogitsProcessor] = field(default_factory=list)
    """Each is called once for each emitted token, in order, with that token's own history."""
    sample: bool = False
    generator: torch.Generator | None = None
    temperature: float = 1.0
    """For drawing drafts. The target's temperature is among `processors`."""

    def choose(self, logits: PassLogits, row: int, history: list[int], draw: Callable[[Tensor], int]) -> int:
        """The token after `history`, whose logits are in `row`. `draw` samples by the acceptance rule."""
        if not self.sample and not self.processors:
            return logits.best(row)
        scores = self.scores(logits.logits[row], history)
        return draw(scores.softmax(-1)) if self.sample else int(scores.argmax())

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

    def reason(self, tokens: list[int]) -> str | None:
        """`stop` or `length` if the generation is over. Call it after each new token, with the whole sequence."""
        if tokens[-1] in self.tokens or (self.strings and self.strings.completed_by(tokens[-1])):
            return "stop"
        if len(tokens) >= self.max_length:
            return "length"
        if not self.criteria:
            return None
        input_ids = torch.tensor([tokens], device=self.device)
        return "stop" if any(criterion(input_ids, None) for criterion in self.criteria) else None
