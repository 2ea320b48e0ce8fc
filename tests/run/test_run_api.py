"""`draftsmith.Run`, as a program uses it."""

import itertools
import subprocess

import datasets
import hydra
import pytest
import torch
from nightly import nightly
from safetensors.torch import load_file
from subclassed import Narrow, Subclassed
from tiny import make_model, make_tokenizer, reference, write_rows

import draftsmith
from draftsmith import Run, UserError
from draftsmith.data.store import Store
from draftsmith.files import read_json, read_lines
from draftsmith.heads.folder import load_head
from draftsmith.train.checkpoints import Checkpoints

SETTINGS = {
    "target.device": "cpu",
    "train": {"precision": "float32", "optimizer": "muon", "batch_tokens": 64, "max_steps": 4},
    "data.max_new_tokens": 12,
    "data.max_length": 96,
    "eval.max_new_tokens": 8,
    "eval.baselines": (),
    "tree.nodes": 4,
}
PROMPTS = [f"Prompt {number}" for number in range(12)]


def texts_in(folder):
    store = Store(folder)
    return [make_tokenizer().decode(store.read(entry).tokens) for entry in store.entries]


def test_the_whole_job_returns_values_and_prints_nothing(model_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, lines = Run("runs/a", target=model_dir, head="eagle3", settings=SETTINGS), []
    assert not (tmp_path / "runs").exists()
    monkeypatch.chdir(model_dir)
    assert run.make_data(PROMPTS).rows_kept == 12
    state = torch.get_rng_state()
    trained = run.train(on_step=lines.append)
    assert torch.equal(state, torch.get_rng_state())
    assert (trained.head, trained.steps) == (tmp_path / "runs/a/head", 4)
    assert lines == read_lines(run.folder / "metrics.jsonl") and len(texts_in(run.folder / "data")) == 12
    assert run.tune().nodes == read_json(run.folder / "tuning.json")["nodes"]
    (entry,) = run.evaluate(["Who?", [{"role": "user", "content": "Why?"}]]).results
    assert (entry.prompts, entry.identical_outputs) == (2, 2)
    assert entry.acceptance_length == read_json(run.folder / "results.json")["results"][0]["acceptance_length"]
    exported = run.export("vllm")
    assert (exported.folder / "model.safetensors").exists() and f"vllm serve {model_dir} " in exported.command
    decoder = run.decoder()
    assert decoder.generate([5, 6, 7], 9).tokens == reference(decoder.model, [5, 6, 7], 9)
    assert capsys.readouterr().out == ""


def test_it_trains_what_the_command_line_does(model_dir, tmp_path, cli):
    settings = {"target.device": "cpu", "data.rows": 8, "data.max_new_tokens": 12, "train.max_steps": 3}
    Run(tmp_path / "a", model_dir, "dspark", settings=settings).train()
    words = [f"{key}={value}" for key, value in settings.items()]
    cli("train", f"target.name={model_dir}", "head=dspark", *words, f"output_dir={tmp_path / 'b'}")
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "head/model.safetensors") for name in "ab"), atol=0, rtol=0
    )


def test_prompts_of_every_kind_join_the_store_once(model_dir, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "from a file"}])
    run = Run(tmp_path / "run", model_dir, settings=SETTINGS | {"data.path": path})
    assert run.make_data().rows_kept == 1
    assert run.make_data(["one", "${two}"]).rows_kept == 3
    assert run.make_data(["one", "${two}", [{"role": "user", "content": "three"}]]).rows_kept == 4
    assert run.make_data(datasets.Dataset.from_dict({"question": ["four"]})).rows_kept == 5
    Run(tmp_path / "run").train()
    texts = texts_in(tmp_path / "run/data")
    assert [sum(f"user\n{word}<" in text for text in texts) for word in ("one", "${two}", "three", "four")] == [1] * 4


def test_a_loaded_model_is_a_target_and_is_left_as_it_was(model_dir, tmp_path):
    model = make_model()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    run = Run(tmp_path, model, settings=SETTINGS, tokenizer=make_tokenizer())
    run.make_data(PROMPTS)
    run.train()
    assert run.decoder().model is model and all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
    # The same weights from their files go on with the run. Other weights do not.
    assert Run(tmp_path, model_dir, settings={"train.max_steps": 6}).train().steps == 6
    with pytest.raises(UserError, match="the model's weights differ"):
        Run(tmp_path, make_model(seed=1), settings={"train.max_steps": 8}, tokenizer=make_tokenizer()).train()


def test_a_run_follows_its_loaded_model_as_that_changes(tmp_path):
    model = make_model()
    run = Run(tmp_path, model, settings=SETTINGS, tokenizer=make_tokenizer())
    run.make_data(["a", "b"])
    model.load_state_dict(make_model(seed=1).state_dict())
    assert run.decoder().generate([5, 6, 7], 9).tokens == reference(model, [5, 6, 7], 9)
    with pytest.raises(UserError, match="the model's weights differ"):
        run.make_data(["refused"])
    assert not any("refused" in path.read_text() for path in tmp_path.glob("data/given-prompts/*"))


def test_data_made_under_a_budget_is_charged_to_it(model_dir, tmp_path):
    settings = {"data.store": tmp_path / "store", "data.max_new_tokens": 12, "train.max_epochs": 1}
    run = Run(tmp_path / "a", model_dir, budget="5m", settings=settings)
    seconds = run.make_data(PROMPTS).seconds
    run.train()
    schedule = Checkpoints(tmp_path / "a/checkpoints").newest().plan.schedule
    assert schedule.seconds < 300 and schedule.seconds == pytest.approx(300 - seconds, abs=0.06)


def test_data_made_without_a_budget_is_not_charged_to_the_default_one(model_dir, tmp_path):
    run = Run(tmp_path, model_dir, settings={"data.max_new_tokens": 12, "train.max_epochs": 1})
    run.make_data(PROMPTS)
    run.train()
    assert Checkpoints(tmp_path / "checkpoints").newest().plan.schedule.seconds == 600  # to the last digit


def test_a_callback_that_raises_stops_the_run_and_loses_no_step(model_dir, tmp_path):
    def stop_at_two(line):
        if line["step"] == 2:
            raise TimeoutError

    for name in "ab":
        Run(tmp_path / name, model_dir, settings=SETTINGS).make_data(PROMPTS)
    with pytest.raises(TimeoutError):
        Run(tmp_path / "a").train(stop_at_two)
    steps = []
    Run(tmp_path / "a").train(lambda line: steps.append(line["step"]))
    Run(tmp_path / "b").train()
    assert steps == [3, 4]
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "head/model.safetensors") for name in "ab"), atol=0, rtol=0
    )


def test_a_subclass_gets_its_parents_whole_recipe(trained, tmp_path):
    settings = SETTINGS | {"data.store": trained / "data"}
    settings = {key: value for key, value in settings.items() if not key.startswith("data.max")}
    heads = {}
    for name, head in (("parent", "eagle3"), ("child", Subclassed), ("narrow", Narrow)):
        heads[name] = Run(tmp_path / name, head=head, settings=settings).train().head
    torch.testing.assert_close(*(load_head(heads[name]).state_dict() for name in ("parent", "child")), atol=0, rtol=0)
    recipes = [read_json(head / "config.json")["training"]["recipe"] for head in heads.values()]
    assert recipes[0] == recipes[1] == recipes[2] and recipes[0]["freeze_output"]
    assert len(load_head(heads["narrow"]).vocabulary) == 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder, model: Run(folder, model, settings={"train.lrr": 1}), "Did you mean train.lr"),
        (lambda folder, model: Run(folder, model, settings={"train.lr": "fast"}), "Bad value for train.lr"),
        (lambda folder, model: Run(folder, model, settings=["seed=1"]), "takes a dict"),
        (lambda folder, model: Run(folder, model, settings={"dry_run": True}), "for the command line"),
        (lambda folder, model: Run(folder, model, budget="1m", settings={"budget": "2m"}), "given twice"),
        (lambda folder, model: Run(folder, model, budget=60), "with a unit"),
        (lambda folder, model: Run(folder, model, head="egle3"), "Did you mean eagle3"),
        (lambda folder, model: Run(folder, model, head=dict), "is not a head"),
        (lambda folder, model: Run(folder, object()), "a hub id, a folder"),
        (lambda folder, model: Run(None), "needs its folder"),
        (lambda folder, model: Run(folder).train(), "No model was named"),
        (lambda folder, model: Run(folder, model).make_data("one prompt"), "Put it in a list"),
        (lambda folder, model: Run(folder, model).make_data(["a", {"x": 1}]), r"prompts\[1\]: no prompt"),
        (lambda folder, model: Run(folder, model).export("vllm"), "There is no head"),
        (lambda folder, model: Run(model / "config.json/run", model).train(), "Check the path"),
    ],
)
def test_mistakes_raise_user_errors(call, message, model_dir, tmp_path):
    with pytest.raises(UserError, match=message):
        call(tmp_path / "run", model_dir)


def test_permissions_are_not_remembered(model_dir, tmp_path):
    risky = {"target.trust_remote_code": True, "export.push_to": "someone/head", "track.wandb": True}
    Run(tmp_path, model_dir, settings=SETTINGS | risky).make_data(PROMPTS)
    config = Run(tmp_path)._workspace.settings.config
    assert (config.target.trust_remote_code, config.export.push_to, config.track.wandb) == (False, None, False)
    assert (config.tree.nodes, config.train.max_steps) == (4, 4)


def test_it_works_inside_a_hydra_program(model_dir, tmp_path):
    (tmp_path / "mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        Run(tmp_path / "run", model_dir, "medusa")
        assert hydra.compose("mine").answer == 42


def test_the_nightly_job_deploys_only_a_better_head(model_dir, tmp_path, monkeypatch):
    draftsmith.load(model_dir)  # building the CPU kernel is the one subprocess that there may be
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr(Run, "tune", lambda run: None)
    # Time is counted in passes of the target, so that the gate does not depend on this machine's load.
    monkeypatch.setattr("draftsmith.engine.engine.steady_clock", itertools.count().__next__)
    settings = {key: value for key, value in SETTINGS.items() if key != "train"} | {"eval.max_new_tokens": 12}
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Prompt {number}"} for number in range(50)])
    held_out = write_rows(tmp_path / "held-out.jsonl", [{"prompt": f"Prompt {number}"} for number in range(50, 56)])
    live = tmp_path / "live"

    def night(name, **train):
        is_deployed = nightly(str(model_dir), prompts, held_out, tmp_path / name, live, settings | {"train": train})
        return is_deployed, live.resolve().name

    assert night("first", max_steps=1, fitted_start=False) == (True, "first")
    assert night("idle", max_steps=1, lr=0) == (False, "first")
    assert night("better", max_steps=40, lr=0.02, batch_tokens=128) == (True, "better")
