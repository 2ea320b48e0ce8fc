"""Several heads in one evaluation, every turn of a chat, and what can be forwarded."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiny import make_head, write_rows

from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.eval import tuner
from draftsmith.eval.differences import find_difference
from draftsmith.eval.report import charts
from draftsmith.eval.results import Results
from draftsmith.files import read_json, read_lines
from draftsmith.heads.folder import save_head
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.train import tracking

QUICK = ["eval.max_new_tokens=8", "eval.baselines=[]", "target.dtype=float32"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_heads_meet_one_baseline_with_trees_tuned_on_one_timing(trained, target, cli, monkeypatch):
    monkeypatch.setattr(tuner, "EXAMPLES", 1)
    monkeypatch.setattr(tuner, "TRIAL_DOCUMENTS", 1)
    monkeypatch.setattr(tuner, "COST_REPEATS", 1)
    save_head(make_head(target, "medusa"), Path("lr0.01"))
    words = ["eval", f"eval.compare=[{trained},lr0.01]", "output_dir=both", "eval.limit=3", *QUICK]
    said = cli(*words, "eval.min_gain=50", status=1)
    results, turns = Results.read("both"), read_lines(Path("both/rounds.jsonl"))
    own, other = results.results
    assert (own.run, other.run, [entry.name for entry in results.baselines]) == ("trained", "lr0.01", ["plain"])
    first, second = map(read_json, Path("both/compared-tunings").iterdir())
    assert first["verify"] == second["verify"] and {own.nodes, other.nodes} == {first["nodes"], second["nodes"]}

    answers = [[turn["answers"][entry.name] for turn in turns] for entry in (own, other)]
    ours, theirs = (sum(one["first_seconds"] + one["seconds"] for one in side) for side in answers)
    pair = results.pair(own, other)
    assert pair.speedup == pytest.approx(theirs / ours) == pytest.approx(1 / results.pair(other, own).speedup)
    assert pair.speedup_interval[0] <= pair.speedup <= pair.speedup_interval[1]
    assert pair.acceptance_ratio == pytest.approx(own.acceptance_length / other.acceptance_length)
    assert f"Against lr0.01, trained has gain {pair.speedup:.2f}, below eval.min_gain=50" in said.err
    results.config.eval.min_gain = pair.speedup
    assert not results.shortfalls and results.best is own

    lines = []
    monkeypatch.setattr(charts, "_render", lambda axes: lines.extend(axes.get_legend_handles_labels()[1]))
    charts.speed_by_tree_size(results.results, [])
    assert lines == ["trained: head+lookup", "lr0.01: head+lookup"]


def test_with_its_own_head_set_aside_a_run_compares_the_listed_ones(trained, target, cli):
    shutil.copytree(trained / "head", "own/head")
    save_head(make_head(target, "medusa"), Path("other"))
    words = [f"eval.compare=[{trained},other]", "drafter.head=null", "tree.nodes=2", "eval.limit=1"]
    cli("eval", "output_dir=own", *words, *QUICK)
    assert list(Results.read("own").heads) == ["trained", "other"]


def test_every_turn_is_evaluated_and_the_result_can_be_forwarded(trained, cli, monkeypatch):
    logged = {}
    tracker = SimpleNamespace(
        run=SimpleNamespace(summary={}, config=SimpleNamespace(update=lambda used, **_: logged.update(used))),
        log=logged.update,
        log_table=lambda name, columns, rows: logged.update({name: columns}),
        start=lambda: None,
        finish=lambda: None,
    )
    tracker.run.define_metric = lambda *_, **__: None
    monkeypatch.setattr(tracking, "WandBTracker", lambda project, **options: logged.update(options) or tracker)
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(Html=lambda page, **_: page))
    track = ["track.wandb=true", "track.name=monday", "track.group=weekly", "track.tags=[lora]"]
    chat = [{"role": role, "content": f"secret {n}"} for n, role in enumerate(["user", "assistant"] * 2)]
    rows = [
        {"messages": chat, "category": "writing"},
        {"prompt": "a", "category": "coding"},
        {"prompt": "b", "category": "rag"},
    ]
    path = write_rows(Path("chats.jsonl"), rows)
    said = cli(
        "eval", f"drafter.head={trained}", f"eval.path={path}", "output_dir=lr0.01", "tree.nodes=4", *QUICK, *track
    )

    assert [(turn["turn"], turn["prompt"]) for turn in read_lines(Path("lr0.01/rounds.jsonl"))][:2] == [
        (1, "secret 0"),
        (2, "secret 2"),
    ]
    results = Results.read("lr0.01")
    entry, markdown = results.best, Path("lr0.01/report.md").read_text()
    assert {name: one.prompts for name, one in entry.turns.items()} == {"first": 3, "later": 1}
    speedups = [f"{one.end_to_end_speedup:.2f}x" for one in (entry.tasks["mt_bench"], entry.tasks["rag"], entry)]
    cells = [*speedups[:2], f"{entry.acceptance_length:.2f}", speedups[2]]
    assert " ".join(cells) in " ".join(said.out.split()) and " | ".join(cells) in markdown
    first, second = results.verdict.split(". ")
    assert speedups[2] in first and "median" in second and "95th percentile" in second and results.verdict in markdown

    assert (logged["name"], logged["group"], logged["tags"], logged["tree"]["nodes"]) == (
        "monday",
        "weekly",
        ["lora"],
        4,
    )
    assert logged["eval/By task"] == ["decoder", "multi-turn", "RAG", "mean accepted", "overall"]
    assert "By task" in logged["eval/report"] and "secret" not in str(logged)
    shutil.copytree("lr0.01", "lr0.02")
    assert "lr0.02: head+lookup" in cli("report", "lr0.01", "lr0.02", "output_dir=again").out


def test_a_sampled_difference_is_a_near_tie_only_if_rounding_could_flip_it(target):
    llm = LLM(DrafterWeights(target, NamedDrafters()), TreeConfig(nodes=1))
    prompt, params = [5, 6, 7], SamplingParams(1, temperature=0.7, top_k=0, top_p=1.0, seed=3)
    (chosen,) = next(llm.generate_rounds(prompt, params)).tokens
    rival = (chosen + 1) % target.spec.vocab_size
    found = find_difference(target, prompt, [rival], [chosen], params)
    assert not found["near_tie"]
    # The gap is just what the rival lacks to be drawn.
    for factor, drawn in ((0.98, chosen), (1.02, rival)):
        biased = SamplingParams(1, 0.7, 0, 1.0, 3, logit_bias={rival: factor * found["logit_gap"]})
        assert next(llm.generate_rounds(prompt, biased)).tokens == [drawn]
