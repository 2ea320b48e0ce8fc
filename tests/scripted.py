"""Engines and drafters for tests."""

from unittest import mock

import numpy as np
import torch

from draftsmith.engine.engine import Engine
from draftsmith.engine.generation import Generation
from draftsmith.engine.limits import Limits
from draftsmith.engine.replay import draft_after
from draftsmith.engine.sequence import Sampling, Sequence, Stop
from draftsmith.kernel import binding
from draftsmith.ops.batch import blocks_for
from draftsmith.ops.kv_cache import CacheSize
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.base import Candidates, DraftBatch, Drafter, DraftInputs, Frontier, History
from draftsmith.spec.drafters.head_runtime import HeadRuntime
from draftsmith.spec.proposer import Proposer


def make_engine(target, proposer=None, capture=None, sequences=32, tokens=8192, **limits):
    proposer = proposer or Proposer([], TreeConfig(1))
    return Engine(target.backend, proposer, Limits(sequences, tokens, **limits), capture)


def greedy(prompt, count):
    return Sequence(prompt, Sampling(), Stop(len(prompt) + count))


def decode(target, proposer, sequence):
    """One generation, on an engine of its own."""
    return Generation("", [round_ for _, round_ in make_engine(target, proposer, sequences=1).run([sequence])])


def batch_of(owner, texts, features=None, layers=()):
    """Give a drafter or a proposer these texts, outside an engine. Each ends with its root."""
    blocks = blocks_for(max(map(len, texts)) + 128)
    tables = np.arange(len(texts) * blocks).reshape(len(texts), blocks)
    history = History(tables.size, layers)
    for index, text in enumerate(texts):
        slots = torch.arange(len(text)) + 32 * blocks * index
        history.write("tokens", slots, torch.tensor(text))
        if features is not None:
            history.write("features", slots[: len(features[index])], features[index])
    size = CacheSize(len(texts), tables.size, lookahead=128)
    if isinstance(owner, Proposer):
        owner.allocate(size, history, torch.device("cpu"))
        for index in range(len(texts) if owner.controller else 0):
            owner.controller.admit(index, alone=True)
    else:
        owner.allocate(size, history)
    return DraftBatch(np.arange(len(texts)), tables, np.array([len(text) - 1 for text in texts])), history


def assert_the_kernel_drafts_as_torch_does(head, target, document):
    """On a fixed tree, whose deeper nodes lie behind siblings, after a long run of new positions and a short one."""
    tree = TreeConfig(paths=[[0], [1], [2], [1, 0], [1, 1], [2, 0], [1, 1, 0], [2, 0, 0], [2, 0, 1]])
    in_kernel = HeadRuntime(head, target.frozen, exact=True).drafter()
    in_torch = ByHand(head, target, document).drafter
    features = document.signals.features[:, list(in_torch.taps)].float()
    for length in (6, len(document.tokens)):
        found, expected = (
            draft_after(Proposer([one], tree), document.tokens[:length], features) for one in (in_kernel, in_torch)
        )
        assert found.tokens.tolist() == expected.tokens.tolist()
        np.testing.assert_allclose(found.scores, expected.scores, rtol=2e-3)


class ByHand:
    """A head in torch on one document, whose tree the test grows. The document has the features of all layers."""

    def __init__(self, head, target, document):
        with mock.patch.object(binding, "library", lambda: None):
            self.drafter = HeadRuntime(head, target.frozen, exact=True).drafter()
        self.tokens = document.tokens
        features = document.signals.features.float()
        self.batch, self.history = batch_of(self.drafter, [self.tokens], [features], tuple(range(features.shape[1])))

    def begin(self, row, count):
        """The probabilities by token after the root, which follows position `row`."""
        batch = self.batch._replace(lengths=np.array([row + 1]))
        self.drafter.prepare(batch)
        tables = torch.from_numpy(batch.block_tables)
        self.drafter.begin(DraftInputs(None, tables, torch.tensor([[row + 1]]), self.history))
        self.depth = -1
        return self.expand([self.tokens[row + 1]], [0], count)

    def expand(self, tokens, parents, count):
        """The same after the last of these nodes."""
        self.depth += 1
        frontier = Frontier(self.depth, torch.tensor([tokens]), torch.tensor([parents]), np.array([len(tokens)]))
        candidates, probabilities, _ = self.drafter.expand(frontier, count)
        return dict(zip(candidates[0, -1].tolist(), probabilities[0, -1].tolist(), strict=True))


class Oracle(Drafter):
    """Knows the text, and puts its next token at `rank` among wrong ones. With no rank it is always wrong."""

    name = "head"
    depth = 64

    def __init__(self, text, rank=0):
        self.text = torch.tensor(text)
        self.rank = rank

    def begin(self, inputs):
        self.lengths = inputs.lengths

    def expand(self, frontier, count):
        right = self.text[(self.lengths + 1 + frontier.depth).clamp(max=len(self.text) - 1)]
        tokens = (right + torch.tensor([1, 2, 3])) % 256
        if self.rank is not None:
            tokens[:, self.rank] = right[:, 0]
        tokens = tokens[:, None].expand(-1, frontier.tokens.shape[1], -1)
        probabilities = torch.tensor((0.4, 0.31, 0.29) if self.rank else (0.99, 0.002, 0.001))
        return Candidates(tokens[..., :count], probabilities.expand(tokens.shape)[..., :count])


class Steady(Drafter):
    """Offers the tokens 1, 2 and so on with the same probabilities at every node, and counts how often it is asked."""

    name = "head"
    depth = 64

    def __init__(self, probabilities):
        """They may differ by sequence, as `[sequences, candidates]`."""
        self.probabilities = torch.tensor(probabilities).view(-1, 1, np.shape(probabilities)[-1])
        self.calls = 0

    def expand(self, frontier, count):
        self.calls += 1
        probabilities = self.probabilities.expand(*frontier.tokens.shape, -1)
        return Candidates(torch.arange(1, probabilities.shape[2] + 1).expand_as(probabilities), probabilities)
