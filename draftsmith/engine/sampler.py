"""The path that the target accepts in each tree, found by the host, which can ask grammars and logits processors."""

import functools

import numpy as np
import torch
from torch import Tensor

from draftsmith.engine.sequence import FAILED, Sequence
from draftsmith.engine.tree_sampler import REJECTION_STREAM, SamplingTensors, TreeSampler, candidates_of, noise_of
from draftsmith.errors import UserError
from draftsmith.ops.batch import Flags, Integers, ancestors_of
from draftsmith.ops.sampling import argmax
from draftsmith.spec.accept import accepted_nodes
from draftsmith.spec.drafters.base import History
from draftsmith.spec.proposer import Proposal
from draftsmith.spec.tree import PADDING
from draftsmith.transfers import send

#: The choice at a node that has not been sampled at.
UNCHOSEN = -2


class Sampler:
    """Serves one pass. Below, a row is a node, and is named by its sequence in `owners` and its number in `nodes`."""

    def __init__(
        self, sequences: list[Sequence], proposal: Proposal, rule: str, history: History, block_tables: Integers
    ) -> None:
        self.sequences = sequences
        self.trees = proposal.trees
        self.draft_distributions = proposal.distributions
        self.rule = rule
        self.history = history
        self.block_tables = block_tables[: len(sequences)]
        self.needs_scores = [sequence.needs_scores for sequence in sequences]
        self.owners, self.nodes = np.nonzero(self.trees.tokens != PADDING)
        self._tree_sampler: TreeSampler | None = None

    def verify(self, logits: Tensor) -> tuple[Integers, Flags]:
        """For each row of `logits`: the target's choice there, and whether its node is accepted."""
        owners, nodes = self.owners, self.nodes
        needs_host = any([sequence.sampling.needs_host for sequence in self.sequences])  # noqa: C419
        if len(nodes) == len(self.sequences) and not needs_host:
            return self._choose(logits, owners, nodes), nodes == 0
        tokens = self.trees.tokens[owners, nodes]
        parents = np.arange(len(nodes)) - nodes + np.maximum(self.trees.parents[owners, nodes], 0)
        accept = functools.partial(accepted_nodes, tokens, parents, is_root=nodes == 0, max_depth=int(nodes.max()))
        if not needs_host and not (logits.is_cpu and any(self.needs_scores)):
            choices = self._choose(logits, owners, nodes)
            return choices, accept(choices)

        # Depth by depth, only at accepted nodes. That spares a CPU work, and processors may keep state.
        choices = np.full(len(nodes), UNCHOSEN)
        while True:
            accepted = accept(choices)
            tips = np.flatnonzero(accepted & (choices == UNCHOSEN))
            # Nothing follows a stop token, and a processor may refuse to go on after one.
            tips = tips[[not nodes[tip] or tokens[tip] not in self.sequences[owners[tip]].stop.tokens for tip in tips]]
            if not len(tips):
                return choices, accepted
            failed = self._mask(logits, tips)
            choices[tips] = self._choose(logits.index_select(0, send(tips, logits.device)), owners[tips], nodes[tips])
            choices[failed] = FAILED

    def _mask(self, logits: Tensor, rows: Integers) -> list[int]:
        """Apply grammars in place, so that teachers and log-probabilities show them too. Returns the rows that fail."""
        failed = []
        for row, owner, node in zip(rows, self.owners[rows], self.nodes[rows], strict=True):
            sequence = self.sequences[owner]
            if grammar := sequence.sampling.grammar:
                drafts = self.trees.tokens[owner, self._paths[owner, node]].tolist()
                try:
                    grammar.mask(logits[row], sequence.tokens, drafts)
                except UserError as error:
                    sequence.error = error
                    failed.append(row)
        return failed

    def _choose(self, logits: Tensor, owners: Integers, nodes: Integers) -> Integers:
        """`[rows]`, by one transfer to the host."""
        choices = argmax(logits)
        special = np.flatnonzero(np.array(self.needs_scores)[owners])
        if not len(special):
            return choices.cpu().numpy()
        owners, nodes = owners[special], nodes[special]
        rows, *places = send(np.stack([special, owners, nodes]), logits.device)
        sampler = self._tree_sampler = self._tree_sampler or self._new_tree_sampler(logits)
        scores = sampler.adjusted(logits.index_select(0, rows), *places)
        failed = self._apply_processors(scores, owners, nodes)
        chosen = sampler.sample(scores, *places)
        for row in failed:
            chosen[row] = FAILED
        return choices.index_copy(0, rows, chosen).cpu().numpy()

    def _new_tree_sampler(self, logits: Tensor) -> TreeSampler:
        sequences, device, vocabulary = self.sequences, logits.device, logits.shape[1]
        tokens, parents = send(np.stack(self.trees[:2]), device)
        roots = send(np.array([[len(sequence.tokens) - 1] for sequence in sequences]), device)
        tensors = SamplingTensors.of(sequences, tokens.shape[1], vocabulary, device)
        tensors = tensors.with_counts(sequences, self.history, self.block_tables, roots, vocabulary)
        candidates = candidates_of(sequences, vocabulary)
        sampler = TreeSampler(tensors, candidates, self.rule, tokens, parents, ancestors_of(parents), roots)
        if self.draft_distributions is not None:
            noise = noise_of(sequences, tokens.shape[1], REJECTION_STREAM)
            sampler.drawn_from = (self.draft_distributions, send(noise, device))
        return sampler

    @functools.cached_property
    def _paths(self) -> Flags:
        """`[sequences, nodes, nodes]`: the drafts that lead to each node. The root is none."""
        paths = ancestors_of(torch.from_numpy(self.trees.parents)).numpy().copy()
        paths[:, :, 0] = False
        return paths

    def _apply_processors(self, scores: Tensor, owners: Integers, nodes: Integers) -> list[int]:
        """Returns the rows whose processors raised."""
        failed = []
        for row, owner in enumerate(owners.tolist()):
            sequence = self.sequences[owner]
            if not sequence.sampling.processors:
                continue
            drafts = self.trees.tokens[owner, self._paths[owner, nodes[row]]]
            input_ids = send(np.append(sequence.tokens, drafts)[None], scores.device)
            try:
                for processor in sequence.sampling.processors:
                    scores[row] = processor(input_ids, scores[row, None])[0]
            except Exception as error:  # One request's processors must not end the others.
                sequence.error = error
                failed.append(row)
        return failed
