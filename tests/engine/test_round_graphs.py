"""Whole rounds in graphs, against rounds in which the host takes part."""

import numpy as np
import pytest
from tiny import make_head, make_model, make_target, target_of

from draftsmith.data.answers import Answerer
from draftsmith.data.config import DataConfig
from draftsmith.engine.limits import Limits
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.round_graphs import RoundGraphs
from draftsmith.spec.bandit import ShapeBandit
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights

PROMPTS = [[5, 9, 17, 40] * 7, [8], [3, 4, 5, 6, 7, 3, 4]]
SAMPLED = {"temperature": 0.3, "seed": 1, "ignore_eos": True}


def drafting(names, tree):
    """The draft model is the target itself, so that long paths are accepted."""
    target = make_target(num_hidden_layers=1)
    weights = DrafterWeights(target, NamedDrafters(make_head(target, "eagle3", taps=[0, 1]), lookup=True))
    weights.model = target_of(make_model(num_hidden_layers=1))
    return LLM(weights, tree, names)


def in_graphs_and_on_host(llm, requests):
    engine = llm.new_engine(Limits(len(requests), 512))

    def rounds():
        engine.caches.reset_prefix_cache()
        sequences = [llm.new_sequence(*request) for request in requests]
        results = list(engine.run(sequences))
        return [[(one.tree, one.tokens) for owner, one in results if owner is sequence] for sequence in sequences]

    rounds()  # Capturing runs a round twice, and so leaves more logits to recycle.
    in_graphs = rounds()
    assert engine.round_graphs
    engine.round_graphs = engine.proposer.graphs = engine.runner.graphs = None
    return in_graphs, rounds()


def test_a_trace_of_a_round_drafts_and_samples_as_the_host_does(traced, monkeypatch):
    monkeypatch.setattr(RoundGraphs, "record", lambda *_: None)  # Tracing is slow.
    monkeypatch.setattr(LLM, "_try_capture", lambda _: None)
    llm = drafting(["head", "model", "lookup"], TreeConfig(4, depth=2))
    params = SamplingParams(14, top_k=5, repetition_penalty=1.1, logit_bias={9: 1.0}, **SAMPLED)
    in_graphs, on_host = in_graphs_and_on_host(llm, [(PROMPTS[0], params)])
    assert in_graphs == on_host and len(on_host[0]) < 12


@pytest.mark.parametrize("rule", ["exact", "typical"])
def test_a_padded_batch_of_unlike_requests_gets_the_hosts_trees_and_tokens(rule, rerun_graphs):
    llm = drafting(["head", "model", "lookup"], TreeConfig(6, rule=rule))
    options = [{"top_p": 0.9, **SAMPLED}, {"frequency_penalty": 0.3, **SAMPLED}, {}]
    requests = [(prompt, SamplingParams(30, **its)) for prompt, its in zip(PROMPTS, options, strict=True)]
    in_graphs, on_host = in_graphs_and_on_host(llm, requests)
    assert in_graphs == on_host and max(map(len, on_host)) < 25


def test_the_next_round_is_launched_before_this_one_is_read(rerun_graphs, monkeypatch):
    llm = drafting(["model"], TreeConfig(3))
    engine = llm.new_engine(Limits(1, 512))
    events = []
    for name in ("_launch", "read"):
        method = getattr(RoundGraphs, name)
        monkeypatch.setattr(RoundGraphs, name, lambda *given, one=method: events.append(one.__name__) or one(*given))
    list(engine.run([llm.new_sequence(PROMPTS[0], SamplingParams(20, ignore_eos=True))]))
    assert events[:5] == ["_launch", "_launch", "read", "_launch", "read"]
    assert events.count("_launch") == events.count("read")


def test_a_round_that_was_launched_early_is_void_for_a_prompt_that_goes_on_otherwise(rerun_graphs, monkeypatch):
    target = make_target(num_hidden_layers=1)
    answerer = Answerer(target, DataConfig(max_new_tokens=6, batch_size=2).sized_for("cpu", 256), (1,), seed=0)
    # So many tokens end a span that most spans end before their length.
    answerer.synthesizer.end_tokens = set(range(0, 256, 4))

    def documents():
        return {one.row: one.tokens for one in answerer.answer(((row, None) for row in range(6)), lambda: False)}

    in_graphs = documents()
    monkeypatch.setattr(RoundGraphs, "suit", lambda *_: False)
    assert in_graphs == documents()


def test_trees_give_way_to_chains_and_to_plain_steps_as_their_costs_say():
    def commonest(sequences, tokens):
        chosen = []
        for _ in range(300):
            chosen.append(bandit.choose(sequences))
            bandit.record(chosen[-1], tokens[chosen[-1]])
        shares = np.bincount(chosen, minlength=3) / len(chosen)
        assert shares.max() > 0.7
        return shares.argmax()

    bandit = ShapeBandit(depths=[6, 3, 0])
    for sequences, seconds in {1: (1.4, 1.2, 1), 16: (3, 1.5, 1), 128: (np.inf, 3.5, 1)}.items():
        for shape, cost in enumerate(seconds):
            bandit.add(sequences, shape, cost)
    assert [commonest(sequences, tokens=(3.2, 2.2, 1)) for sequences in (1, 16, 128)] == [0, 1, 2]
    # Drafts stop being accepted, and start again.
    assert [commonest(1, tokens) for tokens in ((1, 1, 1), (3.2, 2.2, 1))] == [2, 0]
