"""The target's choice of token at the nodes of a batch of trees, and the path that it accepts in each."""

import functools

import numpy as np
import torch
from torch import Tensor

from draftsmith.engine.sequence import FAILED, Sequence
from draftsmith.errors import UserError
from draftsmith.ops.batch import Flags, Integers, ancestors_of
from draftsmith.ops.sampling import argmax, draw, noise_keys, topk_logprobs, truncated_softmax, uniform
from draftsmith.spec.accept import accepted_nodes, rejection_distribution, typical_distribution
from draftsmith.spec.drafters.base import History
from draftsmith.spec.proposer import Proposal
from draftsmith.spec.tree import PADDING
from draftsmith.transfers import send

#: The choice at a node that has not been sampled at.
UNCHOSEN = -2
#: Top-k looks at this many more tokens, as it keeps those that tie with the k-th.
TIES = 32
# The independent streams of noise at one position.
TARGET_STREAM, DRAFT_STREAM, REJECTION_STREAM = range(3)


def noise_of(sequences: list[Sequence], owners: Integers, depths: Integers, stream: int) -> np.ndarray:
    """The keys for the tokens that follow nodes at `depths` in the trees of `sequences[owners]`."""
    seeds = np.array([sequence.sampling.seed % 2**64 for sequence in sequences], dtype=np.uint64)
    lengths = np.array([len(sequence.tokens) for sequence in sequences])
    return noise_keys(seeds[owners], lengths[owners] + depths, stream)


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
        self.block_tables = block_tables
        self.needs_scores = [not one.sampling.is_argmax or len(one.tokens) < one.stop.min_length for one in sequences]
        self.owners, self.nodes = np.nonzero(self.trees.tokens != PADDING)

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
        rows = send(special, logits.device)
        scores = logits.index_select(0, rows).float()
        self._add_biases(scores, owners, nodes)
        if any([self.sequences[owner].sampling.penalises for owner in owners.tolist()]):  # noqa: C419
            scores = self._penalised(scores, owners, nodes)
        failed = self._apply_processors(scores, owners, nodes)
        chosen = self._sample(scores, owners, nodes)
        for row in failed:
            chosen[row] = FAILED
        return choices.index_copy(0, rows, chosen).cpu().numpy()

    @functools.cached_property
    def _paths(self) -> Flags:
        """`[sequences, nodes, nodes]`: the drafts that lead to each node. The root is none."""
        paths = ancestors_of(torch.from_numpy(self.trees.parents)).numpy().copy()
        paths[:, :, 0] = False
        return paths

    def _add_biases(self, scores: Tensor, owners: Integers, nodes: Integers) -> None:
        """Add each sequence's logit bias, and hold its stop tokens back while it is too short."""
        entries = []
        for row, (owner, depth) in enumerate(zip(owners.tolist(), self._paths[owners, nodes].sum(1), strict=True)):
            sequence = self.sequences[owner]
            if sequence.sampling.bias:
                entries.append((row, *sequence.sampling.bias))
            if len(sequence.tokens) + depth < sequence.stop.min_length:
                held_back = np.fromiter(sequence.stop.tokens, np.int64)
                entries.append((row, held_back, np.full(len(held_back), -np.inf)))
        if entries:
            rows, ids, biases = zip(*entries, strict=True)
            tokens = np.concatenate(ids)
            known = tokens < scores.shape[1]
            places = np.repeat(rows, [len(its_ids) for its_ids in ids]) * scores.shape[1] + tokens
            values = np.concatenate(biases, dtype=np.float32)
            scores.view(-1).index_add_(0, send(places[known], scores.device), send(values[known], scores.device))

    def _penalised(self, scores: Tensor, owners: Integers, nodes: Integers) -> Tensor:
        """The repetition penalty counts the prompt too. OpenAI's presence and frequency penalties count the answer."""
        device = scores.device
        sequences = [self.sequences[owner] for owner in owners.tolist()]
        bounds = send(np.array([(one.prompt_length, len(one.tokens)) for one in sequences]), device)
        penalties = [
            (one.sampling.repetition_penalty, one.sampling.presence_penalty, one.sampling.frequency_penalty)
            for one in sequences
        ]
        repetition, presence, frequency = send(np.array(penalties, dtype=np.float32), device).split(1, dim=1)

        committed = self.history.read_blocks("tokens", send(self.block_tables[owners], device))  # [rows, columns]
        columns = torch.arange(committed.shape[1], device=device)
        on_path = send(self._paths[owners, nodes], device)
        text = torch.cat([committed, send(self.trees.tokens[owners].clip(min=0), device)], dim=1)

        def counts_from(start: Tensor | int) -> Tensor:
            counted = torch.cat([(columns >= start) & (columns < bounds[:, 1:]), on_path], dim=1)
            return torch.zeros_like(scores).scatter_add_(1, text, counted.float())

        repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
        scores = repeated.where(counts_from(0) > 0, scores)
        in_answer = counts_from(bounds[:, :1])
        return scores - (presence + frequency * in_answer) * (in_answer > 0)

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

    def _sample(self, scores: Tensor, owners: Integers, nodes: Integers) -> Tensor:
        device = scores.device
        vocabulary = scores.shape[1]
        samplings = [self.sequences[owner].sampling for owner in owners.tolist()]
        rows = [(one.temperature, min(one.top_k or vocabulary, vocabulary), one.top_p, one.min_p) for one in samplings]
        settings = np.array(rows, dtype=np.float32)
        sampled = settings[settings[:, 0] > 0]
        if not len(sampled):
            return argmax(scores)
        temperature, top_k, top_p, min_p = send(settings, device).split(1, dim=1)

        greedy = argmax(scores) if len(sampled) < len(settings) else None
        truncates = (sampled[:, 1:] != (vocabulary, 1, 0)).any()
        if truncates:
            scores, ids = topk_logprobs(scores, int(sampled[:, 1].max()) + TIES)
        else:
            ids = torch.arange(vocabulary, device=device).expand_as(scores)
        # Without its maximum, a tiny temperature cannot make a score overflow.
        scores = (scores - scores.amax(1, keepdim=True)) / temperature.where(temperature > 0, 1)
        probabilities = truncated_softmax(scores, top_k, top_p, min_p) if truncates else scores.softmax(-1)

        depths = self._paths[owners, nodes].sum(1)
        keys = send(noise_of(self.sequences, owners, depths, TARGET_STREAM), device)
        drawn = draw(self._by_rule(probabilities, ids, owners, nodes), ids, keys)
        drawn = drawn.masked_fill(probabilities.sum(1).isnan(), FAILED)
        return drawn if greedy is None else drawn.where(temperature[:, 0] > 0, greedy)

    def _by_rule(self, probabilities: Tensor, ids: Tensor, owners: Integers, nodes: Integers) -> Tensor:
        """The distribution that `tree.rule` draws from."""
        if self.rule == "exact":
            return probabilities
        device = probabilities.device
        is_child = self.trees.parents[owners] == nodes[:, None]
        children = send(np.where(is_child, self.trees.tokens[owners], PADDING), device)  # [rows, nodes]
        if self.rule == "typical":
            return typical_distribution(probabilities, ids, children)
        if self.draft_distributions is None:
            return probabilities
        # A sequence that has just been prefilled comes after those with chains, and has only a leaf.
        chains, length, _ = self.draft_distributions.shape
        places = np.where(owners < chains, owners * length + nodes, length - 1)
        draft = self.draft_distributions.flatten(0, 1).index_select(0, send(places, device))
        keys = send(noise_of(self.sequences, owners, nodes, REJECTION_STREAM), device)
        child = children.amax(1, keepdim=True)
        return rejection_distribution(probabilities, ids, child, draft, uniform(keys, torch.zeros_like(child)))
