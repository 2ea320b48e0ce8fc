"""Every turn of a chat is answered and scored, and the held-out figures come with an interval."""

import itertools

import numpy as np
import pytest
import torch
from conftest import PINNED
from scipy import stats
from tiny import reference, write_rows

from draftsmith.data.build import Builder
from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document, add_turn
from draftsmith.data.extraction import Extractor
from draftsmith.data.readers.formats import to_conversation
from draftsmith.data.shards import write_shard
from draftsmith.data.store import Store
from draftsmith.engine.engine import Engine
from draftsmith.intervals import interval
from draftsmith.run.data_stage import DataSummary
from draftsmith.train import best_head
from draftsmith.train.best_head import training_notes


def chat_of(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def stored(cli, model_dir, tmp_path, rows, *words):
    path = write_rows(tmp_path / "rows.jsonl", rows)
    cli(
        "data",
        f"target.name={model_dir}",
        f"data.path={path}",
        f"output_dir={tmp_path}",
        "data.max_new_tokens=6",
        *PINNED,
        *words,
    )
    store = Store(tmp_path / "data")
    return store, [store.read(entry) for entry in store.entries]


def answered(documents):
    return sorted(
        (one.tokens[: answer.start], one.tokens[answer.start : answer.stop])
        for one in documents
        for answer in one.answers
    )


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Hm"}]], ids=["plain", "data.system"])
def test_each_turn_of_a_log_is_answered_once_on_its_own_history(system, cli, model_dir, target, tmp_path):
    chat = chat_of("one", "1", "two", "2", "three", "3")
    few_shot = chat_of("example", "yes", "real")
    few_shot[1]["weight"] = 0
    words = [f"data.system={message['content']}" for message in system]
    _, documents = stored(cli, model_dir, tmp_path, [chat[:1], chat[:3], chat, few_shot], *words)
    prompts = [target.chat.prompt_tokens(system + messages) for messages in (chat[:1], chat[:3], chat[:5], few_shot)]
    assert answered(documents) == sorted((prompt, reference(target.model, prompt, 6)) for prompt in prompts)


def test_follow_ups_go_on_from_the_targets_answers(cli, model_dir, target, tmp_path):
    _, documents = stored(cli, model_dir, tmp_path, [{"turns": ["one", "two"]}])
    (_, first), (prompt, second) = sorted(answered(documents), key=lambda pair: len(pair[0]))
    assert prompt == target.chat.prompt_tokens(chat_of("one", target.chat.decode(first), "two"))
    assert second == reference(target.model, prompt, 6)


def test_turns_that_extend_each_other_share_a_document(target):
    first = Document(0, [5, 6, 7, 8], [False, False, True, True])
    second = Document(0, [5, 6, 7, 8, 9, 10, 11], [False] * 5 + [True] * 2)
    whole = Document(0, second.tokens, [False, False, True, True, False, True, True])
    *turns, whole = Extractor(target, (4,), top_k=4).extract([first, second, whole])
    documents = []
    for turn in [*turns, Document(0, [5, 6, 9, 9], [False, False, True, True])]:
        add_turn(documents, turn)
    joined, _ = documents
    assert joined.loss_mask == whole.loss_mask and joined.answers == [range(2, 4), range(5, 7)]
    taught = torch.tensor(whole.loss_mask[1:])
    assert torch.equal(joined.signals.teacher_ids[taught], whole.signals.teacher_ids[taught])


def test_a_later_turn_finds_the_earlier_in_the_prefix_cache(target, monkeypatch):
    sequences, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda engine, sequence: sequences.append(sequence) or add(engine, sequence))
    builder = Builder(target, DataConfig(path="rows", max_new_tokens=4).sized_for("cpu", 256), 0, layers=(4,))
    ((_, later),) = builder.rows(iter([(0, to_conversation("here", chat_of("one", "1", "two"), {}))]), lambda: False)
    assert sequences[1].cached_tokens >= sequences[0].prompt_length - 1
    (expected,) = Extractor(target, (4,), top_k=32).extract([later])
    torch.testing.assert_close(later.signals.features, expected.signals.features, atol=0.02, rtol=0.02)


def test_a_deadline_keeps_the_turns_that_are_finished(target, tmp_path):
    builder = Builder(target, DataConfig(path="rows", max_new_tokens=4).sized_for("cpu", 256), 0, layers=())
    rows = [(0, to_conversation("here", chat_of("one", "1", "two", "2", "three"), {}))]
    (documents,) = builder.rows(iter(rows), lambda: any(len(row.documents) == 2 for row in builder._under_way.values()))
    Store.create(tmp_path, target.spec, target.frozen, {}, ())
    write_shard(tmp_path, documents, {}, 0, 1.0)
    assert len(Store(tmp_path).cut_entries) == 2 and DataSummary.of(Store(tmp_path)).rows_cut == 1


@pytest.mark.parametrize(("rows", "tokens", "held_out"), [(160, 100, 20), (800, 500, 32), (800, 50, 82)])
def test_enough_rows_and_tokens_are_held_out(rows, tokens, held_out, target, tmp_path):
    Store.create(tmp_path, target.spec, target.frozen, {}, ())
    write_shard(tmp_path, [Document(row, [5] * (tokens + 2), [True] * (tokens + 2)) for row in range(rows)], {}, 0, 1.0)
    assert len(Store(tmp_path).split()[1]) == held_out


def test_validation_prompts_are_scored_turn_by_turn_and_never_trained_on(cli, model_dir, target, tmp_path):
    stored(cli, model_dir, tmp_path, [f"question {number}" for number in range(4)])
    store = Store(tmp_path / "data")
    texts = "".join(target.chat.decode(store.read(entry).tokens) for entry in store.split()[0])
    trained_on = next(text for text in map("question {}".format, range(4)) if text in texts)
    path = write_rows(tmp_path / "own.jsonl", [trained_on, "other", chat_of("one", "1", "two")])
    words = ["train", f"output_dir={tmp_path}", "train.max_steps=1"]
    cli(*words)
    before = training_notes(tmp_path / "head")["held_out"]["id"]
    assert "Validation: 2 rows. Left out: 1 in the training data." in cli(*words, f"data.validation_path={path}").err
    notes = training_notes(tmp_path / "head")
    assert sorted(notes["held_out"]["tokens"]) == [5, 10] and notes["held_out"]["id"] != before
    low, high = notes["chain_acceptance_length_interval"]
    assert low <= notes["chain_acceptance_length"] <= high and Store(store.folder).identity == store.identity
    assert "No data file" in cli(*words, "data.validation_path=absent.jsonl", status=2).err


def test_the_kept_head_is_scored_on_all_held_out_rows_at_the_end(on_store, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(best_head, "MOST_ON_THE_WAY", 2)
    for margin, step in ((0, 2), (9, 1)):
        monkeypatch.setattr(best_head, "NOISE_MARGIN", margin)
        cli("train", *on_store, "head=medusa", "train.max_steps=2", f"output_dir={tmp_path / str(step)}")
        notes = training_notes(tmp_path / str(step) / "head")
        assert (notes["step"], len(notes["held_out"]["rounds"])) == (step, 5)


def test_the_interval_is_scipys():
    tokens, rounds = np.random.default_rng(1).integers(20, 90, (2, 40))
    theirs = stats.bootstrap(
        (tokens, rounds), lambda a, b, axis: a.sum(axis) / b.sum(axis), paired=True, method="percentile", rng=0
    )
    assert interval([tokens], [rounds]) == pytest.approx(list(theirs.confidence_interval), rel=0.02)
    assert interval([[3]], [[2]]) is None
