"""How the target chooses each token, and when it stops."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from draftsmith.decode.streaming import StopStrings
from draftsmith.target.target import Target

# These two are transformers' own. Each takes the tokens so far, `[1, length]`, and scores, `[1, vocabulary]`.
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
StoppingCriterion = Callable[[Tensor, Tensor | None], Tensor]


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
