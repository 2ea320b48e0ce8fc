"""A whole round in one CUDA graph: it drafts, verifies, samples, accepts and commits, and the host waits once.

All trees of a round have one shape, and the batch is padded to one of a few sizes by repeating its last sequence.
The texts' lengths stay on the device, so the next round can be launched before the host has read this one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftsmith.engine.capture import FeatureCapture
from draftsmith.engine.sequence import Sampling, Sequence, Stop
from draftsmith.engine.tree_sampler import SamplingTensors, TreeSampler, candidates_of
from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.attention import AttentionMetadata, repeat_last
from draftsmith.ops.batch import Flags, Integers, ancestors_of, blocks_for
from draftsmith.ops.graphs import Graphs, Outputs, span_bucket
from draftsmith.ops.kv_cache import CacheSize, KVCache
from draftsmith.ops.sampling import argmax, topk_logprobs
from draftsmith.spec.bandit import ShapeBandit
from draftsmith.spec.builder import TreeShape
from draftsmith.spec.drafters.base import Candidates, DraftBatch, DraftInputs
from draftsmith.spec.drafters.head import NEW_POSITIONS
from draftsmith.spec.drafters.recycled import REMEMBERED_TOKENS
from draftsmith.spec.proposer import Proposer
from draftsmith.spec.tree import PADDING, DraftTree
from draftsmith.target.backends.native_torch import TorchBackend
from draftsmith.target.runner import ModelRunner
from draftsmith.timing import best_seconds
from draftsmith.transfers import send, start_download

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
TIMED_REPLAYS = 3


class Launch(NamedTuple):
    """A round that the device is working on."""

    sequences: list[Sequence]
    #: What each was sampled by, and would stop at.
    terms: list[tuple[Sampling, Stop]]
    #: An index into `RoundGraphs.shapes`.
    shape: int
    #: `[padded sequences, 1]`: the next round's roots will stand at these columns.
    next_lengths: Tensor
    download: Callable[[], Tensor]

    def unchanged(self) -> list[bool]:
        """For each sequence, whether it still decodes on the same terms. A subclass may change them at a stop."""
        pairs = zip(self.sequences, self.terms, strict=True)
        return [one.decoding and one.sampling is sampling and one.stop is stop for one, (sampling, stop) in pairs]


class Verified(NamedTuple):
    """What came back from a round, for the sequences that it still holds for. The arrays have a row for each node."""

    sequences: list[Sequence]
    trees: DraftTree[np.ndarray]
    choices: Integers
    accepted: Flags


class RoundGraphs:
    """The graphs of one engine."""

    def __init__(
        self, runner: ModelRunner, proposer: Proposer, capture: FeatureCapture | None, size: CacheSize, tables: Integers
    ) -> None:
        """`tables` are the engine's block tables, by the sequences' indices."""
        assert isinstance(runner.backend, TorchBackend) and isinstance(runner.cache, KVCache)
        self.backend, self.cache, self.layers = runner.backend, runner.cache, runner.layers
        self.proposer = proposer
        self.capture = capture
        self.tables = tables
        self.device = runner.backend.device
        self.vocabulary = self.backend.config.vocab_size
        self.graphs = Graphs(self.device)
        self.shapes = proposer.graph_shapes()
        self.depths = [proposer.depths(proposer.drafters, shape) for shape in self.shapes]
        self.bandit = ShapeBandit(self.depths)
        most = min(_padded(size.sequences), self.backend.most_captured_rows // self.shapes[-1].size)
        self.batch_sizes = [count for count in BATCH_SIZES if count <= most]
        self._device_tables = torch.zeros(most, size.blocks, dtype=torch.long, device=self.device)
        self._gathers = self.backend.attention.gathers or any(one.attention.gathers for one in proposer.cached)

    @staticmethod
    def suit(runner: ModelRunner, proposer: Proposer) -> bool:
        """A recurrent state cannot take back a round that was launched too early."""
        can_draft = all(proposer.captures and drafter.capturable for drafter in proposer.drafters)
        return bool(runner.graphs) and not runner.states and can_draft and proposer.rule != "rejection"

    def record(self, sequence: Sequence) -> None:
        """Capture the graphs of greedy decoding, and time those that compete. `sequence` has been prefilled."""
        for count in self.batch_sizes:
            for number, shape in enumerate(self.shapes):
                if count * shape.size <= self.backend.most_captured_rows:
                    launch = functools.partial(self._launch, [sequence] * count, number)
                    launch()
                    seconds = best_seconds(launch, self.device, TIMED_REPLAYS) if len(self.shapes) > 1 else 1.0
                    self.bandit.add(count, number, seconds)

    def takes(self, sequences: list[Sequence]) -> bool:
        fits = len(sequences) <= max(self.batch_sizes, default=0)
        return fits and not any([sequence.sampling.needs_host for sequence in sequences])  # noqa: C419

    def launch(self, sequences: list[Sequence]) -> Launch:
        """Start the next round of these sequences, whose roots are in the history."""
        return self._launch(sequences, self.bandit.choose(_padded(len(sequences))))

    def launch_after(self, last: Launch) -> Launch | None:
        """Start the round after `last`, which has not been read. None if the drafters would lag too far for that."""
        shape = self.bandit.choose(len(last.next_lengths))
        if self.depths[shape] and not 0 < self.depths[last.shape] < NEW_POSITIONS:
            return None
        return self._launch(last.sequences, shape, last)

    def most_tokens(self, launch: Launch) -> int:
        return self.depths[launch.shape] + 1

    def read(self, launch: Launch) -> Verified:
        """Wait for a round. It is void for a sequence that has ended or changed since its launch."""
        tokens, parents, sources, choices, accepted = launch.download().numpy()
        rows = np.flatnonzero(launch.unchanged())
        sequences = [launch.sequences[row] for row in rows]
        if sequences:
            self.bandit.record(launch.shape, accepted[rows].sum() / len(rows))
            self._prepare_drafters(sequences, launch.shape)  # They note what they have read.
        is_node = tokens[rows] != PADDING
        trees = DraftTree(tokens[rows], parents[rows], is_node, sources[rows])
        return Verified(sequences, trees, choices[rows][is_node], accepted[rows][is_node] > 0)

    def _prepare_drafters(self, sequences: list[Sequence], shape: int) -> None:
        if self.depths[shape]:
            indices, lengths, blocks = np.array([(one.index, one.computed, len(one.blocks)) for one in sequences]).T
            for drafter in self.proposer.drafters:
                drafter.prepare(DraftBatch(indices, self.tables[indices, : blocks.max()], lengths))

    def _launch(self, sequences: list[Sequence], shape: int, after: Launch | None = None) -> Launch:
        if not after:
            self._prepare_drafters(sequences, shape)
        rows = repeat_last(len(sequences), _padded(len(sequences)))
        padded = [sequences[row] for row in rows]
        facts = np.array([(one.index, one.stop.max_length, one.position_offset, one.computed) for one in padded])
        tables = self.tables[facts[:, 0], : max([len(one.blocks) for one in sequences])]
        self._device_tables[: len(tables), : tables.shape[1]] = send(tables, self.device)
        numbers = send(np.column_stack([rows, facts]), self.device)
        lengths = after.next_lengths if after else numbers[:, -1:]

        inputs: list[Tensor | None] = [numbers[:, :-1], lengths]
        candidates = None
        if any([sequence.needs_scores for sequence in sequences]):  # noqa: C419
            depths = 2 * (max(self.depths) + 1)  # of two rounds
            tensors = SamplingTensors.of(padded, depths, self.vocabulary, self.device)
            inputs += tensors.with_counts(padded, self.proposer.history, tables, lengths, self.vocabulary)
            candidates = candidates_of(sequences, self.vocabulary)
        blocks = blocks_for(span_bucket(tables.shape[1] * BLOCK_SIZE)) if self._gathers else None
        key = (shape, blocks, candidates)
        packed, next_lengths = self.graphs.run(key, functools.partial(self._round, *key), inputs)
        terms = [(sequence.sampling, sequence.stop) for sequence in sequences]
        return Launch(sequences, terms, shape, next_lengths, start_download(packed))

    def _round(
        self,
        shape: int,
        blocks: int | None,
        candidates: int | None,
        numbers: Tensor,
        lengths: Tensor,
        *sampling: Tensor,
    ) -> Outputs:
        """What a graph holds. Run again on the same inputs, it replaces what it wrote."""
        sources, indices, max_lengths, position_offsets = numbers.split(1, dim=1)
        inputs = DraftInputs(indices, self._device_tables[: len(numbers), :blocks], lengths, self.proposer.history)
        # A round adds a token of the target's own, which needs room too.
        trees = self._draft(self.shapes[shape], inputs, max_depths=max_lengths - lengths - 2)
        # Padding must write just what its source does, even if it rounds differently.
        tokens, parents, _, drafted_by = (part[sources[:, 0]] for part in trees)

        nodes = torch.arange(tokens.shape[1], device=self.device)
        metadata = AttentionMetadata(inputs.block_tables, lengths + nodes)
        if len(nodes) > 1:
            metadata = metadata._replace(tree_starts=lengths, parents=parents)
        ancestors = ancestors_of(parents)
        positions = lengths + position_offsets + ancestors.sum(2) - 1
        logits, features = self.backend.forward_padded(
            self.cache, tokens.clamp(min=0), metadata, self.layers, positions
        )

        rows = logits.flatten(0, 1)
        if sampling:
            settings = (SamplingTensors(*sampling), candidates, self.proposer.rule)
            sampler = TreeSampler(*settings, tokens, parents, ancestors, lengths)
            places = torch.arange(len(rows), device=self.device)
            owners_and_nodes = (places // len(nodes), places % len(nodes))
            choices = sampler.sample(sampler.adjusted(rows, *owners_and_nodes), *owners_and_nodes)
        else:
            choices = argmax(rows)
        choices = choices.view_as(tokens)[sources[:, 0]]
        agrees = (tokens == choices.gather(1, parents.clamp(min=0))) | (nodes == 0)
        accepted = (agrees[:, None] | ~ancestors).all(2)

        self._commit(inputs, accepted, choices, logits, features, longest=self.depths[shape] + 1)
        if self.proposer.recycled and len(nodes) > 1:
            logprobs, ids = (part.unflatten(0, tokens.shape) for part in topk_logprobs(rows, REMEMBERED_TOKENS))
            top = Candidates(ids, logprobs.exp())
            self.proposer.recycled.remember(inputs, tokens, parents, ancestors, accepted, top)
        packed = torch.stack([tokens, parents, drafted_by, choices, accepted.long()])
        return packed, lengths + accepted.sum(1, keepdim=True)

    def _draft(self, shape: TreeShape, inputs: DraftInputs, max_depths: Tensor) -> DraftTree[Tensor]:
        if shape.depth:
            return self.proposer.grow(self.proposer.drafters, shape, inputs, max_depths)
        zeros = torch.zeros_like(max_depths)
        return DraftTree(inputs.tokens_at(inputs.lengths), zeros - 1, zeros + 1, zeros)

    def _commit(
        self, inputs: DraftInputs, accepted: Tensor, choices: Tensor, logits: Tensor, features: Tensor, longest: int
    ) -> None:
        """The accepted nodes become the first columns. What is written after a path's end is never read."""
        order = (~accepted).byte().argsort(dim=1, stable=True)
        addresses = inputs.addresses(inputs.lengths + torch.arange(order.shape[1] + 1, device=self.device))
        slots = self.cache.slots.view(-1)
        slots[addresses[:, :-1]] = slots[addresses.gather(1, order)]

        path = order[:, :longest]
        history = inputs.history
        chosen = choices.gather(1, path).clamp(min=0)  # The last on a path is the next root.
        history.write("tokens", addresses[:, 1 : path.shape[1] + 1].flatten(), chosen.flatten())
        committed = addresses[:, : path.shape[1]].flatten()
        owners = torch.arange(len(path), device=self.device)[:, None]
        if self.layers:
            kept = features[owners, path].flatten(0, 1)
            history.write("features", committed, kept.to(history.tensors["features"].dtype))
        if self.capture:
            self.capture.add(committed, None, logits[owners, path].flatten(0, 1))


def _padded(sequences: int) -> int:
    return next((count for count in BATCH_SIZES if count >= sequences), sequences)
