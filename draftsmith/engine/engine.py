"""The engine: each step drafts a tree for every sequence, verifies all in one pass, and commits what is accepted.

Each token is the target's own choice, so a sequence's output depends neither on what was drafted nor on its company.
Decoding, serving, evaluating and writing training data are all clients of `add`, `step` and `abort`.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from draftsmith.engine.cache_manager import CacheManager
from draftsmith.engine.capture import Capture, FeatureCapture
from draftsmith.engine.generation import Round
from draftsmith.engine.host_round import HostRound, append_paths
from draftsmith.engine.limits import Limits
from draftsmith.engine.round_graphs import Launch, RoundGraphs
from draftsmith.engine.scheduler import Scheduler, SchedulerOutput
from draftsmith.engine.sequence import Sampling, Sequence, Stop
from draftsmith.errors import UserError
from draftsmith.fallback import passes
from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.batch import Integers
from draftsmith.ops.graphs import steady_clock
from draftsmith.spec.drafters.base import DraftBatch, History
from draftsmith.spec.proposer import Proposer
from draftsmith.target.backends.base import Backend
from draftsmith.target.runner import ModelRunner
from draftsmith.transfers import send


class StepResult(NamedTuple):
    """What a step added to one sequence."""

    sequence: Sequence
    round: Round


class Engine:
    """Steps a ragged batch of sequences. It is for one thread at a time. If `step` raises, it is of no more use."""

    def __init__(self, backend: Backend, proposer: Proposer, limits: Limits, capture: Capture | None = None) -> None:
        """All caches get their size here. `proposer` serves this engine from now on."""
        self.proposer = proposer
        self.limits = limits
        self.device = backend.device
        size = limits.cache_size(proposer.lookahead)
        layers = tuple(sorted({*proposer.taps, *(capture.layers if capture else ())}))
        self.runner = ModelRunner(backend, layers, size)
        self.history = History(size.blocks, layers)
        proposer.allocate(size, self.history, self.device)
        self.capture = FeatureCapture(capture, self.history, self.device) if capture and capture.layers else None
        self.caches = CacheManager(self.runner, proposer, self.history, size, limits.cached_blocks)
        self.scheduler = Scheduler(self.caches, limits, self.capture)
        self.host_round = HostRound(self.runner, proposer, self.capture)
        self.round_graphs: RoundGraphs | None = None
        #: The round that the device has begun while the host read the one before.
        self._next: Launch | None = None

    @torch.inference_mode()
    def use_round_graphs(self, at_once: bool = True) -> None:
        """Run each round as one graph, where that is possible. Capture them `at_once`, or else on their first use."""
        if not RoundGraphs.suit(self.runner, self.proposer):
            return
        graphs = RoundGraphs(self.runner, self.proposer, self.capture, self.caches.size, self.caches.block_tables)
        if at_once:
            trial = Sequence([0, 0], Sampling(), Stop(self.limits.tokens))
            next(self.run([trial]))
            self._new_tokens(self.scheduler.schedule())
            is_recorded = passes(partial(graphs.record, trial), "A round takes several CUDA graphs, as one failed")
            self.abort(trial)
            self.caches.reset_prefix_cache()
            if not is_recorded:
                return
        self.round_graphs = graphs

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def tokens_held(self) -> int:
        """The room that running sequences take in the cache."""
        return self.caches.blocks.held * BLOCK_SIZE

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence whose prompt has been checked."""
        # The last token is never read.
        needed = sequence.stop.max_length - 1
        if needed > self.limits.tokens:
            raise UserError(
                f"The prompt and its answer may take {needed:,} tokens, and the cache holds {self.limits.tokens:,}. "
                "Shorten the prompt, or ask for fewer new tokens."
            )
        self.scheduler.waiting.append(sequence)

    @torch.inference_mode()
    def abort(self, sequence: Sequence) -> None:
        """End a sequence now, whether it waits or runs. One that has finished stays as it is."""
        if sequence in self.scheduler.running:
            self.scheduler.retire([sequence])
        elif sequence in self.scheduler.waiting:
            self.scheduler.waiting.remove(sequence)
        sequence.finish_reason = sequence.finish_reason or "abort"

    def run(self, sequences: list[Sequence]) -> Iterator[StepResult]:
        """Add the sequences, and step until none is left. The error of any is raised."""
        for sequence in sequences:
            self.add(sequence)
        while self.busy:
            for result in self.step():
                if result.sequence.error:
                    raise result.sequence.error
                yield result

    @torch.inference_mode()
    def step(self) -> list[StepResult]:
        """One pass of the target. A sequence whose prompt is not yet prefilled to its end gets no result."""
        started_at = steady_clock()
        graphs = self.round_graphs
        if graphs and self._next:
            return self._finish(graphs, self._next, started_at)
        schedule = self.scheduler.schedule()
        sequences, num_decodes, _ = schedule
        # Without drafts the host waits only once anyway, and short chunks of prompts can share the pass.
        gains = num_decodes and (self.proposer.drafters or num_decodes == len(sequences))
        if not (graphs and gains and graphs.takes(sequences[:num_decodes])):
            return self._run_on_host(schedule, started_at)
        decoding, prefilling = schedule.split()
        self._new_tokens(decoding)
        launch = graphs.launch(decoding.sequences)
        prefilled = self._run_on_host(prefilling, started_at)
        return self._finish(graphs, launch, started_at) + prefilled

    def _finish(self, graphs: RoundGraphs, launch: Launch, started_at: float) -> list[StepResult]:
        """Launch the next round, and then read this one."""
        goes_on = all(launch.unchanged()) and self.scheduler.extend(launch.sequences, graphs.most_tokens(launch))
        self._next = graphs.launch_after(launch) if goes_on else None
        sequences, trees, choices, accepted = graphs.read(launch)
        rounds, _ = append_paths(sequences, trees, choices, accepted)
        seconds = steady_clock() - started_at
        for round_ in rounds:
            round_.seconds = seconds
        _move_on(sequences, [len(round_.path) for round_ in rounds], answered=len(rounds))
        self.scheduler.retire([sequence for sequence in sequences if sequence.finish_reason])
        return list(map(StepResult._make, zip(sequences, rounds, strict=True)))

    def _run_on_host(self, schedule: SchedulerOutput, started_at: float) -> list[StepResult]:
        sequences, num_decodes, _ = schedule
        if not sequences:
            return []
        rounds = self.host_round.run(schedule, self._new_tokens(schedule))
        self._advance(schedule, rounds)

        seconds = steady_clock() - started_at
        for round_ in rounds[:num_decodes]:
            round_.seconds = seconds
        for sequence in sequences[num_decodes:]:
            sequence.prefill_seconds += seconds
        for sequence, round_ in zip(sequences[num_decodes:], rounds[num_decodes:], strict=False):
            round_.seconds, sequence.prefill_seconds = sequence.prefill_seconds, 0.0
        return list(map(StepResult._make, zip(sequences, rounds, strict=False)))

    def _new_tokens(self, schedule: SchedulerOutput) -> Integers:
        """The tokens of `schedule.layout`: the roots, and then the chunks of prompts. They go into the history."""
        spans = zip(schedule.sequences, schedule.layout.ends.tolist(), strict=True)
        tokens = np.array([token for sequence, end in spans for token in sequence.tokens[sequence.computed : end]])
        self.history.write("tokens", send(schedule.layout.addresses, self.device), send(tokens, self.device))
        return tokens

    def _advance(self, schedule: SchedulerOutput, rounds: list[Round]) -> None:
        """Move each sequence past what was committed, and let those go that have finished."""
        sequences, num_decodes, layout = schedule
        gained = layout.counts.copy()
        gained[:num_decodes] = [len(round_.path) for round_ in rounds[:num_decodes]]
        _move_on(sequences, gained.tolist(), answered=len(rounds))
        if num_decodes and self.proposer.shape.depth:
            self.proposer.record(gained[:num_decodes])

        if num_decodes < len(sequences):
            chunks = layout.select(slice(num_decodes, None))
            self.proposer.catch_up(DraftBatch(chunks.indices, chunks.block_tables, chunks.ends), self.scheduler.load)
            for sequence, ends_prompt in zip(sequences[num_decodes:], chunks.logit_counts.tolist(), strict=True):
                # A template may write an answer otherwise once it is an earlier turn, so the next turn starts here.
                self.caches.publish(sequence, with_state=ends_prompt or sequence.computed == sequence.branch_point)
        self.scheduler.retire([sequence for sequence in sequences if sequence.finish_reason])


def _move_on(sequences: list[Sequence], counts: list[int], answered: int) -> None:
    """The target has computed so many more positions of each. The first `answered` have got a token."""
    for sequence, count in zip(sequences, counts, strict=True):
        sequence.computed += count
    for sequence in sequences[:answered]:
        # Tokens that it was given in place of the sampled one are prefilled.
        sequence.decoding = sequence.computed == len(sequence.tokens) - 1
