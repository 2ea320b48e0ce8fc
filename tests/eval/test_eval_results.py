"""Reading results, and what is said of them."""

import json
import re
from pathlib import Path

import pytest

from draftsmith.errors import UserError
from draftsmith.eval.config import EvalConfig
from draftsmith.eval.report.render import merge, print_report, rendered, report_of
from draftsmith.eval.results import Results

RELEASED = Path(__file__).parents[1] / "released/finished/results.json"
WIDE = {"question": 1, "turn": 1, "position": 3, "logit_gap": 0.9, "near_tie": False}
NEAR = WIDE | {"logit_gap": 1e-5, "near_tie": True}


def released():
    return json.loads(RELEASED.read_text())


def results_with(generate=None, hardware="Abacus", **changes):
    """A clear gain on twelve prompts, but for `changes` to the drafter's entry and `generate` to that baseline's."""
    content = released()
    counts = {"prompts": 12, "identical_outputs": 12, "identical_to_generate": 12}
    content["environment"]["hardware"] = hardware
    content["results"][0] |= (
        counts | {"speedup": 2.0, "end_to_end_speedup": 1.9, "speedup_interval": [1.8, 2.2]} | changes
    )
    content["baselines"][1] |= counts | (generate or {})
    return Results.model_validate(content)


def test_released_results_open_whole_and_report(tmp_path, capsys):
    results = Results.read(RELEASED)
    assert results.content == released()
    assert results.results[0].categories["code"].acceptance_length == 1.25
    assert [entry.name for entry in results.baselines] == ["plain", "transformers generate"]
    assert results.chain == []
    assert results.shortfalls == []
    page = rendered(report_of({"": results}))
    assert "<title>draftsmith: " in page[:500]
    assert "drafts: dynamic trees; prompts: the bundled prompts;" in page
    print_report(report_of({"": results}, for_page=False))
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("head+lookup, auto tree"))
    assert "5 (1.7)" in row


@pytest.mark.parametrize("width", [40, 80, 120])
def test_a_narrow_terminal_loses_no_cell(width, monkeypatch, capsys):
    monkeypatch.setattr("draftsmith.eval.report.render.PIPED_WIDTH", width)
    results = results_with()
    metrics = results.best.categories["code"]
    results.best.tasks = {f"summarisation{number}": metrics for number in range(10)}
    print_report(report_of({"": results}, for_page=False))
    speeds, tasks, *_ = capsys.readouterr().out.split("\n\n")
    assert all(word in speeds for word in ("head+lookup,", "transformers", "2.00x (1.80-2.20)", "12/12"))
    assert all(word in tasks for word in ("head+lookup,", *results.best.tasks))
    assert max(map(len, tasks.splitlines()[1:])) <= width


def test_the_tree_is_drawn_with_each_node_inside_its_parent(tmp_path):
    content = released()
    words = ["root", "a", "b", "a1", "a2", "b1 and much more"]
    tree = {"tokens": [0] * 6, "words": words, "parents": [-1, 0, 0, 1, 1, 2], "sources": ["head"] * 6, "path": [0, 2]}
    content["examples"]["tree"] = tree
    page = rendered(report_of({"": Results.model_validate(content)}))
    drawn = [
        (node[2], page.count("<div", 0, node.start()) - page.count("</div", 0, node.start()), bool(node[1]))
        for node in re.finditer(r'<span class="node head (accepted)?">(.*?)</span>', page)
    ]
    assert [(word, nesting // 2 - 1) for word, nesting, _ in drawn] == [
        ("root", 0), ("a", 1), ("a1", 2), ("a2", 2), ("b", 1), ("b1·and·much…", 2)
    ]  # fmt: skip
    assert [word for word, _, accepted in drawn if accepted] == ["root", "b"]


def test_keys_of_a_later_release_are_kept(tmp_path):
    content = released() | {"later": [1]}
    content["results"][0]["later"] = 2
    (tmp_path / "results.json").write_text(json.dumps(content))
    assert Results.read(tmp_path).content == content


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda content: content.pop("examples"), "damaged at examples"),
        (lambda content: content["results"][0].pop("speedup"), "damaged at results.0.speedup"),
        (lambda content: content["baselines"][1].update(prompts="many"), "damaged at baselines.1.prompts"),
        (lambda content: content["results"][0].update(speedup_interval=[1]), "results.0.speedup_interval"),
        (lambda content: content["environment"].pop("hardware"), "damaged at environment.hardware"),
        (lambda content: content["config"].pop("eval"), "damaged at config.eval"),
        (lambda content: content["examples"]["tree"]["words"].pop(), "damaged at examples.tree"),
        (lambda content: content["training"][0].pop("loss"), "damaged at training.0.loss"),
        (lambda content: content.update(format_version="one"), "damaged at format_version"),
        (lambda content: content.update(format_version=2), "Upgrade draftsmith"),
        (lambda content: content.update(results=[]), "holds no evaluation"),
    ],
)
def test_damage_is_named(damage, said, tmp_path):
    content = released()
    damage(content)
    (tmp_path / "results.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=said):
        Results.read(tmp_path)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({}, "Worth deploying"),
        ({"speedup_interval": [0.9, 2.2]}, "No clear gain."),
        ({"speedup_interval": [0.5, 1.0]}, "Not worth deploying here."),
        ({"prompts": 9}, "Too few prompts to judge."),
        ({"prompts": 1, "speedup_interval": None}, "Too few prompts to judge."),
        ({"differences": [NEAR]}, "Worth deploying"),
        ({"generate": {"differences": [NEAR]}}, "Worth deploying"),
        ({"differences": [WIDE]}, "Check the differences first."),
        ({"differences": [WIDE], "prompts": 1}, "Check the differences first."),
    ],
)
def test_each_verdict_says_where_it_holds(changes, advice):
    results = results_with(**changes)
    first, _ = results.verdict.split(". ")
    assert (
        first.startswith(advice.rstrip("."))
        and "with the head and lookup, draftsmith answers 1.90x as fast on Abacus" in first
    )
    notes = " ".join(report_of({"": results}, for_page=False).notes)
    assert "vLLM, SGLang or llama.cpp is another matter" in notes and "eval.engine" in notes
    assert ("needs at least 10 prompts" in notes) == ("prompts" in changes)


def test_diverging_from_transformers_changes_the_verdict():
    results = results_with(generate={"differences": [WIDE] * 12}, identical_to_generate=0)
    assert results.verdict.startswith("Check the differences first")
    assert "12 of 12 outputs are identical, 0 to those of transformers" in results.verdict
    assert "transformers generate and plain decoding differ by more than rounding on 12 of 12" in results.faults[0]


def test_only_a_difference_beyond_rounding_fails_the_evaluation():
    assert not results_with(differences=[NEAR], generate={"differences": [NEAR]}).shortfalls
    assert results_with(differences=[WIDE]).shortfalls and results_with(generate={"differences": [WIDE]}).shortfalls


def test_the_tables_name_the_runtime(tmp_path, capsys):
    results = results_with()
    caption = "own decoder, with dynamic trees and lookup, on Abacus. Runtime: tuned (CPU kernel), in float32."
    print_report(report := report_of({"": results}, for_page=False))
    assert caption in capsys.readouterr().out.splitlines()[0]
    assert caption in rendered(report)


def test_a_merged_verdict_names_the_hardware_of_its_own_run():
    runs = {"lossy": results_with(lossy=True, speedup=9.0), "exact": results_with(hardware="Slide rule")}
    merged = merge(runs)
    assert "the head of exact and lookup, draftsmith answers 1.90x" in merged.verdict
    assert "on Slide rule" in merged.verdict
    assert any("hardware (lossy: Abacus; exact: Slide rule)" in warning for warning in merged.warnings)
    assert runs["exact"].content == results_with(hardware="Slide rule").content


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.0},
        {"top_p": 1.5},
        {"top_k": -1},
        {"max_new_tokens": 0},
        {"temperature": [0, 1e-45]},
        {"temperature": []},
        {"min_speedup": float("nan")},
        {"min_acceptance": float("nan")},
    ],
)
def test_absurd_settings_are_refused_at_once(settings):
    (key,) = settings
    with pytest.raises(UserError, match=f"^eval.{key} must be"):
        EvalConfig(**settings)
