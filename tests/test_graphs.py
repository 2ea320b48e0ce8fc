"""The path that GPUs take, on a CPU. A trace stands in for a CUDA graph: it too keeps only tensor operations."""

import functools

import pytest
import torch
from scripted import Oracle, decode
from tiny import make_head, make_model, make_target, reference
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention

from draftsmith.decode.config import TreeConfig
from draftsmith.decode.drafters.head_beam import BeamDrafter
from draftsmith.decode.drafters.head_runtime import HeadRuntime
from draftsmith.decode.drafters.head_torch import TorchDrafter
from draftsmith.decode.drafters.lookup import LookupDrafter
from draftsmith.decode.engine import Engine
from draftsmith.decode.proposer import TreeProposer, Wish
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.decode.sequence import Sequence
from draftsmith.heads import flex
from draftsmith.heads.flex import flex_error
from draftsmith.kernel import binding
from draftsmith.target.backends import graphs
from draftsmith.target.backends.llama_torch import LlamaTorchBackend
from draftsmith.target.session import Feed, TreePool

# Decoding from here crosses the end of the first span.
PROMPT = torch.randint(256, (488,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture
def traced(monkeypatch):
    """The recordings made. Tracing refuses to read a tensor's value, as capturing does."""
    recordings = []

    def record(function, inputs, shared):
        recordings.append(make_fx(lambda *tensors: tuple(function(*tensors)))(*inputs))
        assert "lift_fresh" not in recordings[-1].code, "a tensor is made on the host"
        return functools.partial(recordings[-1], *inputs)

    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(graphs, "captures", lambda device: True)
    monkeypatch.setattr(binding, "library", lambda: None)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    return recordings


class AsOnAccelerator(TorchDrafter):
    """Hands best-first trees to the beam search, though its head is on a CPU."""

    def for_best_first(self, limits):
        return BeamDrafter(self.head, limits)


def run(target, drafters, tree, count):
    proposer = TreeProposer(drafters, tree)
    return decode(target, proposer, PROMPT, Sampler(), Stop(len(PROMPT) + count))


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "qwen3_next", "gpt_oss"])
def test_replayed_passes_are_lossless_and_need_few_graphs(kind, traced, caplog):
    layers = 2 if kind in ("qwen3", "mistral") else 4  # as many as there are layer types
    target = make_target(kind, num_hidden_layers=layers, max_position_embeddings=1024)
    expected = reference(target.model, PROMPT, 40, eos_token_id=None)
    traced.clear()
    output = run(target, [Oracle(PROMPT + expected, 1), LookupDrafter()], TreeConfig(11), 40)
    assert output.tokens == expected and output.acceptance_length > 1.5
    assert target.runtime == "tuned" and 2 <= len(traced) <= 3 < output.rounds and "failed" not in caplog.text


@pytest.mark.parametrize("name", ["medusa", "hydra-prefix", "eagle", "eagle3.1", "dflash", "dspark"])
def test_a_replayed_beam_drafts_the_trees_of_stepping(name, traced, caplog):
    target = make_target(runtime="generic", max_position_embeddings=1024)
    head = HeadRuntime(make_head(target, name), target.frozen, exact=True).head
    stepped, searched = (
        run(target, [kind(head)], TreeConfig(7, depth=3), 14) for kind in (TorchDrafter, AsOnAccelerator)
    )
    assert [round_.tree for round_ in searched.passes] == [round_.tree for round_ in stepped.passes]
    assert len(traced) == 2 and "failed" not in caplog.text


@torch.inference_mode()
def test_a_beam_catches_up_after_a_pause_and_beyond_its_memory(traced):
    target = make_target(runtime="generic")
    head = HeadRuntime(make_head(target, "eagle3"), target.frozen, exact=True).head
    proposers = [TreeProposer([kind(head)], TreeConfig(4, "chain")) for kind in (TorchDrafter, AsOnAccelerator)]
    text = PROMPT * 3
    features = torch.randn(1400, len(head.taps), 32)
    start = 0
    assert proposers[1].drafters[0].one_pass
    draftings = [proposer.new_drafting() for proposer in proposers]
    for end in (5, 8, 40, 42, 1300, 1303):
        trees = []
        for proposer, drafting in zip(proposers, draftings, strict=True):
            drafting.observe(text[: end + 1], features[start:end])
            trees.append(proposer.propose([Wish(drafting, text[end], 8, Sampler())])[0].tree)
        stepped, searched = trees
        assert searched == stepped and len(searched.tokens) == 4
        start = end


def test_a_graph_that_replays_wrongly_is_given_up(traced, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "record", lambda function, inputs, shared: lambda: (inputs[0] * 3,))
    runner = graphs.Graphs(torch.device("cpu"))
    assert [runner.run((), lambda x: (x * 2,), [torch.tensor(value)])[0] for value in (1.0, 5.0)] == [2, 10]
    assert caplog.text.count("without CUDA graphs") == 1


def test_no_pass_waits_for_the_compiler_after_loading(monkeypatch):
    compiled = []
    torch.compiler.reset()
    count = functools.partial(torch.compile, backend=lambda graph, _: compiled.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", count)
    model = make_model("qwen3")
    backend, after_loading = LlamaTorchBackend(model, compiled=True), len(compiled)
    session = TreePool(backend, (1,)).open()
    logits = session.prefill(PROMPT[:300]).logits
    for size in (1, 2, 16):
        session.verify([1] * size, [-1] * size)
        session.keep([0])
    session.pool.run([Feed(session.pool.open(), [0] * size, size, [-1] * size) for size in (1, 1, 3)])
    assert backend.name == "tuned (compiled)" and len(compiled) == after_loading == 6
    torch.testing.assert_close(logits[0], model(torch.tensor([PROMPT[:300]])).logits[0, -1], atol=2e-4, rtol=1e-3)


def test_without_a_compiler_the_tuned_runtime_runs_eagerly(monkeypatch, caplog):
    def missing(graph, inputs):
        raise FileNotFoundError("no compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=missing))
    assert make_target(runtime="compiled").runtime == "tuned"
    assert caplog.text.count("without torch.compile") == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_equals_attention_by_document():
    assert flex_error(flex_attention, torch.empty(0), heads=4, size=16, kv_heads=2) < 1e-5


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
    head = HeadRuntime(make_head(target, name), target.frozen, exact=True).head
    prompts = [PROMPT[:40], [*PROMPT[:37], 1, 2], PROMPT[50:70]]
    trees = []
    for kind in (TorchDrafter, AsOnAccelerator):
        engine = Engine(target.pool(tuple(sorted(set(head.taps)))), TreeProposer([kind(head)], TreeConfig(5, depth=2)))
        sequences = [Sequence(prompt, Sampler(), Stop(len(prompt) + 6)) for prompt in prompts]
        trees.append([round_.tree for _, round_ in engine.run(sequences)])
        for sequence, prompt in zip(sequences, prompts, strict=True):
            assert sequence.tokens[len(prompt) :] == reference(target.model, prompt, 6, eos_token_id=None)
    assert trees[0] == trees[1] and "failed" not in caplog.text
    assert any(shapes[1][0] == 3 for shapes in engine.pool.cache.graphs.recorded)
