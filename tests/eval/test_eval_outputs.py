"""`evaluate` as a Python call, and the files that it leaves."""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
from tiny import make_target

from draftsmith.data.document import Document
from draftsmith.data.shards import Entry, write_shard
from draftsmith.errors import UserError
from draftsmith.eval import outputs
from draftsmith.eval.config import EvalConfig
from draftsmith.eval.evaluate import Evaluation, evaluate
from draftsmith.eval.questions import not_in_store, read_questions
from draftsmith.eval.results import Results
from draftsmith.layout import RunFolder
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights


def run(target, folder, prompts=("Hi", "Why?"), **settings):
    config = EvalConfig(**({"max_new_tokens": 6, "baselines": []} | settings))
    questions = read_questions(config, target.chat, target.spec, prompts)
    evaluation = Evaluation(config, TreeConfig(3), questions, RunFolder(folder), seed=0, settings={})
    return evaluate({"": DrafterWeights(target, NamedDrafters(lookup=True))}, evaluation)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "prompts",
    [
        ["Hi", "Why?"],
        [[{"role": "user", "content": text}, {"role": "assistant", "content": "No."}] for text in ("Hi", "Why?")],
        [{"question": "Hi"}, {"question": "Why?"}],
        datasets.Dataset.from_dict({"prompt": ["Hi", "Why?"]}),
    ],
)
def test_prompts_in_memory_take_the_place_of_the_path(prompts, target):
    before = copy.deepcopy(list(prompts))
    questions = read_questions(EvalConfig(path="not-read.jsonl"), target.chat, target.spec, prompts)
    assert [question.messages for question in questions] == [[{"role": "user", "content": c}] for c in ("Hi", "Why?")]
    assert list(prompts) == before


def test_a_long_prompt_in_memory_is_refused_and_not_shortened(target):
    with pytest.raises(UserError, match="Row 2 of the prompts given in Python has"):
        read_questions(EvalConfig(), target.chat, target.spec, ["Hi", "a" * 600])


@pytest.mark.parametrize("regex", [None, "a+"])
def test_a_rows_own_grammar_is_not_ignored_without_a_word(regex, target, caplog):
    row = {"messages": [{"role": "user", "content": "Hi"}], "response_format": {"type": "json_object"}}
    read_questions(EvalConfig(regex=regex), target.chat, target.spec, [row])
    assert ("are not applied" in caplog.text) == (regex is None)


def test_evaluate_returns_what_it_writes_and_prints_nothing(target, tmp_path, capsys):
    results = run(target, tmp_path, min_speedup=50.0)
    assert capsys.readouterr().out == ""
    assert results.content == json.loads((tmp_path / "results.json").read_text()) == Results.read(tmp_path).content
    assert results.results[0].prompts == 2
    assert "below eval.min_speedup=50" in results.shortfalls[0]
    page = (tmp_path / "report.html").read_text()
    assert "prompts: the prompts given in Python" in page
    assert "bundled" not in page
    assert set(files_in(tmp_path)) == {"results.json", "rounds.jsonl", "report.html", "report.md"}


def test_every_prompt_that_begins_a_stored_document_is_found(target, tmp_path):
    # Without a template, one prompt can be a prefix of another, which then sorts between it and its document.
    chat = SimpleNamespace(render=lambda messages, **_: messages[0]["content"], encode=lambda text: list(text.encode()))
    questions = read_questions(EvalConfig(), target.chat, target.spec, ["ab", "abc", "abd", "b", "a", "ab"])
    shard = write_shard(tmp_path, [Document(0, list(b"abdx"), [True] * 4)], {}, rank=0, seconds=0)
    store = SimpleNamespace(folder=tmp_path, entries=[Entry(0, 0, 4, 4, shard.name, 0)])
    assert [question.label for question in not_in_store(questions, chat, store)] == [2, 4]


def test_answers_of_one_token_have_no_speed(target, tmp_path):
    results = run(target, tmp_path, max_new_tokens=1, baselines=["generate"], answers=True)
    (entry,) = results.results
    assert (entry.acceptance_length, entry.acceptance_by_depth, entry.speedup, entry.rounds) == (1.0, [], None, 0)
    assert results.verdict.startswith("No drafting was measured")


def test_a_target_that_verifies_only_chains_is_labelled_so(tmp_path):
    (entry,) = run(make_target("qwen3_5_text", "generic"), tmp_path).results
    assert (entry.name, entry.tree_kind) == ("lookup, chain of 3 nodes", "chain")
    assert "drafts: chains;" in (tmp_path / "report.html").read_text()


def test_a_runtime_that_parts_from_transformers_is_not_recommended(tmp_path, monkeypatch):
    target = make_target()

    def generate(*arguments, real=target.model.generate, **options):
        output = real(*arguments, **options)
        if "streamer" in options:
            output[0, -2] ^= 1
        return output

    monkeypatch.setattr(target.model, "generate", generate)
    results = run(target, tmp_path, baselines=["generate"])
    assert (results.results[0].identical_outputs, results.results[0].identical_to_generate) == (2, 0)
    assert results.verdict.startswith("Check the differences first")


def test_each_evaluation_keeps_the_one_before(target, tmp_path, cli, caplog):
    run(target, tmp_path, answers=True)
    first = files_in(tmp_path)
    assert "answers/plain.jsonl" in first
    theirs = {"answers/vicuna.jsonl": b'{"model_id": "vicuna", "answer_id": "x", "choices": [{}]}\n'}
    theirs["answers/my-copy.jsonl"] = first["answers/plain.jsonl"]
    for name, content in theirs.items():
        (tmp_path / name).write_bytes(content)
    run(target, tmp_path, prompts=["One"])
    run(target, tmp_path, prompts=["a", "b", "c"])

    earlier = tmp_path / "earlier-evals"
    assert files_in(earlier / "001") == first
    assert [Results.read(path).results[0].prompts for path in (earlier / "001", earlier / "002", tmp_path)] == [2, 1, 3]
    assert {f"answers/{name}": content for name, content in files_in(tmp_path / "answers").items()} == theirs
    kept = [message for message in caplog.messages if "earlier evaluation" in message]
    assert kept == [f"The earlier evaluation is kept in {earlier / number}." for number in ("001", "002")]
    said = cli("report", earlier / "001", earlier / "002", f"output_dir={tmp_path / 'both'}")
    assert "001: lookup, 3 nodes" in said.out and "002: lookup, 3 nodes" in said.out


@pytest.mark.parametrize("name", ["results.json", "rounds.jsonl", "report.html", "answers/plain.jsonl"])
def test_a_users_file_is_neither_moved_nor_replaced(name, target, tmp_path):
    run(target, tmp_path, answers=True)
    (tmp_path / name).write_text('{"mmlu": 0.61}\n')
    before = files_in(tmp_path)
    with pytest.raises(UserError, match=f"{name}, which draftsmith did not write"):
        run(target, tmp_path, answers=True)
    assert files_in(tmp_path) == before


# Five files move, and five are written.
@pytest.mark.parametrize("steps", range(10))
def test_a_kill_at_any_step_loses_nothing(steps, target, tmp_path, monkeypatch):
    run(target, tmp_path, answers=True)
    first = files_in(tmp_path)
    done = []

    def killable(real):
        def step(*arguments):
            if len(done) == steps:
                raise KeyboardInterrupt
            done.append(real)
            return real(*arguments)

        return step

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", killable(shutil.move))
        for writer in ("write_json", "write_lines", "write_report"):
            patch.setattr(outputs, writer, killable(getattr(outputs, writer)))
        with pytest.raises(KeyboardInterrupt):
            run(target, tmp_path, prompts=["One"], answers=True)
    assert set(first.values()) <= set(files_in(tmp_path).values())

    assert run(target, tmp_path, prompts=["One"], answers=True).results[0].prompts == 1
    assert files_in(tmp_path / "earlier-evals/001") == first
    assert all(path.name.isdecimal() for path in (tmp_path / "earlier-evals").iterdir())


def test_the_released_evaluation_is_known_as_ours(target, tmp_path):
    released = Path(__file__).parents[1] / "released/finished"
    for name in ("results.json", "rounds.jsonl", "report.html"):
        shutil.copy(released / name, tmp_path)
    first = files_in(tmp_path)
    run(target, tmp_path)
    assert files_in(tmp_path / "earlier-evals/001") == first


def test_rounds_that_begin_with_a_later_turn_are_known_as_ours(target, tmp_path):
    example = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    chat = [*example, {"role": "user", "content": "c"}]
    config = EvalConfig(max_new_tokens=2, baselines=[])
    (question,) = read_questions(config, target.chat, target.spec, [chat])
    del question.turns[0]  # as if the head had been trained on it
    evaluation = Evaluation(config, TreeConfig(3), [question], RunFolder(tmp_path), seed=0, settings={})
    evaluate({"": DrafterWeights(target, NamedDrafters())}, evaluation)
    run(target, tmp_path)
    assert json.loads((tmp_path / "earlier-evals/001/rounds.jsonl").read_text())["turn"] == 2


def test_damaged_results_are_kept_like_whole_ones(target, tmp_path):
    run(target, tmp_path)
    cut = (tmp_path / "results.json").read_bytes()[:900]
    (tmp_path / "results.json").write_bytes(cut)
    run(target, tmp_path)
    assert (tmp_path / "earlier-evals/001/results.json").read_bytes() == cut
