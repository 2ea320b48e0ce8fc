"""Swapping heads under load, and learning them from traffic."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from serving import ENDLESS, ask, intercept, metric, serving, wait_for
from tiny import annotate, make_head, make_target

from draftsmith.data.store import Store
from draftsmith.engine.llm import LLM
from draftsmith.heads.folder import save_head, weights_digest
from draftsmith.layout import RunFolder
from draftsmith.run import learning
from draftsmith.run.retraining import Verdict, _split
from draftsmith.serve import recorder

LONG = {"max_tokens": 60, "temperature": 1, "seed": 5, "extra_body": {"regex": "[a-z ]{60}"}}


def text_of(reply):
    return reply.choices[0].message.content


def serves(served, head):
    return metric(served, "draftsmith_head_info", digest=weights_digest(head) if head else "none") == 1


def fill_with_nan(head):
    weights = head / "model.safetensors"
    tensors = load_file(weights).items()
    save_file({name: one * torch.nan if one.is_floating_point() else one.clone() for name, one in tensors}, weights)


def test_a_swap_changes_neither_the_text_nor_the_recording_of_running_requests(trained, target, tmp_path, monkeypatch):
    head = shutil.copytree(trained / "head", tmp_path / "head")
    with serving(f"drafter.head={head}", f"serve.record={tmp_path / 'traffic'}", "serve.max_sequences=2") as served:
        prompts = ["One", "Two", "Three"]
        expected = [text_of(ask(served, prompt, **LONG)) for prompt in prompts]
        worker = served.server.worker
        step, steps = worker._step, []

        def step_and_wait():
            """So that the swap comes in the middle of the answers."""
            step()
            steps.append(len(worker._jobs))
            if steps.count(3) == 4:
                wait_for(lambda: not worker._inbox.empty())

        monkeypatch.setattr(worker, "_step", step_and_wait)
        save_head(make_head(target, "medusa"), head)
        with ThreadPoolExecutor(3) as clients:
            replies = [clients.submit(ask, served, prompt, **LONG) for prompt in prompts]
            wait_for(lambda: steps.count(3) == 4)
            served.server.reload()
        assert [text_of(reply.result()) for reply in replies] == expected
        assert serves(served, head) and type(worker.engine.proposer.drafters[0].head).__name__ == "Medusa"

    store = Store(tmp_path / "traffic")
    for document in map(store.read, store.entries[3:]):
        fresh = annotate(target, document, store.layers, top_k=32).signals
        torch.testing.assert_close(document.signals.features, fresh.features, atol=0.02, rtol=0.02)


def test_a_wrong_or_damaged_head_leaves_the_old_one_serving(trained, tmp_path, monkeypatch, caplog):
    head = shutil.copytree(trained / "head", tmp_path / "head")
    weights = head / "model.safetensors"
    new_engine = LLM.new_engine

    def without_memory():
        def fail(llm, limits, capture=None):
            if llm.weights.named.head is not old.weights.named.head and limits.sequences > 1:
                raise MemoryError("no room")
            return new_engine(llm, limits, capture)

        shutil.copytree(trained / "head", head)
        monkeypatch.setattr(LLM, "new_engine", fail)

    faults = {
        "not finite": lambda: fill_with_nan(head),
        "is damaged": lambda: weights.write_bytes(b"half"),
        "was made for": lambda: save_head(make_head(make_target(hidden_size=64), "medusa"), head),
        "no head at": lambda: shutil.rmtree(head),
        "no room": without_memory,
    }
    with serving(f"drafter.head={head}") as served:
        expected = text_of(ask(served))
        old = served.server.worker.llm
        for words, spoil in faults.items():
            spoil()
            served.server.reload()
            assert words in caplog.text and serves(served, trained / "head")
            assert text_of(ask(served)) == expected
        assert metric(served, "draftsmith_head_swaps_total", outcome="refused") == len(faults)


@pytest.fixture
def eager(model_dir, tmp_path, monkeypatch):
    """The words for a server that learns from little."""
    monkeypatch.setattr(recorder, "SHARD_SECONDS", 0)
    monkeypatch.setattr(learning, "LEAST_BATCHES", 8)
    words = [f"target.name={model_dir}", f"serve.record={tmp_path}", "serve.learn=true", "drafter.lookup=false"]
    return [*words, "train.batch_tokens=64", "train.lr=0.02"]


def converse(served):
    return [text_of(ask(served, f"Question {number % 3}", extra_body={"min_tokens": 24})) for number in range(23)]


def test_a_server_learns_its_first_head_and_goes_on_with_it(eager, trained, tmp_path):
    head = tmp_path / "learned/head"
    with serving(*eager) as served:
        assert serves(served, None)
        texts = converse(served)
        wait_for(lambda: metric(served, "draftsmith_trainings_total"), seconds=300)
        assert metric(served, "draftsmith_trainings_total", outcome="better") == 1 and serves(served, head)
        assert [text_of(ask(served, "Question 0", extra_body={"min_tokens": 24}))] == texts[:1]
        assert metric(served, "vllm:spec_decode_num_accepted_tokens_total") > 4
    with serving(*eager, "train.batch_tokens=9999") as served:
        assert serves(served, head)
    with serving(*eager, "train.batch_tokens=9999", f"drafter.head={trained}") as served:
        assert serves(served, trained / "head")

    fill_with_nan(head)
    with serving(*eager, "train.batch_tokens=9999") as served:
        assert serves(served, None)

    first = weights_digest(head)
    learning.LearnedHeads(tmp_path).adopt(RunFolder(trained), "none")
    assert weights_digest(tmp_path / "learned/previous") == first != weights_digest(head)


def test_training_stops_for_requests_and_neither_harms_nor_outlives_the_server(eager, monkeypatch, caplog):
    train, processes = learning.Learning._train, []

    def spin(self, command):
        processes.append(self)
        return train(self, [sys.executable, "-c", "import time; time.sleep(600)"])

    def next_process(served):
        converse(served)
        wait_for(lambda: processes and processes[0]._group)
        return psutil.Process(processes[0]._group)

    monkeypatch.setattr(learning.Learning, "_train", spin)
    with serving(*eager) as served:
        process = next_process(served)
        intercept(monkeypatch, lambda _: wait_for(lambda: process.status() == psutil.STATUS_STOPPED))
        assert ask(served, **ENDLESS | {"max_tokens": 4}).choices
        wait_for(lambda: process.status() != psutil.STATUS_STOPPED)
        process.kill()
        wait_for(lambda: metric(served, "draftsmith_trainings_total", outcome="failed") == 1)
        assert "tried again later" in caplog.text
        process = next_process(served)
    assert not process.is_running()


@pytest.mark.parametrize(
    ("new_rounds", "is_better"),
    [([90] * 4, True), ([99] * 4, False), ([60, 110, 100, 105], False), ([110] * 4, False), ([50], False)],
    ids=["clear", "slight", "noisy", "worse", "one answer"],
)
def test_only_a_clear_gain_counts(new_rounds, is_better):
    assert Verdict(800, [100] * len(new_rounds), new_rounds).is_better == is_better


@pytest.mark.parametrize(("shards", "held_out"), [("aaabbbcccd", "cccd"), ("aaaabbbbcc", "cc"), ("aaaaaaaaab", "b")])
def test_whole_shards_are_held_out(shards, held_out):
    training, rest = _split([SimpleNamespace(shard=shard, supervised_tokens=1) for shard in shards], most_tokens=4)
    assert "".join(entry.shard for entry in training + rest) == shards[-4 - len(held_out) :]
    assert len(rest) == len(held_out)
