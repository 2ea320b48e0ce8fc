"""The GPU's path on a stand-in device, with bounds on what keeps a real one idle."""

import copy
from types import SimpleNamespace

import pytest
import torch
from standin import standin_gpu
from tiny import make_head, make_model, make_tokenizer, reference, target_of

import draftsmith
from draftsmith.data.answers import Answerer
from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document
from draftsmith.data.extraction import Extractor
from draftsmith.engine.capture import Capture
from draftsmith.engine.limits import Limits
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.train import trainer
from draftsmith.train.learner import Learner

PROMPT = [5, 9, 17, 5, 9, 17, 40, 41, 5, 9, 80, 3]


@pytest.fixture
def gpu(monkeypatch, request):
    """Without Triton, whose interpreter is slow, unless a test asks for it."""
    if not hasattr(request, "param"):
        monkeypatch.setattr("draftsmith.target.target.why_not_triton", lambda _: "it is not wanted")
    with standin_gpu(monkeypatch) as device:
        yield device


@pytest.fixture
def on_gpu(gpu):
    return target_of(make_model(num_hidden_layers=2).to("cuda"), name="tiny")


def test_the_standin_refuses_what_a_gpu_refuses_and_counts_waits(gpu):
    there = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        (there * 2)[1:] + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    with pytest.raises(RuntimeError, match="inside a CUDA graph"):
        gpu.record(lambda x: x.sum().item(), [there], None, None)
    with gpu.counting() as counts:
        assert there.cpu().is_cpu and there.sum() == 3
        torch.ones(3).to("cuda", non_blocking=True)
    assert counts == {"waits": 2, "to_host": 2, "to_device": 1}


@pytest.mark.parametrize(("head", "features"), [("eagle3", "stream"), ("dspark", "stored")])
def test_the_whole_pipeline_runs_and_no_training_step_waits(
    gpu, head, features, model_dir, tmp_path, caplog, monkeypatch
):
    settings = {
        "target.device": "cuda",
        "data": {"rows": 24, "max_new_tokens": 12, "max_length": 64, "features": features},
        "train": {"max_steps": 5, "batch_tokens": 200, "evaluations": 1},
        "eval": {"limit": 1, "max_new_tokens": 4, "temperature": [0, 0.7]},
        "tree.nodes": 4,
    }
    run = draftsmith.Run(tmp_path, model_dir, head=head, settings=settings)
    steps = []

    def noted(*arguments, step=Learner.step):
        steps.append((dict(gpu.counts), dict(gpu.places)))
        gpu.counts.clear()
        gpu.places.clear()
        return step(*arguments)

    monkeypatch.setattr(Learner, "step", noted)
    monkeypatch.setattr(trainer, "READ_SECONDS", 1e9)
    lines = []
    run.train(on_step=lines.append)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    for counts, places in steps[2:]:
        assert not places and "to_host" not in counts and "captures" not in counts
        # Stored signals take three transfers for each document, and the rest a few for each depth.
        assert counts["to_device"] <= 3 * 24 + 30
    results = run.evaluate()
    assert results.environment.hardware == "Stand-in" and results.environment.dtype == "bfloat16"
    assert run.export("vllm").folder.exists() and "failed" not in caplog.text


@pytest.mark.parametrize("gpu", ["with Triton"], indirect=True)
def test_the_graph_that_is_captured_on_loading_serves_any_context(gpu, target):
    pytest.importorskip("triton")
    model = make_model(num_hidden_layers=1, max_position_embeddings=1024)
    there = target_of(copy.deepcopy(model).to("cuda"))
    assert there.runtime == "native (Triton)"
    head = make_head(SimpleNamespace(spec=there.spec, frozen=target.frozen), "eagle3", taps=[0, 1])
    llm = LLM(DrafterWeights(there, NamedDrafters(head, lookup=True)), TreeConfig(3, depth=2))
    engine = llm.new_engine(Limits(1, 1024))
    prompt = PROMPT * 44
    sequence = llm.new_sequence(prompt, SamplingParams(3))
    with gpu.counting() as counts:
        rounds = len(list(engine.run([sequence]))) - 1
    assert not counts["captures"] and gpu.places == {"_choose": 2, "wait": rounds}  # The prompt has two chunks.
    assert sequence.tokens[len(prompt) :] == reference(model, prompt, 3)


def test_a_step_of_generation_replays_a_graph_and_makes_one_transfer_to_the_host(gpu, on_gpu):
    config = DataConfig(max_new_tokens=30, batch_size=6).sized_for("cuda", 512)
    answerer = Answerer(on_gpu, config, (1, 2), seed=0)
    steps = []

    def before_each_step():
        steps.append(dict(gpu.counts))
        gpu.counts.clear()
        return False

    prompts = [(row, [row, *PROMPT, *PROMPT[:row]]) for row in range(6)]
    gpu.counts.clear()
    documents = list(answerer.answer(iter(prompts), before_each_step))
    assert len(documents) == 6 and all(document.signals.features.is_cpu for document in documents)
    # Each size of batch is captured once. Prompts take no graph.
    steps = [step for step in steps if "to_host" in step]
    assert sum(step.get("captures", 0) for step in steps) <= 3 and steps[0]["to_host"] == 1
    replayed = [step for step in steps[1:] if "captures" not in step]
    # The signals of those that finish in a step come in one more transfer.
    assert len(replayed) > 20 and sum(step["waits"] for step in replayed) <= len(replayed) + 6
    assert (
        max(step["waits"] for step in replayed) <= 2
        and sum(step.get("replays", 0) for step in replayed) <= len(replayed) + 1
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.1, "logit_bias": {3: 1.0}, "min_new_tokens": 30}],
    ids=["greedy", "sampled"],
)
def test_a_round_is_one_graph_and_one_wait_whatever_its_batch_and_tree(gpu, on_gpu, target, options):
    head = make_head(SimpleNamespace(spec=on_gpu.spec, frozen=target.frozen), "eagle3", taps=[0, 1, 2])
    weights = DrafterWeights(on_gpu, NamedDrafters(head, lookup=True))
    transfers = []
    for sequences, nodes in ((1, 4), (3, 24)):
        llm = LLM(weights, TreeConfig(nodes))
        engine = llm.new_engine(Limits(sequences, 4096), Capture((1, 2), top_k=4))
        params = SamplingParams(30, seed=0, ignore_eos=True, **options)
        for number in range(sequences):
            engine.add(llm.new_sequence([number, *PROMPT], params))
        for _ in range(2):
            engine.step()
        for _ in range(3):
            with gpu.counting() as counts:
                results = engine.step()
            assert (counts["waits"], counts["replays"], counts["captures"]) == (1, 1, 0), gpu.places
            assert counts["to_host"] == 1 and list(counts).index("replays") < list(counts).index("waits")
            transfers.append(counts["to_device"])
    assert len(set(transfers)) == 1
    if not options:
        tokens = results[-1].sequence.tokens
        assert tokens[13:] == reference(on_gpu.model, tokens[:13], len(tokens) - 13, eos_token_id=None)


@pytest.mark.parametrize(("rule", "temperature"), [("exact", 0), ("rejection", 0.7), ("typical", 0.7)])
def test_a_draft_model_gives_what_it_gives_on_a_cpu(gpu, model_dir, rule, temperature):
    options = {"draft_model": model_dir, "nodes": 4, "dtype": "float32", "rule": rule, "runtime": "eager"}
    decoders = [draftsmith.load(model_dir, device=device, **options) for device in ("cpu", "cuda")]
    here, there = (decoder.generate_batch([PROMPT, PROMPT[:3]], 8, temperature, seed=0) for decoder in decoders)
    assert [one.tokens for one in here] == [one.tokens for one in there] and there[0].acceptance_length > 1


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma3_text", "gemma4_unified_text"])
def test_other_families_verify_under_graphs(gpu, kind, caplog):
    model = make_model(kind).to("cuda")
    decoder = draftsmith.load(model, lookup=True, nodes=4, tokenizer=make_tokenizer())
    with gpu.counting() as counts:
        output = decoder.generate(PROMPT, 40)
    assert counts["replays"] >= output.rounds - 1 and counts["captures"] <= 4 and "failed" not in caplog.text
    assert output.tokens == reference(make_model(kind), PROMPT, 40)


def test_online_features_take_one_pass_and_stay_on_the_device(gpu, on_gpu, monkeypatch):
    documents = [Document(row, [row] * (60 + row), [False] * 20 + [True] * (40 + row)) for row in range(8)]
    extractor = Extractor(on_gpu, (1, 2), top_k=4)
    passes = []
    hook = on_gpu.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    with hook, gpu.counting() as counts:
        annotated = extractor.extract(documents)
    assert len(passes) == 1 and not counts["waits"] and not counts["captures"], gpu.places
    expected = on_gpu.model(torch.tensor([documents[3].tokens[:-1]], device="cuda")).logits[0].argmax(-1)
    assert annotated[3].signals.teacher_ids[19:, 0].tolist() == expected[19:].tolist()
