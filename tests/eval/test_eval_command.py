import json
import re

import pytest
import torch
from scripted import Oracle
from tiny import make_model, reference, target_of, write_rows

from draftsmith.eval import runner
from draftsmith.eval.differences import find_difference
from draftsmith.eval.load import ClosedLoop
from draftsmith.eval.metrics import loops
from draftsmith.eval.variants import OwnVariant
from draftsmith.files import read_lines
from draftsmith.spec.drafters.weights import DrafterWeights

MARKUP = '<script>alert(1)</script><img src="x"> $\\frac{$ [bold]{{ 7 * 7 }}'
QUESTIONS = [
    {"question_id": 81, "category": "writing", "turns": [MARKUP, "Again"]},
    {"question_id": 82, "category": "<b>$\\bad$", "turns": ["Who?"]},
    {"question_id": 83, "category": "writing", "turns": ["Where?", "Why?"]},
]


@pytest.fixture
def evaluate(cli, trained, tmp_path):
    path = write_rows(tmp_path / "questions.jsonl", QUESTIONS)
    words = [
        f"drafter.head={trained / 'head'}",
        f"eval.path={path}",
        f"output_dir={tmp_path}",
        "eval.max_new_tokens=13",
    ]

    def call(*more, status=0):
        said = cli("eval", *words, "target.dtype=float32", "tree.nodes=4", *more, status=status)
        return json.loads((tmp_path / "results.json").read_text()) if status < 2 else None, said

    return call


def test_figures_follow_from_the_recorded_rounds(evaluate, model_dir, tmp_path):
    sweep = ["eval.nodes=[2,auto]", "eval.drafters=[head,head+model+lookup]", "eval.temperature=[0,0.8]"]
    results, _ = evaluate(
        *sweep, f"drafter.model={model_dir}", "eval.baselines=[generate,prompt_lookup,assistant]", "eval.answers=true"
    )
    turns = read_lines(tmp_path / "rounds.jsonl")
    assert (len(results["results"]), len(results["baselines"]), len(turns)) == (8, 8, 5)
    for entry in results["results"]:
        answers = [turn["answers"][entry["name"]] for turn in turns]
        plains = [turn["answers"]["plain, T=0.8" if entry["temperature"] else "plain"] for turn in turns]
        decoded, plainly = (sum(len(answer["tokens"]) - 1 for answer in side) for side in (answers, plains))
        assert entry["acceptance_length"] == pytest.approx(decoded / sum(len(answer["lengths"]) for answer in answers))
        assert entry["acceptance_length"] == pytest.approx(1 + sum(entry["acceptance_by_depth"]))
        assert entry["tokens_per_second"] == pytest.approx(decoded / sum(answer["seconds"] for answer in answers))
        assert entry["speedup"] == pytest.approx(
            entry["tokens_per_second"] * sum(a["seconds"] for a in plains) / plainly
        )
        assert entry["speedup"] == pytest.approx(entry["acceptance_length"] / entry["break_even_acceptance"])
        assert (entry["identical_outputs"], entry["identical_to_generate"]) == (5, None if entry["temperature"] else 5)
        latencies = sorted(answer["first_seconds"] + answer["seconds"] for answer in answers)
        assert entry["latency_median"] == latencies[2] and latencies[3] < entry["latency_p95"] < latencies[4]
        assert entry["categories"]["writing"]["prompts"] == 4 and entry["added_memory_bytes"] > 0
    first = read_lines(tmp_path / "answers/head-2-nodes.jsonl")[0]
    assert (first["question_id"], len(first["choices"][0]["turns"])) == (81, 2)


@pytest.mark.parametrize(("rank", "length", "depths"), [(0, 4.0, [1, 1, 1]), (None, 1.0, [])])
def test_scripted_drafters_score_what_they_must(rank, length, depths, evaluate, target, monkeypatch):
    prompt = target.chat.prompt_tokens(MARKUP)
    monkeypatch.setattr(
        DrafterWeights, "drafter", lambda *_: Oracle(prompt + reference(target.model, prompt, 13), rank)
    )
    (entry,) = evaluate("drafter.lookup=false", "eval.limit=1", "eval.turns=1")[0]["results"]
    assert (entry["acceptance_length"], entry["acceptance_by_depth"], entry["rounds"]) == (length, depths, 12 / length)


def test_a_wrong_output_is_shown_with_its_logit_gap(evaluate, monkeypatch):
    def faulty(self, prompt, seed, real=OwnVariant.answer):
        answer = real(self, prompt, seed)
        answer["tokens"][3] ^= self.name != "plain"
        return answer

    monkeypatch.setattr(OwnVariant, "answer", faulty)
    results, said = evaluate("eval.stride=2", "eval.turns=1", status=1)
    (entry,) = results["results"]
    assert (entry["identical_outputs"], entry["prompts"]) == (0, 2)
    assert all(d["position"] == 3 and d["logit_gap"] > 0.01 and not d["near_tie"] for d in entry["differences"])
    assert "Check the differences first" in said.out and "Wrong output" in said.err


def test_a_wrong_output_under_load_fails_too(evaluate, monkeypatch):
    def faulty(loop, real=ClosedLoop.step):
        real(loop)
        for request in loop.requests.values():
            if loop.llm.names and request.output:
                request.output[0] = 0

    monkeypatch.setattr(ClosedLoop, "step", faulty)
    _, said = evaluate("eval.limit=2", "eval.turns=1", "eval.concurrency=2", "eval.baselines=[]", status=1)
    assert "at concurrency 2 and plain decoding differ" in said.err


@pytest.mark.parametrize(
    ("dtype", "penalty", "ratio", "near_tie"),
    [
        (torch.bfloat16, None, 0.99, True),
        (torch.bfloat16, None, 0.8, False),
        (torch.float32, None, 0.99, False),
        (torch.bfloat16, 1.25, 0.8, True),
    ],
)
@torch.no_grad()
def test_a_near_tie_is_judged_by_the_precision_and_after_the_penalty(dtype, penalty, ratio, near_tie):
    model = make_model()
    prompt = [5, 6, 7]
    state = model.model(torch.tensor([prompt])).last_hidden_state[0, -1]
    # The prompt's last token gets the logit 20, and token 8 that times `ratio`.
    model.lm_head.weight[7] = 20 * state / state.dot(state)
    model.lm_head.weight[8] = ratio * model.lm_head.weight[7]
    model.generation_config.repetition_penalty = penalty
    target = target_of(model.to(dtype))
    assert find_difference(target, prompt, [7], [8])["near_tie"] == near_tie
    if dtype == torch.float32:  # A quantised model rounds as coarsely as bfloat16 does.
        model.config.quantization_config = {"bits": 8}
        assert find_difference(target, prompt, [7], [8])["near_tie"]


def test_an_interrupted_evaluation_resumes(evaluate, monkeypatch):
    asked, real = [], runner.ask

    def counted(target, question, *others):
        asked.append(question.label)
        if len(asked) == 3:
            raise KeyboardInterrupt
        return real(target, question, *others)

    monkeypatch.setattr(runner, "ask", counted)
    evaluate(status=130)
    assert evaluate()[0]["results"][0]["prompts"] == 5
    assert asked == [81, 82, 83, 83]


def test_the_report_is_self_contained_and_text_stays_text(evaluate, cli, model_dir, tmp_path):
    evaluate("tree.rule=typical", "eval.temperature=1")
    (tmp_path / "results.json").rename(tmp_path / "lossy.json")
    evaluate()
    cli("report", tmp_path / "lossy.json", tmp_path, f"output_dir={tmp_path / 'both'}")
    for page in (tmp_path / "report.html", tmp_path / "both/report.html"):
        text = page.read_text()
        assert "&lt;script&gt;alert(1)" in text and "{{ 7 * 7 }}" in text
        assert not re.search(r'<script|<link|<b>\$|src="(?!data:)', text)
        assert "<title>draftsmith: Speculative decoding of tiny</title>" in text and str(model_dir.parent) not in text
        assert text.count("data:image/svg") == 4 and 'class="node ' in text
    assert "lossy: head+lookup, 4 nodes, typical acceptance (lossy)" in text


def test_thresholds_set_the_exit_status(evaluate):
    assert "below eval.min_speedup=50" in evaluate("eval.min_speedup=50", "eval.limit=1", status=1)[1].err
    assert "below eval.min_acceptance=9" in evaluate("eval.min_acceptance=9", "eval.limit=1", status=1)[1].err
    assert evaluate("eval.min_acceptance=1", "eval.limit=1")[0]["warnings"] == []


def test_prompts_from_the_training_data_are_left_out(model_dir, tmp_path, cli):
    seen, words = (
        write_rows(tmp_path / "seen.jsonl", QUESTIONS[1:]),
        [f"target.name={model_dir}", f"output_dir={tmp_path}"],
    )
    questions = write_rows(tmp_path / "questions.jsonl", QUESTIONS)
    said = cli(
        "run", *words, f"data.path={seen}", f"eval.path={questions}", "train.max_steps=2", "eval.max_new_tokens=4"
    )
    assert "Left out 2 of 3 prompts" in said.out
    assert {turn["question"] for turn in read_lines(tmp_path / "rounds.jsonl")} == {81}
    assert "All 2 evaluation prompts are in" in cli("eval", *words, f"eval.path={seen}", status=2).err


def test_run_refuses_to_evaluate_on_its_training_files_before_any_work(model_dir, tmp_path, cli):
    (tmp_path / "logs").mkdir()
    seen = write_rows(tmp_path / "logs/seen.jsonl", QUESTIONS)
    words = ["run", f"target.name={model_dir}", f"output_dir={tmp_path / 'run'}", f"eval.path={seen}"]
    for data in ([f"data.path={seen}"], [f"data.path={seen.parent}", "data.rows=3"], [f"data.mix=[{{path:{seen}}}]"]):
        assert "is among the training data" in cli(*words, *data, status=2).err
    assert not (tmp_path / "run").exists()
    said = cli(*words, f"data.path={seen}", "data.rows=2", "train.max_steps=1", "eval.max_new_tokens=4")
    assert "Left out 2 of 3 prompts" in said.out


def test_loops_are_told_from_prose():
    assert loops([*range(20), *[1, 2, 3] * 20])
    assert not loops([*range(50), *range(12)]) and not loops([1])


def test_load_is_measured_with_and_without_drafts(evaluate, model_dir, tmp_path):
    # The model drafts for itself, so nearly every draft is accepted.
    words = [f"drafter.model={model_dir}", "eval.drafters=[model]", "eval.baselines=[]"]
    results, said = evaluate(*words, "eval.concurrency=[4,1]")
    one, four = results["load"]
    assert [(entry["concurrency"], entry["requests"], entry["identical_outputs"]) for entry in (one, four)] == [
        (1, 5, 5),
        (4, 8, 8),
    ]
    assert one["acceptance_length"] == pytest.approx(results["results"][0]["acceptance_length"], rel=0.15)
    assert four["speedup"] == pytest.approx(four["tokens_per_second"] / four["plain_tokens_per_second"])
    assert 0 < four["latency"]["time_to_first_token"] <= four["latency"]["time_to_first_token_p95"]
    assert "Under load" in said.out and "Latency against load" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("value", ["0", "[1,two]", "100000"])
def test_an_absurd_load_is_refused(evaluate, value):
    assert "eval.concurrency must be whole numbers" in evaluate(f"eval.concurrency={value}", status=2)[1].err
