"""The trees of `builder.py`, from one call of the CPU kernel. `kernel/csrc/trees.h` is the other side.

A CPU reads values for free. So this one also stops at the depth that no longer repays its time, and needs no cap.
With a draft model, the other drafters guess ahead, and one pass of the model gains several depths where they are right.
"""

import ctypes

import numpy as np
import torch
from torch import Tensor

from draftsmith.kernel import binding
from draftsmith.ops.batch import Flags, Integers
from draftsmith.ops.cpu_cache import integers
from draftsmith.spec import scorer as scoring
from draftsmith.spec.builder import TreeShape
from draftsmith.spec.controller import Controller
from draftsmith.spec.drafters import lookup
from draftsmith.spec.drafters.base import DraftBatch, Drafter, DraftInputs, Frontier, History
from draftsmith.spec.drafters.head_cpu import KernelHead
from draftsmith.spec.drafters.model_cpu import KernelModel
from draftsmith.spec.drafters.recycled import RecycledLogits
from draftsmith.spec.tree import PADDING, DraftTree
from draftsmith.transfers import CPU


class CpuTreeBuilder:
    """The kernel does lookup, and runs a `KernelHead` and a `KernelModel`. It calls back for any other drafter."""

    def __init__(
        self,
        kernel: ctypes.CDLL,
        shape: TreeShape,
        history: History,
        sequences: int,
        scorer: scoring.Scorer,
        recycled: RecycledLogits | None,
    ) -> None:
        self.kernel = kernel
        self.history = history
        self.size = shape.size
        self.frontier = np.zeros((2, sequences, shape.width), dtype=np.int64)  # tokens and parents
        self.counts = np.zeros(sequences, dtype=np.int64)
        offers = (sequences, shape.width, shape.offered)
        self.offered: list[np.ndarray] = [np.zeros(offers, dtype=np.int64), np.zeros(offers, dtype=np.float32)]
        self.growth = binding.Growth(
            size=shape.size,
            branches=shape.branches,
            width=shape.width,
            depth=shape.depth,
            offered=shape.offered,
            fixed=None if shape.children is None else integers(shape.children),
            lookup=binding.Lookup(
                longest=lookup.LONGEST_MATCH,
                ngram=lookup.NGRAM_LENGTH,
                max_matches=lookup.MAX_MATCHES,
                length_factor=lookup.LENGTH_FACTOR,
                recency_factor=lookup.RECENCY_FACTOR,
            ),
            scorer=binding.Scorer(
                scorer.weights.data_ptr(),
                scoring.MATCH_POWER,
                scoring.SMALL_PROBABILITY,
                scoring.LEAST_REMAINDER,
                *map(binding.address, scorer.correction or ()),
            ),
            frontier_tokens=self.frontier[0].ctypes.data,
            frontier_parents=self.frontier[1].ctypes.data,
            frontier_counts=self.counts.ctypes.data,
            offered_tokens=self.offered[0].ctypes.data,
            offered_probabilities=self.offered[1].ctypes.data,
        )
        if recycled:
            memory = (recycled.nodes, recycled.tokens, recycled.probabilities)
            self.growth.recycled = binding.Recycled(*map(binding.address, memory), *recycled.tokens.shape[1:])

    def grow(
        self,
        batch: DraftBatch,
        max_depths: Integers,
        drafters: list[Drafter],
        controller: Controller | None,
        evidence: scoring.Evidence | None,
    ) -> DraftTree[np.ndarray]:
        """The drafters are prepared for the batch. A `controller` is charged for their time, and `evidence` filled."""
        sequences = len(max_depths)
        by_name = {drafter.name: drafter for drafter in drafters}
        networks = [by_name.get("head"), by_name.get("model")]
        model_share = controller.costs.model_share if controller and all(networks) else float(not networks[0])
        growth = self.growth
        growth.networks = (binding.Network * 2)(binding.Network(0, 1 - model_share), binding.Network(0, model_share))
        for drafter, network in zip(networks, growth.networks, strict=True):
            if drafter:
                self._begin(drafter, network, batch)

        errors: list[BaseException] = []

        def expand(network: int, depth: int) -> bool:
            try:
                self._expand(networks[network], depth, sequences)
            except BaseException as error:  # It cannot pass through the kernel.
                errors.append(error)
            return not errors

        tokens, parents, sources = nodes = np.zeros((3, sequences, self.size), dtype=np.int64)
        tokens[:] = PADDING
        scores = np.zeros(tokens.shape, dtype=np.float32)
        self._describe(batch)
        growth.max_depths = integers(max_depths)
        growth.lookup.depth = by_name["lookup"].depth if "lookup" in by_name else 0
        growth.budget = _describe_budget(controller) if controller else binding.Budget()
        if evidence:
            growth.examples = binding.Examples(*map(binding.address, evidence), evidence.tokens.shape[2])
        growth.nodes, growth.scores = nodes.ctypes.data, scores.ctypes.data
        self.kernel.draftsmith_grow(ctypes.byref(growth), binding.Expand(expand), torch.get_num_threads())
        if errors:
            raise errors.pop()
        return DraftTree(tokens, parents, scores, sources)

    def recycle(
        self, batch: DraftBatch, trees: DraftTree[np.ndarray], accepted: Flags, ids: Tensor, logprobs: Tensor
    ) -> None:
        """`RecycledLogits.remember`. The last three have a row for each node."""
        self._describe(batch)
        is_node = trees.tokens != PADDING
        nodes = map(integers, (is_node.sum(1), trees.tokens[is_node], trees.parents[is_node]))
        top = (ids.data_ptr(), logprobs.data_ptr(), ids.shape[1])
        self.kernel.draftsmith_recycle(ctypes.byref(self.growth), *nodes, accepted.tobytes(), *top)

    def _describe(self, batch: DraftBatch) -> None:
        growth = self.growth
        growth.sequences, growth.table_blocks = batch.block_tables.shape
        growth.indices, growth.block_tables, growth.lengths = map(integers, batch)
        growth.history = self.history.tensors["tokens"].data_ptr()

    def _begin(self, drafter: Drafter, network: binding.Network, batch: DraftBatch) -> None:
        network.depth = drafter.depth
        if isinstance(drafter, KernelHead | KernelModel):
            drafter.describe(network)
            return
        drafter.begin(DraftInputs.of(batch, self.history, CPU))

    def _expand(self, drafter: Drafter | None, depth: int, sequences: int) -> None:
        assert drafter
        counts = self.counts[:sequences].copy()
        width = int(counts.max())
        # Past a frontier's end lie nodes of earlier rounds.
        tokens, parents = torch.from_numpy(self.frontier[:, :sequences, :width] * (np.arange(width) < counts[:, None]))
        candidates = drafter.expand(Frontier(depth, tokens, parents, counts), self.growth.offered)
        for offers, values in zip(self.offered, (candidates.tokens, candidates.probabilities), strict=True):
            offers[:sequences] = 0
            offers[:sequences, :width, : values.shape[2]] = values[..., : offers.shape[2]].numpy()


def _describe_budget(controller: Controller) -> binding.Budget:
    budget = controller.budget
    return binding.Budget(
        marginal_costs=budget.marginal_costs.ctypes.data,
        nodes=len(budget.marginal_costs),
        draft_pass=budget.draft_pass,
        draft_row=budget.draft_row,
        step_scores=controller.step_scores.ctypes.data,
        steps=controller.steps.ctypes.data,
    )
