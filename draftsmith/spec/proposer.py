"""One round's draft trees, for a whole batch."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftsmith.kernel import binding
from draftsmith.ops.attention import repeat_last
from draftsmith.ops.batch import Flags, Integers, ancestors_of, blocks_for
from draftsmith.ops.graphs import Graphs, Outputs, bucket, run_eagerly, span_bucket
from draftsmith.ops.kv_cache import CacheSize
from draftsmith.ops.sampling import argmax, draw, topk_logprobs
from draftsmith.spec.builder import RankPath, TreeBuilder, TreeShape, standard_paths
from draftsmith.spec.builder_cpu import CpuTreeBuilder
from draftsmith.spec.config import MAX_NODES, TreeConfig
from draftsmith.spec.controller import Controller
from draftsmith.spec.costs import BatchCosts, Costs
from draftsmith.spec.drafters.base import CachedDrafter, Candidates, DraftBatch, Drafter, DraftInputs, Frontier, History
from draftsmith.spec.drafters.lookup import MAX_MATCHES
from draftsmith.spec.drafters.model import ModelDrafter
from draftsmith.spec.drafters.recycled import REMEMBERED_TOKENS, RecycledLogits
from draftsmith.spec.scorer import NETWORKS, Correction, Evidence, Scorer
from draftsmith.spec.scorer_fit import ExampleCollector
from draftsmith.spec.tree import MAX_BRANCHES, PADDING, DraftTree, chains_of, cut_trees
from draftsmith.transfers import send, to_host

# The depth of a fixed tree, when neither the settings nor a head give one.
DEFAULT_FIXED_DEPTH = 8
# The nodes of the chains that a tree gives way to in a graph. The last is a plain step.
CHAIN_SIZES = (4, 2, 1)

#: Changes trees in place before they are cut, within these depths.
Revise = Callable[[DraftTree[np.ndarray], Integers], None]


class Proposal(NamedTuple):
    """Trees on the host, cut to what is to be verified."""

    trees: DraftTree[np.ndarray]
    #: For rejection sampling, `[sequences, nodes, vocabulary]`: what each node's child was drawn from.
    distributions: Tensor | None = None


class Proposer:
    """Owns the drafters of one engine."""

    def __init__(
        self,
        drafters: list[Drafter],
        tree: TreeConfig,
        costs: Costs | None = None,
        *,
        chains: bool = False,
        batch_costs: Callable[[], BatchCosts] | None = None,
        captures: bool = False,
        recycles: bool = False,
        correction: Correction | None = None,
    ) -> None:
        """With `costs`, and in a batch `batch_costs`, trees adapt to what repays its time.

        `chains` is for targets that can verify no more. `captures` puts each round's drafting in a CUDA graph.
        With `recycles`, lookup also reads the target's logits, which a replay does not have.
        """
        self.drafters = drafters
        self.recycles = recycles and any(drafter.free for drafter in drafters)
        self.correction = correction
        #: If it is set, each round adds what a scorer can be fitted to.
        self.examples: ExampleCollector | None = None
        self.rule = tree.rule
        self.captures = captures
        self.cached = [drafter for drafter in drafters if isinstance(drafter, CachedDrafter)]
        #: The hidden states that the target must hand over.
        self.taps = tuple(sorted({tap for drafter in drafters for tap in drafter.taps}))
        # `auto` has no costs only when there is nothing to draft with.
        size = costs.nodes if costs else tree.nodes if isinstance(tree.nodes, int) and drafters else 1
        depth = min(tree.depth or MAX_NODES, max((drafter.depth for drafter in drafters), default=0))
        self.chains = chains or tree.kind == "chain"
        paths = None if self.chains or not drafters else _fixed_paths(tree, size, drafters)
        if paths:
            self.shape = TreeShape.of_paths(paths, depth)
        else:
            self.shape = TreeShape.best_first(size, 1 if self.chains else MAX_BRANCHES, depth)
        # A fixed tree keeps its shape.
        self.controller = Controller(costs, batch_costs) if costs and not paths else None
        self._controlled = False
        # A bushy tree gains about one depth as it doubles, and seldom keeps more. Only `grow` cannot stop early.
        self._caps_depth = not (self.chains or paths or tree.depth)

        cached_depths = [min(self.shape.depth, drafter.depth) for drafter in drafters if drafter.caches_nodes]
        #: The most columns that a round takes after a sequence's committed tokens.
        self.lookahead = 1 + max(self.shape.size, self.shape.width * max(cached_depths, default=0))

    def allocate(self, size: CacheSize, history: History, device: torch.device) -> None:
        """Start anew, for an engine with these caches."""
        self.history = history
        self.device = device
        self.graphs = Graphs(device) if self.captures else None
        kernel = binding.library() if device.type == "cpu" else None
        self.scorer = Scorer(self.correction, device)
        self.recycled = RecycledLogits(size.sequences, device) if self.recycles else None
        self.cpu_builder = kernel and CpuTreeBuilder(
            kernel, self.shape, history, size.sequences, self.scorer, self.recycled
        )
        self._fixed = None if self.shape.children is None else send(self.shape.children, device)
        for drafter in self.drafters:
            drafter.captured = self.captures
            drafter.allocate(size, history)
        if self.controller:
            self.controller.allocate(size.sequences)

    def admit(self, index: int, blocks: list[int], length: int, is_alone: bool) -> None:
        """A sequence starts with `length` positions of the prefix cache, which come from these blocks."""
        for drafter in self.cached:
            drafter.admit(index, blocks, length)
        if self.recycled:
            self.recycled.forget(index)
        if self.controller:
            self.controller.admit(index, is_alone)

    def catch_up(self, batch: DraftBatch, load: int) -> None:
        """Have the networks read what the target has prefilled, unless they rest while `load` sequences decode."""
        if self.cached and (self.controller is None or self.controller.runs_networks(load)):
            for drafter in self.cached:
                drafter.catch_up(batch)

    def propose(
        self, batch: DraftBatch, max_depths: Integers, prefill_rows: int = 0, revise: Revise | None = None
    ) -> Proposal:
        """A tree for each sequence. The same pass also reads `prefill_rows` tokens of prompts."""
        drafters = self.drafters
        controller = self.controller
        if controller:
            controller.begin(batch.indices, prefill_rows)
            if not controller.runs_networks(len(batch.indices)):
                drafters = [drafter for drafter in drafters if drafter.free]
        key = tuple([(drafter.name, drafter.prepare(batch)) for drafter in drafters])
        if self.cpu_builder:
            if self.examples:
                self.examples.evidence = Evidence.zeros((len(max_depths), self.shape.size), self._most_candidates)
            evidence = self.examples.evidence if self.examples else None
            trees = self.cpu_builder.grow(batch, max_depths, drafters, controller, evidence)
        else:
            trees = DraftTree(*(part.numpy() for part in to_host(*self._draft(key, batch, max_depths, drafters))))
            if controller and not all(drafter.free for drafter in drafters):
                controller.charge_tree()
        if revise and self.examples is None:  # The examples are of the nodes as they grew.
            revise(trees, np.minimum(max_depths, self.shape.depth))
        self._controlled = controller is not None
        sizes = controller.choose_sizes(trees.scores) if controller else (trees.scores > 0).sum(1)
        return Proposal(cut_trees(trees, sizes))

    def observe(self, batch: DraftBatch, trees: DraftTree[np.ndarray], accepted: Flags, logits: Tensor) -> None:
        """Learn from the target's `logits` at the nodes of the last proposal. Further trees and rows are ignored."""
        is_idle = self._controlled and self.controller and not self.controller.budget.pays_for_networks
        if not self.examples and (is_idle or not self.recycled):
            return
        trees = DraftTree(*(part[: len(batch.indices)] for part in trees))
        is_node = trees.tokens != PADDING
        logprobs, tokens = topk_logprobs(logits[: is_node.sum()], REMEMBERED_TOKENS)
        if self.examples:
            self.examples.add(trees, tokens.cpu(), logprobs.cpu())
        if self.recycled and self.cpu_builder:
            self.cpu_builder.recycle(batch, trees, accepted, tokens.cpu(), logprobs.cpu())
        elif self.recycled:
            rows = is_node.cumsum().reshape(is_node.shape) - 1  # Padding repeats the node before it.
            parts = np.stack([trees.tokens, trees.parents, rows, accepted[rows] & is_node])
            nodes, parents, its_rows, on_path = send(parts, self.device)
            top = Candidates(tokens.to(self.device)[its_rows], logprobs.exp().to(self.device)[its_rows])
            inputs = DraftInputs.of(batch, self.history, self.device)
            self.recycled.remember(inputs, nodes, parents, ancestors_of(parents), on_path > 0, top)

    def record(self, tokens: Integers) -> None:
        """How many tokens each tree of the last proposal yielded."""
        if self.controller and self._controlled:
            self.controller.record(tokens)

    def graph_shapes(self) -> list[TreeShape]:
        """What the graph of a whole round may draft, largest first."""
        if not self.controller:
            return [self.shape]
        size, branches, _, depth, _ = self.shape
        smaller = [TreeShape.best_first(size // 4, branches, depth)] if size // 4 > CHAIN_SIZES[0] else []
        chains = [TreeShape.best_first(nodes, 1, depth) for nodes in CHAIN_SIZES if nodes < size]
        return [self.shape, *smaller, *chains]

    def depths(self, drafters: list[Drafter], shape: TreeShape | None = None) -> int:
        """How many depths torch drafts in a round."""
        shape = shape or self.shape
        depths = min(shape.depth, max((drafter.depth for drafter in drafters), default=0))
        return min(depths, shape.size.bit_length() + 1) if self._caps_depth else depths

    def _draft(self, key: Hashable, batch: DraftBatch, max_depths: Integers, drafters: list[Drafter]) -> Outputs:
        """Run `grow` on the device, in a graph where that is possible."""
        grow = functools.partial(self._grow_from_arrays, drafters)
        sequences = len(max_depths)
        columns = int(batch.lengths.max()) + self.lookahead
        is_capturable = self.examples is None and all(drafter.capturable for drafter in drafters)
        graphs = self.graphs if is_capturable else None
        numbers = np.stack([batch.indices, batch.lengths, max_depths], axis=1)
        if not graphs:
            arrays = (batch.block_tables[:, : blocks_for(columns)], numbers)
            return run_eagerly(grow, [*map(torch.from_numpy, arrays)], self.device)
        # The batch is padded with copies of the last sequence, which write what that one writes.
        rows = repeat_last(sequences, bucket(sequences))
        blocks = repeat_last(batch.block_tables.shape[1], blocks_for(span_bucket(columns)))
        arrays = (batch.block_tables[np.ix_(rows, blocks)], numbers[rows])
        return tuple(part[:sequences] for part in graphs.run(key, grow, [*map(torch.from_numpy, arrays)]))

    def _grow_from_arrays(self, drafters: list[Drafter], block_tables: Tensor, numbers: Tensor) -> Outputs:
        indices, lengths, max_depths = numbers.split(1, dim=1)
        return self.grow(drafters, self.shape, DraftInputs(indices, block_tables, lengths, self.history), max_depths)

    def grow(
        self, drafters: list[Drafter], shape: TreeShape, inputs: DraftInputs, max_depths: Tensor
    ) -> DraftTree[Tensor]:
        """The trees, on the device. It reads no tensor's value, as waiting for a depth costs more than computing it."""
        builder = TreeBuilder(inputs.tokens_at(inputs.lengths), max_depths, shape, self._fixed, self.scorer)
        for drafter in drafters:
            drafter.begin(inputs)
        if self.recycled:
            self.recycled.begin(inputs)
        for depth in range(self.depths(drafters, shape)):
            if depth:
                builder.advance()
            reaching = [drafter for drafter in drafters if drafter.depth > depth]
            offers = {drafter.name: drafter.expand(builder.frontier, shape.offered) for drafter in reaching}
            builder.add(offers | self.recycled.expand(builder.frontier) if self.recycled else offers)
        trees = builder.finish()
        if self.examples:
            self.examples.evidence = builder.evidence(self._most_candidates)
        return trees

    @property
    def _most_candidates(self) -> int:
        return NETWORKS * self.shape.offered + MAX_MATCHES + 3 * REMEMBERED_TOKENS

    def sample_chains(
        self, batch: DraftBatch, roots: Tensor, max_depths: Tensor, temperatures: Tensor, keys: Tensor
    ) -> Proposal:
        """Chains that the draft model draws from its own distribution, as rejection sampling requires.

        They do not adapt, so that a seed gives the same text under any load. `keys` `[depths, sequences, 2]` are
        their noise, and the other tensors are `[sequences, 1]`. A temperature of 0 takes the likeliest tokens.
        """
        (drafter,) = self.drafters
        assert isinstance(drafter, ModelDrafter)
        drafter.prepare(batch)
        drafter.begin(DraftInputs.of(batch, self.history, self.device))
        self._controlled = False
        tokens = [roots]
        distributions = []
        for depth, its_keys in enumerate(keys):
            frontier = Frontier(depth, tokens[-1].clamp(min=0), torch.zeros_like(roots), np.ones_like(batch.indices))
            distribution = drafter.distributions(frontier, temperatures.where(temperatures > 0, 1))
            ids = torch.arange(distribution.shape[1], device=self.device).expand_as(distribution)
            token = draw(distribution, ids, its_keys).where(temperatures[:, 0] > 0, argmax(distribution))[:, None]
            is_drafted = (max_depths > depth) & distribution.any(1, keepdim=True)
            tokens.append(token.where(is_drafted, PADDING))
            distributions.append(distribution * is_drafted)
        chains = chains_of(torch.cat(tokens, dim=1).cpu().numpy(), drafter.name)
        leaves = torch.zeros_like(distributions[0])
        return Proposal(cut_trees(chains, chains.scores.sum(1)), torch.stack([*distributions, leaves], dim=1))


def _fixed_paths(tree: TreeConfig, size: int, drafters: list[Drafter]) -> set[RankPath] | None:
    """The rank paths of a fixed tree, the root's included. None for a best-first tree."""
    if tree.paths:
        return {(), *map(tuple, tree.paths)}
    if tree.kind != "fixed":
        return None
    reaches = [drafter.depth for drafter in drafters if not drafter.free]
    return standard_paths(size, tree.depth or max(reaches, default=DEFAULT_FIXED_DEPTH))
