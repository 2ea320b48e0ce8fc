"""One request in the engine: its tokens, how they are chosen, and when it ends."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from draftsmith.engine.grammar import Grammar
from draftsmith.engine.streaming import StopStrings
from draftsmith.target.signals import TargetSignals
from draftsmith.target.vision.spans import Spans, spans_in

#: transformers' own. It takes the tokens so far, `[1, length]`, and scores, `[1, vocabulary]`.
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
#: In place of a token that the sampler could not choose.
FAILED = -3


@dataclass(frozen=True, eq=False)
class Sampling:
    """How a sequence's tokens are chosen. The steps apply in this order, and the default is greedy decoding."""

    #: It keeps state, so it serves one sequence.
    grammar: Grammar | None = None
    #: Each token is reported with its log-probability, and with so many of the likeliest tokens.
    logprobs: int | None = None
    #: Token ids, and what is added to their logits.
    bias: tuple[np.ndarray, np.ndarray] | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    #: Any others. Each is called on the host, once for each token and in order, with that token's own history.
    processors: tuple[LogitsProcessor, ...] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    @functools.cached_property
    def needs_host(self) -> bool:
        """Whether the host takes part in each round, between drafting, verifying and choosing."""
        return bool(self.processors or self.grammar) or self.logprobs is not None

    @functools.cached_property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)

    @functools.cached_property
    def is_argmax(self) -> bool:
        return not (self.temperature or self.penalises or self.processors or self.bias)


@dataclass
class Stop:
    """When a sequence ends. Lengths are those of the prompt and the new tokens together."""

    max_length: int
    tokens: set[int] = field(default_factory=set)
    #: None of `tokens` is chosen while the sequence is shorter.
    min_length: int = 0
    strings: StopStrings | None = None
    #: Each is asked after every token, with all tokens so far.
    criteria: list[Callable[[list[int]], bool]] = field(default_factory=list)


class Sequence:
    """A prompt and its continuation. Tokens that a subclass adds to `tokens` itself are prefilled in the next step."""

    def __init__(self, prompt: list[int], sampling: Sampling, stop: Stop) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.stop = stop
        #: It shares cached prefixes only with sequences that have the same salt.
        self.cache_salt: str | None = None
        #: How much of the prompt came from the prefix cache.
        self.cached_tokens = 0
        #: `stop`, `length`, `abort` or `error`, once it is over.
        self.finish_reason: str | None = None
        #: Why its next token could not be chosen.
        self.error: Exception | None = None

        # While it runs.
        self.index = -1
        self.blocks: list[int] = []
        #: How many positions the target has cached, and how many of those the prefix cache knows.
        self.computed = 0
        self.published = 0
        #: The key of each prefix, for the prefix cache.
        self.prefix_keys: list[bytes] = []
        #: Where it parts from a cached text whose recurrent state was not kept.
        self.branch_point = 0
        #: Whether it is past its prefill, so that it may be drafted for.
        self.decoding = False
        self.prefill_seconds = 0.0
        #: What the engine has captured for training, in pieces, and of how many positions.
        self.captured: list[TargetSignals] = []
        self.captured_length = 0

    @functools.cached_property
    def images(self) -> Spans:
        """Those of its prompt."""
        return spans_in(self.tokens)

    @functools.cached_property
    def position_offset(self) -> int:
        """After the prompt, a token's rotary position is its column plus this."""
        return sum(span.position_offset for span in self.images.values())

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def needs_scores(self) -> bool:
        """Whether its next token may be another than the likeliest."""
        return not self.sampling.is_argmax or len(self.tokens) < self.stop.min_length

    def signals(self) -> TargetSignals | None:
        """What the engine captured, for all positions but the last. Only those that it sampled at have a teacher."""
        return TargetSignals.join(self.captured) if self.captured else None

    def append(self, tokens: list[int]) -> int:
        """Take a round's tokens, up to the first that ends the sequence. Returns how many."""
        stop = self.stop
        for count, token in enumerate(tokens, start=1):
            if token == FAILED:
                self.fail(self.error or ValueError("The logits are not finite, or no token is left to choose from."))
                return count
            self.tokens.append(token)
            if token in stop.tokens or (stop.strings and stop.strings.completed_by(token)):
                reason = "stop"
            elif len(self.tokens) >= stop.max_length:
                reason = "length"
            elif stop.criteria and self._meets_a_criterion():
                reason = "error" if self.error else "stop"
            else:
                continue
            self.finish(reason)
            return count
        return len(tokens)

    def finish(self, reason: str) -> None:
        """`stop` has been met. A subclass may go on instead, with another `stop`."""
        self.finish_reason = reason

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finish_reason = "error"

    def _meets_a_criterion(self) -> bool:
        try:
            return any(criterion(self.tokens) for criterion in self.stop.criteria)
        except Exception as error:  # One request's criteria must not end the others.
            self.error = error
            return True


def random_seed() -> int:
    """From torch's global generator, so that `torch.manual_seed` repeats a run."""
    return int(torch.randint(2**63 - 1, ()))
