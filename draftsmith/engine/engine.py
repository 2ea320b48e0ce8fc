"""The engine: each step drafts a tree for every sequence, verifies all in one pass, and commits what is accepted.

Each token is the target's own choice, so a sequence's output depends neither on what was drafted nor on its company.
Decoding, serving, evaluating and writing training data are all clients of `add`, `step` and `abort`.
"""

from collections.abc import Iterator
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from draftsmith.engine.cache_manager import CacheManager
from draftsmith.engine.capture import Capture, FeatureCapture
from draftsmith.engine.generation import Round, Tree
from draftsmith.engine.grammar import revise_trees
from draftsmith.engine.limits import Limits
from draftsmith.engine.logprobs import add_logprobs
from draftsmith.engine.round_graphs import Launch, RoundGraphs
from draftsmith.engine.sampler import Sampler
from draftsmith.engine.scheduler import Scheduler, SchedulerOutput
from draftsmith.engine.sequence import Sampling, Sequence, Stop
from draftsmith.engine.tree_sampler import DRAFT_STREAM, noise_of
from draftsmith.errors import UserError
from draftsmith.fallback import passes
from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.batch import Flags, ForwardBatch, Integers, Layout, Output
from draftsmith.ops.graphs import steady_clock
from draftsmith.spec.drafters.base import DraftBatch, History
from draftsmith.spec.proposer import Proposal, Proposer
from draftsmith.spec.tree import PADDING, SOURCES, TARGET, DraftTree, chains_of, with_roots
from draftsmith.target.backends.base import Backend
from draftsmith.target.runner import ModelRunner
from draftsmith.transfers import select_rows, send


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
        # Reading a round's tokens already waits for the device, so these clocks need not.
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
        rounds, _ = _append(sequences, trees, choices, accepted)
        seconds = steady_clock() - started_at
        for round_ in rounds:
            round_.seconds = seconds
        _move_on(sequences, [len(round_.path) for round_ in rounds], answered=len(rounds))
        self.scheduler.retire([sequence for sequence in sequences if sequence.finish_reason])
        return list(map(StepResult._make, zip(sequences, rounds, strict=True)))

    def _run_on_host(self, schedule: SchedulerOutput, started_at: float) -> list[StepResult]:
        """A pass in which the host reads the trees, and finds the accepted paths."""
        if not schedule.sequences:
            return []
        ready = schedule.sequences[: schedule.layout.logit_counts.sum()]

        # 1. Draft a tree for each sequence that gets a token.
        tokens = self._new_tokens(schedule)
        proposal = self._draft(schedule, ready)
        batch = _batch_of(schedule, tokens, proposal.trees)
        drafted_at = steady_clock()

        # 2. Verify all nodes in one pass, and follow the target's choices through each tree.
        images, salts = zip(*((one.images, one.cache_salt) for one in schedule.sequences), strict=True)
        output = self.runner.run(self.runner.images.add_to(batch, images, salts))
        sampler = Sampler(ready, proposal, self.proposer.rule, self.history, batch.layout.block_tables)
        choices, accepted = sampler.verify(output.logits)
        rounds, sampled_at = _append(ready, proposal.trees, choices, accepted)
        if any(sequence.sampling.logprobs is not None for sequence in ready):
            add_logprobs(ready, rounds, output.logits, sampled_at)
        verified_at = steady_clock()

        # 3. Commit those paths to the caches.
        self._commit(batch, output, sampled_at)
        if schedule.num_decodes and self.proposer.shape.depth:
            self.proposer.observe(_decoding(schedule), proposal.trees, sampled_at, output.logits)
        self._advance(schedule, rounds)

        seconds = steady_clock() - started_at
        for round_ in rounds[: schedule.num_decodes]:
            round_.seconds = seconds
            round_.draft_seconds = drafted_at - started_at
            round_.verify_seconds = verified_at - drafted_at
        for sequence in schedule.sequences[schedule.num_decodes :]:
            sequence.prefill_seconds += seconds
        for sequence, round_ in zip(ready[schedule.num_decodes :], rounds[schedule.num_decodes :], strict=True):
            round_.seconds, sequence.prefill_seconds = sequence.prefill_seconds, 0.0
        return list(map(StepResult._make, zip(ready, rounds, strict=True)))

    def _new_tokens(self, schedule: SchedulerOutput) -> Integers:
        """The tokens of `schedule.layout`: the roots, and then the chunks of prompts. They go into the history."""
        spans = zip(schedule.sequences, schedule.layout.ends.tolist(), strict=True)
        tokens = np.array([token for sequence, end in spans for token in sequence.tokens[sequence.computed : end]])
        self.history.write("tokens", send(schedule.layout.addresses, self.device), send(tokens, self.device))
        return tokens

    def _draft(self, schedule: SchedulerOutput, ready: list[Sequence]) -> Proposal:
        """The trees of `ready`. A sequence that ends its prefill gets the root alone."""
        decoding = ready[: schedule.num_decodes]
        roots = np.array([sequence.tokens[-1] for sequence in ready], dtype=np.int64)
        if not decoding or not self.proposer.shape.depth:
            return Proposal(chains_of(roots[:, None]))

        layout = schedule.layout
        batch = _decoding(schedule)
        # A round adds a token of the target's own, which needs room too.
        max_depths = np.array([sequence.stop.max_length for sequence in decoding]) - batch.lengths - 2
        if self.proposer.rule == "rejection" and any(sequence.sampling.temperature for sequence in decoding):
            keys = noise_of(decoding, self.proposer.shape.depth, DRAFT_STREAM).swapaxes(0, 1)
            temperatures = np.array([sequence.sampling.temperature for sequence in decoding], dtype=np.float32)
            inputs = (roots[: len(decoding), None], max_depths[:, None], temperatures[:, None], keys)
            proposal = self.proposer.sample_chains(batch, *(send(array, self.device) for array in inputs))
        else:
            revise = partial(revise_trees, [(one.sampling.grammar, one.tokens) for one in decoding])
            proposal = self.proposer.propose(batch, max_depths, int(layout.counts[len(decoding) :].sum()), revise)
        if len(ready) == len(decoding):
            return proposal
        return proposal._replace(trees=with_roots(proposal.trees, roots[len(decoding) :]))

    def _commit(self, batch: ForwardBatch, output: Output, sampled_at: Flags) -> None:
        """Keep all rows of prompts, and the nodes at which a token was `sampled_at`, among the rows with logits."""
        layout = batch.layout
        kept = np.ones(len(batch.tokens), dtype=bool)
        kept[layout.logit_rows] = sampled_at
        self.runner.commit(layout, None if sampled_at.all() else kept)
        if batch.parents is None and not self.runner.layers:
            return

        # A sequence's kept rows become its first columns. The history gets their tokens and features there.
        kept_ends = layout.starts + np.add.reduceat(kept, layout.first_rows, dtype=np.int64)
        addresses = send(layout.addresses[layout.columns < kept_ends[layout.row_sequences]], self.device)
        if batch.parents is not None:
            self.history.write("tokens", addresses, send(batch.tokens.numpy()[kept], self.device))
        if self.runner.layers:
            features = select_rows(output.features, kept)
            # Drafters read them at full precision. A store holds bfloat16.
            self.history.write("features", addresses, features if self.proposer.taps else features.bfloat16())
        if self.capture:
            teacher_rows = (kept.cumsum() - 1)[layout.logit_rows[sampled_at]]
            self.capture.add(addresses, teacher_rows, select_rows(output.logits, sampled_at))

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


def _decoding(schedule: SchedulerOutput) -> DraftBatch:
    _, num_decodes, layout = schedule
    return DraftBatch(layout.indices[:num_decodes], layout.block_tables[:num_decodes], layout.starts[:num_decodes])


def _batch_of(schedule: SchedulerOutput, tokens: Integers, trees: DraftTree[np.ndarray]) -> ForwardBatch:
    """The schedule, with each root grown into its tree."""
    sequences, num_decodes, layout = schedule
    if trees.tokens.shape[1] == 1:
        return ForwardBatch(layout, torch.from_numpy(tokens))
    is_node = trees.tokens[:num_decodes] != PADDING
    sizes = np.zeros_like(layout.counts)
    sizes[:num_decodes] = is_node.sum(1)
    counts, logit_counts = np.maximum(layout.counts, sizes), np.maximum(layout.logit_counts, sizes)
    return ForwardBatch(
        Layout(layout.indices, layout.block_tables, layout.starts, counts, logit_counts, sizes),
        torch.from_numpy(np.concatenate([trees.tokens[:num_decodes][is_node], tokens[num_decodes:]])),
        # Chunks of prompts have no nodes, so their parents are never read.
        torch.from_numpy(trees.parents.take(range(len(sequences)), axis=0, mode="clip")),
    )


def _append(
    sequences: list[Sequence], trees: DraftTree[np.ndarray], choices: Integers, accepted: Flags
) -> tuple[list[Round], Flags]:
    """Give each sequence the tokens that were chosen on its accepted path. Also returns the rows that those came from.

    They are fewer than the `accepted` ones if a sequence stops before the end of its path.
    """
    all_choices, all_accepted = choices.tolist(), accepted.tolist()
    all_sources = np.array(SOURCES, dtype=object)[trees.sources].tolist()
    sampled_at = accepted.copy()
    rounds = []
    start = 0
    for sequence, tokens, parents, sources in zip(
        sequences, trees.tokens.tolist(), trees.parents.tolist(), all_sources, strict=True
    ):
        size = len(tokens) - tokens.count(PADDING)
        is_accepted = all_accepted[start : start + size]
        path = list(compress(range(size), is_accepted))
        chosen = list(compress(all_choices[start : start + size], is_accepted))
        count = sequence.append(chosen)
        if count < len(path):
            sampled_at[start + path[count] : start + size] = False
        # A token's source is that of the next node on the path. The last has none.
        credited = [*compress(sources[1:], is_accepted[1:]), TARGET]
        tree = Tree(tokens[:size], parents[:size], sources[:size])
        rounds.append(Round(chosen[:count], credited[:count], tree, path[:count]))
        start += size
    return rounds, sampled_at
