"""The path that GPUs take, on a CPU. A trace stands in for a CUDA graph: it too keeps only tensor operations."""

import functools

import pytest
import torch
from scripted import Oracle, decode, greedy, make_engine
from tiny import make_head, make_target, reference
from torch.nn.attention.flex_attention import flex_attention

from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.heads import flex
from draftsmith.heads.attention import SlotMask
from draftsmith.heads.flex import flex_error
from draftsmith.heads.medusa import Medusa
from draftsmith.ops import graphs
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.head_runtime import HeadRuntime
from draftsmith.spec.drafters.lookup import LookupDrafter
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.spec.proposer import Proposer

# Decoding from here crosses the end of the first span.
PROMPT = torch.randint(256, (488,), generator=torch.Generator().manual_seed(0)).tolist()


def run(target, drafters, tree, count, captures=False):
    return decode(target, Proposer(drafters, tree, captures=captures), greedy(PROMPT, count))


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "qwen3_next", "gpt_oss"])
def test_replayed_passes_are_lossless_and_need_few_graphs(kind, traced, caplog):
    layers = 2 if kind in ("qwen3", "mistral") else 4  # as many as there are layer types
    target = make_target(kind, num_hidden_layers=layers, max_position_embeddings=1024)
    expected = reference(target.model, PROMPT, 40, eos_token_id=None)
    traced.clear()
    output = run(target, [Oracle(PROMPT + expected, 1), LookupDrafter(target.device)], TreeConfig(11), 40)
    assert output.tokens == expected and output.acceptance_length > 1.5
    assert target.runtime == "native" and 2 <= len(traced) <= 3 < output.rounds and "failed" not in caplog.text


def test_the_graphs_used_least_recently_are_dropped(traced, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_KEPT_BYTES", 16)
    kept = graphs.Graphs(torch.device("cpu"))
    for key in "abcad":
        assert kept.run(key, lambda value: (value + 1,), [torch.ones(1)]) == (2,)
    assert [key[0] for key in kept.recorded] == ["c", "a", "d"] and len(traced) == 4


@pytest.mark.parametrize("name", ["medusa", "hydra-prefix", "eagle", "eagle3.1", "dflash", "dspark"])
def test_a_replayed_round_drafts_the_trees_of_stepping(name, traced):
    target = make_target(runtime="generic", max_position_embeddings=1024)
    runtime = HeadRuntime(make_head(target, name), target.frozen, exact=True)
    stepped, replayed = (
        run(target, [runtime.drafter(), LookupDrafter(target.device)], TreeConfig(7, depth=2), 10, captures)
        for captures in (False, True)
    )
    assert [round_.tree for round_ in replayed.passes] == [round_.tree for round_ in stepped.passes]
    assert len(traced) == 1


def test_graphs_that_replay_wrongly_are_given_up_on_loading(traced, monkeypatch, caplog):
    def stale(function, inputs, pool, device):
        outputs = function(*inputs)
        return lambda: outputs

    monkeypatch.setattr(graphs, "record", stale)
    backend = make_target().backend
    assert backend.name == "native" and not backend.captures
    assert caplog.text.count("with CUDA graphs failed its check") == 1


def test_a_head_that_cannot_be_captured_drafts_without_graphs(traced, monkeypatch, caplog):
    target = make_target(runtime="generic")
    step = Medusa.step
    monkeypatch.setattr(
        Medusa, "step", lambda self, carry, tokens, *rest: step(self, carry, tokens + int(tokens[0]), *rest)
    )
    llm = LLM(DrafterWeights(target, NamedDrafters(make_head(target, "medusa"))), TreeConfig(4))
    rounds = llm.generate_rounds(PROMPT[:9], SamplingParams(6))
    assert [token for round_ in rounds for token in round_.tokens] == reference(target.model, PROMPT[:9], 6)
    assert caplog.text.count("Drafting without CUDA graphs") == 1


def test_no_pass_waits_for_the_compiler_after_loading(monkeypatch):
    compiled = []
    torch.compiler.reset()
    count = functools.partial(torch.compile, backend=lambda graph, _: compiled.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", count)
    target, after_loading = make_target("qwen3", "compiled"), len(compiled)
    sequences = [greedy(PROMPT[:length], 6) for length in (300, 3, 17)]
    proposer = Proposer([LookupDrafter(target.device)], TreeConfig(16))
    list(make_engine(target, proposer).run(sequences))
    assert target.runtime == "native (compiled)" and len(compiled) == after_loading == 6
    assert sequences[0].tokens[300:] == reference(target.model, PROMPT[:300], 6, eos_token_id=None)


def test_without_a_compiler_the_native_runtime_runs_eagerly(monkeypatch, caplog):
    def missing(graph, inputs):
        raise FileNotFoundError("no compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=missing))
    assert make_target(runtime="compiled").runtime == "native"
    assert caplog.text.count("(compiled) runtime failed its check") == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("mask", [None, SlotMask(40, causal=True), SlotMask(1, causal=False)])
def test_flex_attention_equals_attention_by_document(mask):
    assert flex_error(flex_attention, torch.empty(0), heads=4, size=16, kv_heads=2, mask=mask) < 1e-5


def test_flex_attention_visits_every_block_that_a_row_sees():
    """The unfused kernel above reads only the mask's function, and the fused one its blocks."""
    first = torch.tensor([0] * 200 + [300] * 184)
    last = first + torch.cat([torch.arange(200), torch.arange(184) * 2])
    keys = torch.arange(768)
    seen = ((first[:, None] <= keys) & (keys <= last[:, None])).view(3, 128, 6, 128).any(3).any(1)
    assert torch.equal(flex.interval_mask(first, last, 768).to_dense()[0, 0].bool(), seen)


@pytest.mark.parametrize("name", ["eagle3.1", "dflash"])
def test_a_ragged_batch_replays_graphs_and_drafts_the_trees_of_stepping(name, traced, caplog):
    target = make_target("mistral", num_hidden_layers=2)
    runtime = HeadRuntime(make_head(target, name), target.frozen, exact=True)
    prompts = [PROMPT[:40], [*PROMPT[:37], 1, 2], PROMPT[50:70], PROMPT[80:83], PROMPT[90:99]]
    trees = []
    for captures in (False, True):
        engine = make_engine(target, Proposer([runtime.drafter()], TreeConfig(5, depth=2), captures=captures))
        sequences = [greedy(prompt, 4) for prompt in prompts]
        trees.append([round_.tree for _, round_ in engine.run(sequences)])
        for sequence, prompt in zip(sequences, prompts, strict=True):
            assert sequence.tokens[len(prompt) :] == reference(target.model, prompt, 4, eos_token_id=None)
    assert trees[0] == trees[1] and "failed" not in caplog.text
    # Five sequences are padded to six, in the target's graphs and in the head's.
    for owner in (engine.runner, engine.proposer):
        assert any((6, 16) in shapes for shapes in owner.graphs.recorded)
