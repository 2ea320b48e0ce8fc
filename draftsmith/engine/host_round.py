"""A round in which the host reads the trees, cuts them to what pays, and finds the accepted paths."""

from functools import partial
from itertools import compress

import numpy as np
import torch

from draftsmith.engine.capture import FeatureCapture
from draftsmith.engine.generation import Round, Tree
from draftsmith.engine.logprobs import add_logprobs
from draftsmith.engine.sampler import Sampler
from draftsmith.engine.scheduler import SchedulerOutput
from draftsmith.engine.sequence import Sequence
from draftsmith.engine.tree_sampler import DRAFT_STREAM, noise_of
from draftsmith.ops.batch import Flags, ForwardBatch, Integers, Layout, Output
from draftsmith.ops.graphs import steady_clock
from draftsmith.spec.drafters.base import DraftBatch
from draftsmith.spec.proposer import Proposal, Proposer
from draftsmith.spec.tree import PADDING, SOURCES, TARGET, DraftTree, chains_of, with_roots
from draftsmith.target.runner import ModelRunner
from draftsmith.transfers import select_rows, send


class HostRound:
    """It serves any runtime, and prefills prompts in the same pass."""

    def __init__(self, runner: ModelRunner, proposer: Proposer, capture: FeatureCapture | None) -> None:
        self.runner = runner
        self.proposer = proposer
        self.capture = capture
        self.history = proposer.history
        self.device = proposer.device

    def run(self, schedule: SchedulerOutput, tokens: Integers) -> list[Round]:
        """The rounds of the first sequences, which are those that get a token. `tokens` are the schedule's."""
        # Reading the trees and the target's choices already waits for the device, so these clocks need not.
        started_at = steady_clock()
        ready = schedule.sequences[: schedule.layout.logit_counts.sum()]

        # 1. Draft a tree for each sequence that gets a token.
        proposal = self._draft(schedule, ready)
        batch = _batch_of(schedule, tokens, proposal.trees)
        drafted_at = steady_clock()

        # 2. Verify all nodes in one pass, and follow the target's choices through each tree.
        images, salts = zip(*((one.images, one.cache_salt) for one in schedule.sequences), strict=True)
        output = self.runner.run(self.runner.images.add_to(batch, images, salts))
        sampler = Sampler(ready, proposal, self.proposer.rule, self.history, batch.layout.block_tables)
        choices, accepted = sampler.verify(output.logits)
        rounds, sampled_at = append_paths(ready, proposal.trees, choices, accepted)
        if any(sequence.sampling.logprobs is not None for sequence in ready):
            add_logprobs(ready, rounds, output.logits, sampled_at)
        verified_at = steady_clock()

        # 3. Commit those paths to the caches.
        self._commit(batch, output, sampled_at)
        if schedule.num_decodes and self.proposer.shape.depth:
            self.proposer.observe(_decoding(schedule), proposal.trees, sampled_at, output.logits)
        for round_ in rounds[: schedule.num_decodes]:
            round_.draft_seconds = drafted_at - started_at
            round_.verify_seconds = verified_at - drafted_at
        return rounds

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
            revise = partial(_revise, decoding) if any(one.sampling.grammar for one in decoding) else None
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


def _revise(sequences: list[Sequence], trees: DraftTree[np.ndarray], max_depths: Integers) -> None:
    for row, sequence in enumerate(sequences):
        if grammar := sequence.sampling.grammar:
            grammar.revise(sequence.tokens, DraftTree(*(part[row] for part in trees)), max_depths[row])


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


def append_paths(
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
