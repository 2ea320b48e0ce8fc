"""Throughput and latency against concurrency in draftsmith's own engine, with and without drafts.

The two engines take turns step by step, so both meet the same swings in the machine's speed.
"""

import itertools
import statistics
from dataclasses import dataclass, field

import numpy as np

from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.sequence import Sequence
from draftsmith.eval.differences import find_difference
from draftsmith.eval.results import Difference, Latency, LoadEntry
from draftsmith.eval.turns import Turn
from draftsmith.eval.variants import OwnVariant, plain_decoding
from draftsmith.intervals import interval
from draftsmith.ops.graphs import steady_clock
from draftsmith.terminal import log

#: Each client sends at least this many requests that count, so that the first burst does not decide the figures.
REQUESTS_PER_CLIENT = 2
#: The interval of the speed-up is over this many equal parts of the tokens.
BLOCKS = 12


@dataclass
class TimedRequest:
    """One request, with times by the clock of its loop."""

    sent_at: float
    output: list[int] = field(default_factory=list)
    #: When each pass ended. The first is the prefill, and the others are rounds.
    times: list[float] = field(default_factory=list)


class ClosedLoop:
    """Keeps `concurrency` requests under way. Its clock runs only during its own steps, so loops can take turns."""

    def __init__(self, llm: LLM, requests: list[tuple[list[int], SamplingParams]], concurrency: int) -> None:
        length = max(len(prompt) + params.max_new_tokens for prompt, params in requests)
        self.llm = llm
        self.engine = llm.new_engine(llm.limits_for(concurrency, length))
        self.waiting = itertools.cycle(requests)
        self.free_slots = concurrency
        self.requests: dict[Sequence, TimedRequest] = {}
        # The clock and the tokens so far, after each step.
        self.times = [0.0]
        self.tokens = [0]

    def step(self) -> None:
        start = steady_clock()
        for prompt, params in itertools.islice(self.waiting, self.free_slots):
            sequence = self.llm.new_sequence(prompt, params)
            # Prompts are sent more than once, and each time must pay for its prefill.
            sequence.cache_salt = str(len(self.requests))
            self.requests[sequence] = TimedRequest(sent_at=self.times[-1])
            self.engine.add(sequence)
        updates = self.engine.step()
        now = self.times[-1] + steady_clock() - start
        self.times.append(now)
        self.tokens.append(self.tokens[-1] + sum(len(round_.tokens) for _, round_ in updates))
        self.free_slots = sum(sequence.finished for sequence, _ in updates)
        for sequence, round_ in updates:
            if sequence.error:
                raise sequence.error
            self.requests[sequence].output += round_.tokens
            self.requests[sequence].times.append(now)

    def has_answered(self, count: int) -> bool:
        """Whether the first `count` requests have all finished."""
        return sum(sequence.finished for sequence in itertools.islice(self.requests, count)) == count


def load_entries(variant: OwnVariant, turns: list[Turn], seed: int) -> list[LoadEntry]:
    return [_measure(variant, turns, seed, concurrency) for concurrency in variant.config.concurrencies]


def _measure(variant: OwnVariant, turns: list[Turn], seed: int, concurrency: int) -> LoadEntry:
    """The turns' prompts are sent in order, again and again."""
    log.info("Measuring at concurrency %d.", concurrency)
    plain = plain_decoding(variant.llm.weights, variant.config, variant.temperature)
    requests = [
        (turn["prompt_ids"], variant.config.sampling(variant.temperature, seed + index))
        for index, turn in enumerate(turns)
    ]
    count = max(len(requests), REQUESTS_PER_CLIENT * concurrency)
    loops = [ClosedLoop(side.llm, requests, concurrency) for side in (variant, plain)]
    # Further requests keep the load up until the last that counts has its answer.
    while not all(loop.has_answered(count) for loop in loops):
        min(loops, key=lambda loop: loop.tokens[-1]).step()

    tokens = min(loop.tokens[-1] for loop in loops)
    block_ends = np.linspace(0, tokens, BLOCKS + 1)[1:]
    seconds, plain_seconds = (np.diff(np.interp(block_ends, loop.tokens, loop.times), prepend=0.0) for loop in loops)
    answered, answered_plainly = (list(loop.requests.values())[:count] for loop in loops)
    differences = []
    asked = itertools.cycle(zip(turns, requests, strict=True))
    for (turn, (prompt, params)), ours, theirs in zip(asked, answered, answered_plainly, strict=False):
        if variant.repeats_plain and ours.output != theirs.output:
            found = find_difference(plain.llm.target, prompt, ours.output, theirs.output, params)
            differences.append(Difference(question=turn["question"], turn=turn["turn"], **found))
    begun = [request for request in loops[0].requests.values() if request.times]
    rounds = sum(len(request.times) - 1 for request in begun)
    return LoadEntry(
        name=variant.label,
        concurrency=concurrency,
        requests=count,
        acceptance_length=(loops[0].tokens[-1] - len(begun)) / rounds if rounds else 1.0,
        tokens_per_second=tokens / seconds.sum(),
        plain_tokens_per_second=tokens / plain_seconds.sum(),
        speedup=plain_seconds.sum() / seconds.sum(),
        speedup_interval=interval([plain_seconds], [seconds]),
        latency=_latency(answered),
        plain_latency=_latency(answered_plainly),
        identical_outputs=count - len(differences) if variant.repeats_plain else None,
        differences=differences,
    )


def _latency(requests: list[TimedRequest]) -> Latency:
    first_token = [one.times[0] - one.sent_at for one in requests]
    later_tokens = [(one.times[-1] - one.times[0]) / (len(one.output) - 1) for one in requests if len(one.output) > 1]
    return Latency(
        time_to_first_token=statistics.median(first_token),
        time_to_first_token_p95=float(np.percentile(first_token, 95)),
        time_per_token=statistics.median(later_tokens) if later_tokens else None,
    )
