"""The advice that follows from an engine's entries."""

import json

import pytest
from replaying import plan_for

from draftsmith.eval.engines import advice as advising
from draftsmith.eval.engines.advice import acceptance_warnings
from draftsmith.eval.results import ChainEntry, EngineEntry

CHAIN = [
    ChainEntry(drafted=drafted, depth=min(drafted, 4), acceptance_length=length, acceptance_length_interval=None)
    for drafted, length in [(2, 2.0), (4, 2.5), (12, 2.5)]
]


def advise(engine, entries):
    return advising.advise(plan_for(engine.lower(), "env"), entries, version=None)


def entry(speedup, name="head", drafted=2, concurrency=1, margin=0.05, acceptance_length=2.0, prompts=10):
    return EngineEntry(
        name=name,
        drafted=drafted,
        concurrency=concurrency,
        acceptance_length=acceptance_length,
        speedup=speedup,
        speedup_interval=[speedup - margin, speedup + margin],
        uses_head="head" in name,
        command=f"serve {name} {drafted}",
        tokens_per_second=100 * speedup,
        plain_tokens_per_second=100,
        prompts=prompts,
        requests=2 * prompts,
        identical_outputs=2 * prompts,
    )


def test_the_fastest_command_and_the_load_at_which_it_stops_paying():
    short = [entry(1.4), entry(1.3, concurrency=4), entry(1.1, concurrency=16)]
    long = [entry(speedup, drafted=4, concurrency=load) for load, speedup in [(16, 0.8), (4, 1.4), (1, 1.8)]]
    advice = advise("vLLM", short + long)
    assert (advice.use_head, advice.speedup, advice.stops_paying_at) == (True, 1.8, 16)
    assert "serve head" not in advice.summary and "stops paying" in advice.summary
    assert json.loads(advice.draft_flags[1]) == {
        "method": "eagle3",
        "model": "EXPORTED_HEAD",
        "num_speculative_tokens": 4,
    }
    assert advice.text.splitlines() == [
        "Use this head in vLLM here: 1.80x (1.75-1.85) the speed of plain decoding at one request, "
        "with 'head' and 4 drafted.",
        "Serve it with: serve head 4",
        "It stops paying at 16 requests at once: 0.80x (0.75-0.85).",
        "Under more load the fastest is 1.10x (1.05-1.15) the speed of plain decoding at 16 requests at once, "
        "with 'head' and 2 drafted.",
        "Serve that with: serve head 2",
    ]


def test_a_gain_is_not_promised_beyond_the_loads_measured():
    advice = advise("vLLM", [entry(1.5), entry(1.2, concurrency=4)])
    assert advice.stops_paying_at is None
    assert "still pays at 4 requests at once, the most that was measured" in advice.text
    assert "No other load was measured" in advise("vLLM", [entry(1.5)]).text


@pytest.mark.parametrize(("speedup", "unclear"), [(0.5, False), (1.04, True)])
def test_without_a_clear_gain_the_head_is_advised_against(speedup, unclear):
    advice = advise("llama.cpp", [entry(speedup), entry(0.4, drafted=4)])
    assert (advice.use_head, advice.speedup) == (False, speedup)
    assert advice.text.startswith("Do not use this head in llama.cpp here.")
    assert advice.text.endswith("Serve the model plainly.")
    assert ("no clear gain" in advice.text) == unclear


def test_a_sure_gain_beats_a_larger_doubtful_one():
    assert advise("vLLM", [entry(1.5, drafted=4, margin=0.6), entry(1.2)]).speedup == 1.2


def test_n_grams_that_win_are_not_credited_to_the_head():
    advice = advise("llama.cpp", [entry(1.1), entry(1.3, name="n-grams")])
    assert (advice.use_head, advice.speedup) == (False, 1.1)
    assert advice.text.startswith("Do not use this head")
    assert "Serve it with: serve n-grams" in advice.text


def test_too_few_prompts_are_mentioned():
    assert "too few prompts: 2" in advise("vLLM", [entry(2.0, prompts=2)]).text
    assert "too few" not in advise("vLLM", [entry(2.0)]).text


@pytest.mark.parametrize(("accepted", "gap"), [(1.89, "-6%"), (1.91, None), (2.09, None), (2.2, "+10%")])
def test_acceptance_is_compared_with_ours(accepted, gap):
    other_mode = entry(1.0, name="head and n-grams", drafted=4, acceptance_length=9.0)
    beyond_our_chain = entry(1.0, drafted=12)
    warnings = acceptance_warnings(
        "vLLM", [entry(1.0, acceptance_length=accepted), other_mode, beyond_our_chain], CHAIN
    )
    assert [f"draftsmith's is 2.00 ({gap})" in warning for warning in warnings] == ([True] if gap else [])


def test_acceptance_that_falls_with_load_is_warned_of():
    entries = [entry(1.0, concurrency=load, acceptance_length=length) for load, length in [(1, 2), (2, 1.95), (4, 1.3)]]
    assert acceptance_warnings("llama.cpp", entries[:2], CHAIN) == []
    (warning,) = acceptance_warnings("llama.cpp", entries, CHAIN)
    assert "2.00 at one request, but 1.30 at 4 requests at once" in warning
