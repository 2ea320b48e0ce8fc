"""Biases, penalties and sampling at the nodes of trees. It reads no tensor's value, so a CUDA graph can hold it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftsmith.engine.sequence import FAILED, Sequence
from draftsmith.ops.batch import Integers
from draftsmith.ops.graphs import bucket
from draftsmith.ops.sampling import argmax, draw, noise_keys, topk_logprobs, truncated_softmax, uniform
from draftsmith.spec.accept import rejection_distribution, typical_distribution
from draftsmith.spec.drafters.base import History
from draftsmith.spec.tree import PADDING
from draftsmith.transfers import send

#: Top-k looks at this many more tokens, as it keeps those that tie with the k-th.
TIES = 32
# The independent streams of noise at one position.
TARGET_STREAM, DRAFT_STREAM, REJECTION_STREAM = range(3)
#: Beyond any length.
FOREVER = 2**62
#: Tables of biases are a multiple of this wide, so that few graphs are needed.
BIAS_STEP = 64


def noise_of(sequences: list[Sequence], depths: int, stream: int) -> np.ndarray:
    """`[sequences, depths, 2]`: the keys for each sequence's next tokens."""
    seeds = np.array([sequence.sampling.seed % 2**64 for sequence in sequences], dtype=np.uint64)
    positions = np.array([len(sequence.tokens) for sequence in sequences])[:, None] + np.arange(depths)
    return noise_keys(seeds.repeat(depths), positions.ravel(), stream).reshape(-1, depths, 2)


def candidates_of(sequences: list[Sequence], vocabulary: int) -> int | None:
    """How many of the likeliest tokens sampling must sort. None if nothing is truncated."""
    filters = [(one.top_k, one.top_p, one.min_p) for one in (its.sampling for its in sequences) if one.temperature]
    if all(not 0 < top_k < vocabulary and (top_p, min_p) == (1, 0) for top_k, top_p, min_p in filters):
        return None
    return min(vocabulary, bucket(max(top_k or vocabulary for top_k, _, _ in filters) + TIES))


class SamplingTensors(NamedTuple):
    """The `Sampling` of a batch, by sequence. A part that no sequence needs is None."""

    #: `[sequences, 7]`: the temperature, top-k, top-p and min-p, and the three penalties.
    settings: Tensor
    #: `[sequences, 1]`: the length at which `noise` starts.
    lengths: Tensor
    noise: Tensor | None  # [sequences, positions, 2]
    #: `[sequences, 2, count]`: tokens that are biased, each until the sequence has some length.
    biased: Tensor | None
    biases: Tensor | None  # [sequences, count]
    #: `[sequences, 2, vocabulary]`: how often each token is in the whole text, and in the answer.
    counts: Tensor | None = None

    @classmethod
    def of(cls, sequences: list[Sequence], depths: int, vocabulary: int, device: torch.device) -> "SamplingTensors":
        """For their next `depths` tokens. It has no `counts` yet."""
        samplings = [sequence.sampling for sequence in sequences]
        filters = [
            (one.temperature, min(one.top_k or vocabulary, vocabulary), one.top_p, one.min_p) for one in samplings
        ]
        penalties = [(one.repetition_penalty, one.presence_penalty, one.frequency_penalty) for one in samplings]
        settings = np.concatenate([filters, penalties], axis=1, dtype=np.float32)
        lengths = np.array([len(sequence.tokens) for sequence in sequences])[:, None]
        noise = noise_of(sequences, depths, TARGET_STREAM) if settings[:, 0].any() else None
        arrays = (settings, lengths, noise, *_bias_tables(sequences, vocabulary))
        return cls(*(array if array is None else send(array, device) for array in arrays))  # type: ignore[arg-type]

    def with_counts(
        self, sequences: list[Sequence], history: History, block_tables: Integers, roots: Tensor, vocabulary: int
    ) -> "SamplingTensors":
        """The texts end at the columns `roots` `[sequences, 1]`, which only the device may know yet."""
        if not any([sequence.sampling.penalises for sequence in sequences]):  # noqa: C419
            return self
        device = roots.device
        text = history.read_blocks("tokens", send(block_tables, device))[:, None]  # [sequences, 1, columns]
        columns = torch.arange(text.shape[2], device=device)
        starts = send(np.array([[[0], [sequence.prompt_length]] for sequence in sequences]), device)
        counted = (columns >= starts) & (columns <= roots[..., None])  # [sequences, 2, columns]
        counts = torch.zeros(len(text), 2, vocabulary, device=device)
        return self._replace(counts=counts.scatter_add_(2, text.expand_as(counted), counted.float()))


def _bias_tables(sequences: list[Sequence], vocabulary: int) -> tuple[Integers | None, np.ndarray | None]:
    """Each sequence's logit bias, and its stop tokens, which are held back while it is too short."""
    entries: dict[int, list[tuple[int, int, float]]] = {}
    for row, sequence in enumerate(sequences):
        bias, stop = sequence.sampling.bias, sequence.stop
        if bias:
            entries[row] = [(token, FOREVER, value) for token, value in zip(*bias, strict=True)]
        if len(sequence.tokens) < stop.min_length:
            entries[row] = entries.get(row, []) + [(token, stop.min_length, -np.inf) for token in stop.tokens]
    if not entries:
        return None, None
    count = bucket(max(1, *map(len, entries.values())), BIAS_STEP)
    biased = np.zeros((len(sequences), 2, count), dtype=np.int64)
    biases = np.zeros((len(sequences), count), dtype=np.float32)
    for row, its_entries in entries.items():
        for column, (token, until, value) in enumerate(its_entries):
            if token < vocabulary:
                biased[row, :, column], biases[row, column] = (token, until), value
    return biased, biases


class TreeSampler:
    """A row of scores is a node, and is named by its sequence in `owners` and its number in `nodes`."""

    def __init__(
        self,
        tensors: SamplingTensors,
        candidates: int | None,
        rule: str,
        tokens: Tensor,
        parents: Tensor,
        ancestors: Tensor,
        roots: Tensor,
    ) -> None:
        """The trees are `[sequences, nodes]`, and stand at the columns `roots` `[sequences, 1]`."""
        self.tensors = tensors
        self.candidates = candidates
        self.rule = rule
        self.tokens = tokens
        self.parents = parents
        self.ancestors = ancestors
        #: `[sequences, nodes]`: the length of the text that ends with each node.
        self.lengths = roots + self.ancestors.sum(2)
        #: For rejection sampling: what each node's child was drawn from, and the noise that accepts it.
        self.drawn_from: tuple[Tensor, Tensor] | None = None

    def adjusted(self, logits: Tensor, owners: Tensor, nodes: Tensor) -> Tensor:
        """The scores in float32, after biases and penalties."""
        settings, _, _, biased, biases, counts = self.tensors
        scores = logits.float()
        if biased is not None and biases is not None:
            tokens, until = biased[owners].unbind(1)
            scores = scores.scatter_add(1, tokens, biases[owners].where(self.lengths[owners, nodes, None] < until, 0))
        if counts is None:
            return scores
        # The repetition penalty counts the prompt too. OpenAI's presence and frequency penalties count the answer.
        repetition, presence, frequency = settings[owners, 4:].split(1, dim=1)
        drafts, on_path = self.tokens[owners, 1:].clamp(min=0), self.ancestors[owners, nodes, 1:].float()
        in_text, in_answer = (part.scatter_add(1, drafts, on_path) for part in counts[owners].unbind(1))
        scores = torch.where(scores < 0, scores * repetition, scores / repetition).where(in_text > 0, scores)
        return scores - (presence + frequency * in_answer) * (in_answer > 0)

    def sample(self, scores: Tensor, owners: Tensor, nodes: Tensor) -> Tensor:
        """`[rows]`: a token, or `FAILED`."""
        settings, first_lengths, noise, *_ = self.tensors
        greedy = argmax(scores)
        if noise is None:
            return greedy
        temperature, top_k, top_p, min_p = settings[owners, :4].split(1, dim=1)
        if self.candidates:
            scores, ids = topk_logprobs(scores, self.candidates)
        else:
            ids = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        # Without its maximum, a tiny temperature cannot make a score overflow.
        scores = (scores - scores.amax(1, keepdim=True)) / temperature.where(temperature > 0, 1)
        probabilities = truncated_softmax(scores, top_k, top_p, min_p) if self.candidates else scores.softmax(-1)

        keys = noise[owners, (self.lengths - first_lengths)[owners, nodes]]
        drawn = draw(self._by_rule(probabilities, ids, owners, nodes), ids, keys)
        return drawn.masked_fill(probabilities.sum(1).isnan(), FAILED).where(temperature[:, 0] > 0, greedy)

    def _by_rule(self, probabilities: Tensor, ids: Tensor, owners: Tensor, nodes: Tensor) -> Tensor:
        """The distribution that `tree.rule` draws from."""
        if self.rule != "typical" and self.drawn_from is None:
            return probabilities
        children = self.tokens[owners].where(self.parents[owners] == nodes[:, None], PADDING)  # [rows, nodes]
        if self.drawn_from is None:
            return typical_distribution(probabilities, ids, children)
        # A sequence that has just been prefilled comes after those with chains, and has only a leaf.
        distributions, noise = self.drawn_from
        chains, length, _ = distributions.shape
        draft = distributions.flatten(0, 1)[torch.where(owners < chains, owners * length + nodes, length - 1)]
        child = children.amax(1, keepdim=True)
        chance = uniform(noise[owners, nodes], torch.zeros_like(child))
        return rejection_distribution(probabilities, ids, child, draft, chance)
