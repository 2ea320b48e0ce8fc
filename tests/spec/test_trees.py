"""The trees of a batch against those that plain Python grows, and their size under measured costs."""

import functools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_trees import grow, look_up, recycle
from scripted import Steady, batch_of

from draftsmith.spec.accept import accepted_nodes
from draftsmith.spec.budget import NodeBudget
from draftsmith.spec.builder import standard_paths
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.controller import Backoff
from draftsmith.spec.costs import BatchCosts, Costs
from draftsmith.spec.drafters.base import Candidates, Drafter
from draftsmith.spec.drafters.lookup import LookupDrafter
from draftsmith.spec.proposer import Proposer
from draftsmith.spec.scorer import HIDDEN, INPUTS, OFFERS, Correction
from draftsmith.spec.tree import PADDING, SOURCES, DraftTree

ALPHABET = 5


class RandomTable(Drafter):
    """Random probabilities for each last token and depth."""

    depth = 6

    def __init__(self, name, seed):
        self.name = name
        self.table = (2 * torch.randn(self.depth, ALPHABET, ALPHABET, generator=torch.manual_seed(seed))).softmax(-1)

    def expand(self, frontier, count):
        probabilities, tokens = self.table[frontier.depth, frontier.tokens].topk(min(count, ALPHABET))
        return Candidates(tokens, probabilities)

    def by_hand(self, count, committed, text):
        probabilities, tokens = self.table[len(text) - len(committed), text[-1]].topk(min(count, ALPHABET))
        return 1, dict(zip(tokens.tolist(), probabilities.tolist(), strict=True))


def nodes_of(trees, index):
    """By their paths: each node's score and source."""
    paths = []
    nodes = {}
    for token, parent, score, source in zip(*(part[index].tolist() for part in trees), strict=True):
        paths.append((*paths[parent], token) if parent >= 0 else ())
        if token != PADDING:
            nodes[paths[-1]] = (pytest.approx(score, rel=1e-4), SOURCES[source])
    return nodes


def random_correction(seed):
    shapes = [(INPUTS, HIDDEN), (HIDDEN,), (HIDDEN,), (1,)]
    generator = torch.Generator().manual_seed(seed)
    return Correction(*(0.3 * torch.randn(shape, generator=generator) for shape in shapes))


def verify_random_trees(proposer, batch, texts, rng):
    """Show the proposer some earlier rounds. Returns for each text what `recycle` takes."""
    verified = [[] for _ in texts]
    for _ in range(rng.choice([0, 1, 3])):
        sizes = [rng.choice([1, 5, 30, 70]) for _ in texts]
        tokens, parents = np.full((2, len(texts), max(sizes)), PADDING)
        lengths = np.array([max(1, len(text) - rng.randint(2, 4)) for text in texts])
        logits = 2 * torch.randn(sum(sizes), ALPHABET, generator=torch.manual_seed(rng.randrange(2**32)))
        probabilities = iter(logits.softmax(1).tolist())
        accepted = []
        for index, (text, size) in enumerate(zip(texts, sizes, strict=True)):
            tokens[index, :size] = [text[lengths[index]], *rng.choices(range(ALPHABET), k=size - 1)]
            parents[index, 1:size] = [rng.randrange(node) for node in range(1, size)]
            paths = [[]]
            for node in range(1, size):
                paths.append([*paths[parents[index, node]], node])
            last = paths[rng.randrange(size)]
            accepted += [not node or node in last for node in range(size)]
            start = text[: lengths[index] + 1]
            nodes = [([*start, *tokens[index, path]], dict(enumerate(next(probabilities)))) for path in paths]
            order = sorted(range(size), key=lambda node, last=last: (not node or node in last, -node))
            verified[index] += [nodes[node] for node in order]
        trees = DraftTree(tokens, parents, tokens, tokens)
        proposer.observe(batch._replace(lengths=lengths), trees, np.array(accepted), logits)
    return verified


@pytest.mark.parametrize("in_kernel", [True, False])
@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**32),
    size=st.integers(2, 40),
    kind=st.sampled_from(["dynamic", "dynamic", "chain", "fixed"]),
    names=st.sampled_from([["head"], ["lookup"], ["head", "lookup"], ["head", "model", "lookup"]]),
    is_fitted=st.booleans(),
)
def test_a_batch_of_trees_equals_the_reference(in_kernel, seed, size, kind, names, is_fitted):
    rng = random.Random(seed)
    texts = [rng.choices(range(ALPHABET), k=rng.choice([2, 9, 31, 70, 150])) for _ in range(3)]
    max_depths = [rng.choice([0, 1, 3, 6, 6]) for _ in texts]
    networks = [RandomTable(name, seed + len(name)) for name in names if name != "lookup"]
    limit = rng.choice([6, None]) if kind == "dynamic" else 6
    lookups = [LookupDrafter(torch.device("cpu"))] * ("lookup" in names)
    correction = random_correction(seed) if is_fitted else None
    proposer = Proposer(networks + lookups, TreeConfig(size, kind, depth=limit), recycles=True, correction=correction)
    batch, _ = batch_of(proposer, texts)
    if not in_kernel:
        proposer.cpu_builder = None
    verified = verify_random_trees(proposer, batch, texts, rng)
    trees = proposer.propose(batch, np.array(max_depths)).trees
    if not in_kernel and not limit:
        max_depths = [min(depth, size.bit_length() + 1) for depth in max_depths]
    paths = standard_paths(size, 6) if kind == "fixed" else None

    for index, (text, depth) in enumerate(zip(texts, max_depths, strict=True)):
        drafters = {network.name: functools.partial(network.by_hand, ALPHABET, text) for network in networks}
        if lookups:
            drafters["lookup"] = functools.partial(look_up, text)
            drafters |= {offer: functools.partial(recycle, verified[index], offer) for offer in list(OFFERS)[3:]}
        expected = grow(text, drafters, size, proposer.shape.branches, depth, paths, in_kernel, correction)
        found = nodes_of(trees, index)
        # Lookup alone often gives two nodes one score, and either may be the last to get in.
        scores = [node.score for node in expected]
        assert [score for score, _ in found.values()] == scores
        untied = [node for node in expected if node.score > 1.001 * scores[-1]]
        assert all(found[node.path] == (node.score, node.source) for node in untied)


def test_lookup_follows_the_longest_match():
    proposer = Proposer([LookupDrafter(torch.device("cpu"))], TreeConfig(3, "chain"))
    batch, _ = batch_of(proposer, [[1, 2, 3, 4, 9, 3, 5, 1, 2, 3], [1, 2, 7, 3]])
    assert proposer.propose(batch, np.array([5, 5])).trees.tokens.tolist() == [[3, 4, 9], [3, PADDING, PADDING]]


@given(st.data(), st.integers(1, 40))
def test_the_accepted_nodes_are_those_that_a_walk_reaches(data, size):
    rng = random.Random(data.draw(st.integers(0, 2**32)))
    parents = [-1, *(rng.choice([node - 1, rng.randrange(node)]) for node in range(1, size))]
    tokens = [parents[:node].count(parent) for node, parent in enumerate(parents)]  # Siblings differ.
    choices = [rng.choice([0, 0, 0, 0, 1]) for _ in parents]
    path = [0]
    while children := [n for n in range(size) if parents[n] == path[-1] and tokens[n] == choices[path[-1]]]:
        path += children
    for kind in (np.array, torch.tensor):
        accepted = accepted_nodes(kind(tokens), kind(parents).clip(0), kind(choices), kind(parents) < 0, size - 1)
        assert np.flatnonzero(np.array(accepted.tolist())).tolist() == path


def drafts_in(proposer, sequences):
    trees = proposer.propose(batch_of(proposer, [[0, 0]] * sequences)[0], np.full(sequences, 20)).trees
    return ((trees.tokens != PADDING).sum(1) - 1).tolist()


def drafts_under_load(probabilities, pads_trees=False):
    """On a machine where 16 rows cost what one does, and each further row a sixteenth of that."""
    costs = Costs([1, 16, 64], [1.0, 1.0, 4.0], level=0.0, nodes=5)
    drafter = Steady([[probability] for probability in probabilities])
    proposer = Proposer([drafter], TreeConfig(), costs, batch_costs=lambda: BatchCosts(costs, 0.01, 0, pads_trees))
    return drafts_in(proposer, len(probabilities))


def test_drafting_fades_as_load_grows():
    assert [sum(drafts_under_load([0.7] * load)) for load in (1, 2, 4, 8, 16, 32)] == [4, 8, 12, 8, 0, 0]


def test_the_first_token_of_a_whole_tree_need_not_repay_all_its_depths():
    costs = Costs([1, 64], [1.0, 1.0], level=0.6, nodes=5)
    budgets = [NodeBudget(BatchCosts(costs, depths=depths), 4, 0, 5) for depths in (1, 6)]
    assert [budget.pays_for_networks for budget in budgets] == [False, True]


def test_the_budget_goes_to_the_likeliest_drafts_of_the_batch():
    assert drafts_under_load([0.1, 0.9, *[0.1] * 10]) == [0, 4, *[0] * 10]
    # Where trees are padded to one size, a deep one would make all pay.
    assert drafts_under_load([0.1, 0.9, *[0.1] * 10], pads_trees=True) == [0] * 12


def test_a_node_is_verified_only_where_it_repays_its_time():
    def grown(verify):
        drafter = Steady([0.6, 0.2, 0.05])
        proposer = Proposer([drafter], TreeConfig(), Costs([1, 8], verify, level=0.02, nodes=8))
        return drafts_in(proposer, 1)[0], drafter.calls

    # Each further node costs a third of a plain step on the one machine, and nothing on the other.
    assert grown([1.0, 1 + 7 / 3]) == (1, 1)
    assert grown([1.0, 1.0])[0] == 7


def test_pauses_double_while_drafting_loses_and_start_over_once_it_pays():
    backoff = Backoff()

    def next_pause():
        while not backoff.paused:
            backoff.record(tokens=1, steps=1.5)
        rounds = 0
        while backoff.paused:
            backoff.record(tokens=1, steps=1.0)
            rounds += 1
        return rounds

    assert [next_pause() for _ in range(6)] == [4, 8, 16, 32, 64, 64]
    backoff.record(tokens=4, steps=1.5)
    assert next_pause() == 4
