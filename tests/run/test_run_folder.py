"""A run lives longer than one command: it grows, it is moved, and it shares its folder with the user's files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import PINNED
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import make_model, make_tokenizer, write_rows

from draftsmith import Run
from draftsmith.data.build import Builder
from draftsmith.data.store import Store
from draftsmith.files import exclusive, read_json, read_lines
from draftsmith.train.checkpoints import Checkpoints

SMALL = [*PINNED, "data.max_new_tokens=12", "data.max_length=96", "train.batch_tokens=64"]
SHORT_EVAL = ["eval.limit=1", "eval.max_new_tokens=4", "tree.nodes=2"]


@pytest.fixture(autouse=True)
def project(model_dir, tmp_path, monkeypatch):
    """The working directory, with `model/` and `logs/day1.jsonl`."""
    shutil.copytree(model_dir, tmp_path / "project/model")
    monkeypatch.chdir(tmp_path / "project")
    Path("logs").mkdir()
    write_day(1)
    return tmp_path / "project"


@pytest.fixture
def train(cli):
    return lambda *words, status=0: cli("train", "target.name=model", *SMALL, *words, status=status)


@pytest.fixture
def made_rows(monkeypatch):
    """The text of each row that the target answers."""
    made = []

    def rows(*arguments, real=Builder.rows):
        for documents in real(*arguments):
            made.append(make_tokenizer().decode(documents[0].tokens))
            yield documents

    monkeypatch.setattr(Builder, "rows", rows)
    return made


def write_day(day, count=8):
    return write_rows(Path(f"logs/day{day}.jsonl"), [{"prompt": f"day {day}, {number}"} for number in range(count)])


def metrics(folder):
    return read_lines(Path(folder, "metrics.jsonl"))


def final_tensors(folder):
    return Checkpoints(Path(folder, "checkpoints")).newest().tensors()


def stop_at(step, folder):
    """Make a run that saved every step look as if it had been killed after `step`."""
    for checkpoint in Path(folder, "checkpoints").glob("step-*"):
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_more_steps_go_on_from_where_the_run_stopped(train, cli):
    train("data.path=logs", "head=medusa", "train.max_steps=10", "train.lr=0.01", "output_dir=a")
    first = metrics("a")
    assert "Resuming from step 10" in cli("train", "output_dir=a", "train.max_steps=20").err
    lines = metrics("a")
    assert lines[:10] == first and [line["step"] for line in lines] == list(range(1, 21))
    # The rate warms up again, to that of a 20-step run.
    assert lines[10]["lr"] < lines[11]["lr"] == pytest.approx(0.01 * (1 - 11 / 20))
    assert lines[-1]["loss"] < first[-1]["loss"] and "acceptance_length" in lines[-1]
    assert "already finished, at step 20" in cli("train", "output_dir=a").err
    assert "already made 20 steps" in cli("train", "output_dir=a", "train.max_steps=15", status=2).err
    assert "head._target_ was" in cli("train", "output_dir=a", "head=hydra", "train.max_steps=30", status=2).err
    assert metrics("a") == lines and Run("a").train().steps == 20


def test_more_steps_get_more_invented_rows_and_keep_the_head(train, made_rows):
    train("train.max_steps=4", "head.vocab_size=auto", "output_dir=a")
    options = read_json(Path("a/head/config.json"))["head"]
    assert len(made_rows) == 64
    train("train.max_steps=36", "output_dir=a")
    assert len(made_rows) == len(Store(Path("a/data")).entries) == 86
    head = read_json(Path("a/head/config.json"))
    assert (
        head["head"] == options and Checkpoints(Path("a/checkpoints")).newest().data == Store(Path("a/data")).identity
    )


def test_a_longer_run_resumes_to_the_same_end(train):
    for folder in "ab":
        train("data.path=logs", "train.max_steps=4", "train.save_every=1", f"output_dir={folder}")
        train("train.max_steps=8", f"output_dir={folder}")
    stop_at(7, "b")
    assert "Resuming from step 7" in train("output_dir=b").err
    torch.testing.assert_close(final_tensors("a"), final_tensors("b"), atol=0, rtol=0)


def test_a_longer_run_keeps_its_earlier_head_if_that_was_better(train):
    train("data.path=logs", "train.max_steps=4", "output_dir=a")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("draftsmith.train.best_head.validate", lambda *_: {"chain_acceptance_length": 0.5})
        train("train.max_steps=12", "output_dir=a")
    assert read_json(Path("a/head/config.json"))["training"]["step"] <= 4


@pytest.mark.parametrize("store", ["a/data", "elsewhere"])
def test_a_budget_covers_data_and_training_and_a_larger_one_goes_on(store, train):
    def seconds():
        return Store(Path(store)).seconds, Checkpoints(Path("a/checkpoints")).newest().plan.schedule.seconds

    write_day(1, 5000)
    words = [f"data.store={store}", "data.path=logs", "output_dir=a", "data.batch_size=2"]
    train(*words, "budget=1s")
    (data, training), steps, rows = seconds(), len(metrics("a")), len(Store(Path(store)).entries)
    assert data > 0 and training == pytest.approx(max(1 - data, 0.15))
    spent = metrics("a")[-1]["seconds"]
    assert f"Resuming from step {steps}" in train(*words, "budget=5s", f"data.rows={rows + 100}").err
    assert len(metrics("a")) > steps and len(Store(Path(store)).entries) > rows
    more_data, all_training = seconds()
    assert all_training == pytest.approx(spent + max(4 - (more_data - data), 0.6), abs=0.01)
    assert "already used up" in train(*words, "budget=0.1s", status=2).err


def test_a_larger_budget_goes_on_after_the_last_epoch(train):
    train("data.path=logs", "budget=5m", "output_dir=a")
    assert 20 <= metrics("a")[-1]["epoch"] < 22
    assert "train.max_epochs=20" in train("budget=10m", "train.max_epochs=20", "output_dir=a", status=2).err
    train("budget=10m", "output_dir=a")
    assert 40 <= metrics("a")[-1]["epoch"] < 44


@pytest.mark.parametrize("path", ["logs", "logs/*.jsonl"])
def test_a_new_file_is_added_and_no_old_row_is_made_again(path, cli, made_rows):
    words = ["data", "target.name=model", *SMALL, f"data.path={path}", "output_dir=a"]
    cli(*words)
    old_shards = {shard: shard.read_bytes() for shard in Path("a/data").glob("shard-*")}
    for day, rows in ((0, 11), (2, 14)):
        write_day(day, 3)
        assert f"{rows} rows read" in cli(*words).err
    Path("logs/day1.jsonl").rename("logs/rotated.jsonl")
    Path("logs/day0.jsonl").unlink()
    write_rows(Path("logs/day1.jsonl"), [{"prompt": "after rotating"}])
    assert "15 rows read" in cli(*words).err and "Loaded" not in cli(*words).err
    assert len(made_rows) == len(set(made_rows)) == 15
    assert {shard: shard.read_bytes() for shard in old_shards} == old_shards


def test_a_new_file_gets_time_although_the_budget_is_spent(cli):
    words = ["data", "target.name=model", *SMALL, "data.path=logs", "output_dir=a", "data.batch_size=1"]
    write_day(1, 2000)
    cli(*words, "budget=0.2s")
    write_day(2)
    cli(*words, "budget=0.2s")
    store = Store(Path("a/data"))
    assert "day 2" in make_tokenizer().decode(store.read(store.entries[-1]).tokens)


def test_files_that_cannot_be_added_are_named(cli):
    words = ["data", "target.name=model", *SMALL, "output_dir=a"]
    cli(*words, "data.path=logs")
    write_day(2)
    assert "Raise that to add day2.jsonl" in cli(*words, "data.path=logs", "data.rows=8").err
    assert "its prompts are not those of data.path" in cli(*words, "data.path=logs/day2.jsonl", status=2).err
    write_day(1, 9)
    assert "day1.jsonl has changed" in cli(*words, "data.path=logs", status=2).err
    assert len(Store(Path("a/data")).entries) == 8


@pytest.mark.parametrize("more", [["data.path=logs", "data.rows=16"], ["data.rows=24"]])
def test_other_runs_still_resume_when_their_store_grows(more, train, cli):
    data = [*more[:-1], "data.store=store"]
    cli("data", "target.name=model", *SMALL, *data, "data.rows=8", "output_dir=maker")
    for folder in ("whole", "a"):
        train(*data, "data.rows=8", "train.max_steps=6", "train.save_every=1", f"output_dir={folder}")
    stop_at(5, "a")
    write_day(2)
    train(*data, more[-1], "train.max_steps=2", "output_dir=b")
    said = train("output_dir=a").err
    assert "Resuming from step 5" in said and "newer ones" in said
    torch.testing.assert_close(final_tensors("a"), final_tensors("whole"), atol=0, rtol=0)
    train("train.max_steps=8", "output_dir=a")
    assert Checkpoints(Path("a/checkpoints")).newest().data == Store(Path("store")).identity


@pytest.mark.parametrize("moved", ["nothing", "the run", "the project"])
def test_a_run_works_from_anywhere_and_after_a_move(moved, project, tmp_path, cli, monkeypatch):
    Path("model").rename("base + sft")
    lora = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(make_model(), lora).save_pretrained("adapter")
    words = ["target.name=base + sft", "target.adapter=adapter", "data.path=logs/*.jsonl", "train.max_steps=2"]
    cli("train", *words, *SMALL, "output_dir=runs/a")
    folder = project / "runs/a"
    monkeypatch.chdir(tmp_path)
    if moved == "the run":
        folder = folder.rename(tmp_path / "archived")
    elif moved == "the project":
        project = project.rename(tmp_path / "renamed")
        folder = project / "runs/a"
    write_rows(project / "logs/day2.jsonl", [{"prompt": "new"}])

    assert (
        f"Loaded {project / 'base + sft'} + {project / 'adapter'}"
        in cli("generate", f"drafter.head={folder}", "prompt=a", "generate.max_new_tokens=2").err
    )
    assert "9 rows read" in cli("train", f"output_dir={folder}", "train.max_steps=4").err
    results = Run(folder, settings={"eval.max_new_tokens": 4}).evaluate(["new", "other"])
    assert "Left out 1 of 2 prompts" in results.warnings[0] and metrics(folder)[-1]["step"] == 4


def test_a_home_folder_is_expanded_and_the_export_names_the_whole_path(project, cli, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    cli("train", "target.name=~/model", *SMALL, "data.path=~/logs", "train.max_steps=1", "output_dir=~/a")
    monkeypatch.chdir("logs")
    assert f"vllm serve {project / 'model'} " in cli("export", "output_dir=../a", "export.format=vllm").out


def test_a_run_goes_on_without_its_first_head_and_its_files(train, cli):
    train("data.path=logs", "train.max_steps=1", "output_dir=base")
    train("data.path=logs", "train.init_from=base/head", "train.lora_rank=2", "train.max_steps=2", "output_dir=a")
    train("data.path=logs", "train.max_steps=2", "output_dir=other")
    assert "train.init_from was" in train("train.init_from=other/head", "output_dir=a", status=2).err
    shutil.rmtree("base")
    write_day(2)
    assert "16 rows read" in cli("train", "output_dir=a", "train.max_steps=3").err
    shutil.rmtree("logs")
    assert "Resuming from step 3" in cli("train", "output_dir=a", "train.max_steps=4").err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.jsonl", '{"step": 100, "loss": 0.5}\n'),
        ("results.json", '{"mmlu": 0.61}'),
        ("report.html", "<title>Mine</title>"),
        ("rounds.jsonl", '{"round": 1}\n'),
        ("tuning.json", '{"lr": 0.1}'),
        ("draftsmith.json", "{}"),
        ("checkpoints/step-100/weights", "mine"),
        ("head/notes.txt", "mine"),
        ("data/prompts.jsonl", '{"prompt": "mine"}\n'),
    ],
)
def test_the_users_files_stop_a_run_before_it_writes_anything(name, content, cli):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text(content)
    said = cli("run", "target.name=model", *SMALL, "train.max_steps=1", "output_dir=out", status=2).err
    assert name.split("/")[0] in said and "delete" not in said.lower()
    assert contents("out") == {Path("out", name): content.encode()}


def test_files_that_the_user_adds_to_a_run_are_kept_too(train, cli):
    train("data.path=logs", "train.max_steps=1", "output_dir=a")
    for name, command in (("results.json", "eval"), ("tuning.json", "tune"), ("head/README.md", "train")):
        Path("a", name).write_text("mine")
        assert "did not write" in cli(command, "output_dir=a", "train.max_steps=2", status=2).err
        Path("a", name).unlink()


@pytest.mark.parametrize("edited", [False, True])
def test_the_users_config_is_read_and_left_alone(edited, train, cli):
    Path("a").mkdir()
    if edited:
        train("data.path=logs", "train.max_steps=1", "output_dir=a")
        text = Path("a/config.yaml").read_text().replace("max_steps: 1", "max_steps: 2")
    else:
        text = "# mine\ndata:\n  path: logs\ntrain:\n  max_steps: 2\n"
    Path("a/config.yaml").write_text(text)
    assert "is left as it is" in train("--config", "a/config.yaml", "output_dir=a").err
    cli("train", "output_dir=a", "train.max_steps=3")
    assert metrics("a")[-1]["step"] == 3
    assert Path("a/config.yaml").read_text() == text


def test_a_run_in_the_prompts_own_folder_does_not_read_itself(cli):
    words = ["run", "target.name=model", *SMALL, *SHORT_EVAL, "data.path=logs", "output_dir=logs"]
    cli(*words, "train.max_steps=1")
    Run("logs", settings={"data.store": "logs/other"}).make_data(["given"])
    assert "8 rows read" in cli(*words, "train.max_steps=2").err
    assert len(list(Path("logs/earlier-evals").glob("*/results.json"))) == 1


def test_a_mistyped_store_is_refused(train, cli):
    train("data.path=logs", "train.max_steps=1", "output_dir=a")
    words = ["data.store=a/dta", "data.rows=2", "train.max_steps=1", "output_dir=b"]
    assert "There is no store at a/dta. Did you mean a/data?" in train(*words, status=2).err
    assert "There is no store at a/dta" in cli("tune", "output_dir=a", "data.store=a/dta", status=2).err
    assert not Path("a/dta").exists()
    cli("data", "target.name=model", *SMALL, *words)
    assert "2 rows read" in train(*words).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.rows=120", "Stopped at data.rows=120; 80 more prompts were not used."),
        ("train.max_steps=1", "Stopped at the rows that train.max_steps needs; 136 more"),
        ("budget=0.001s", "Stopped at the data's share of the budget; "),
    ],
)
def test_data_says_which_limit_stopped_it(words, message, cli):
    write_day(1, 200)
    assert message in cli("data", "target.name=model", *SMALL, "data.path=logs", "output_dir=a", words).err


def test_a_damaged_head_is_written_again(train):
    train("data.path=logs", "train.max_steps=2", "train.evaluations=1", "output_dir=a")
    weights = Path("a/head/model.safetensors")
    before = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "missing or damaged" in train("output_dir=a").err
    torch.testing.assert_close(load_file(weights), before, atol=0, rtol=0)


def test_a_newer_checkpoint_is_not_taken_for_a_damaged_one(train):
    train("data.path=logs", "train.max_steps=2", "train.save_every=1", "output_dir=a")
    state = Path("a/checkpoints/step-000000002/state.json")
    state.write_text(json.dumps(read_json(state) | {"format_version": 99}))
    assert "Upgrade draftsmith" in train("output_dir=a", status=2).err


@pytest.mark.parametrize("copied", [False, True])
def test_a_saved_config_stands_for_its_run_wherever_that_is(copied, train, cli, project, tmp_path, monkeypatch):
    project = project.rename(tmp_path / "a [b] c")
    monkeypatch.chdir(project)
    train("data.path=logs/*.jsonl", "data.store=store", "train.max_steps=2", "output_dir=a")
    before = contents(project)
    monkeypatch.chdir((shutil.copytree if copied else shutil.move)(project, tmp_path / "there"))
    write_day(2)
    said = cli("train", "--config", "a/config.yaml", "budget=5m").err
    assert "Resuming from step 2" in said and "16 rows read" in said and metrics("a")[-1]["step"] > 2
    assert contents(project) == (before if copied else {})


def test_data_settings_hold_for_the_training_that_follows(cli):
    cli("data", "target.name=model", *SMALL, "data.path=logs", "seed=5", "output_dir=a")
    cli("train", "output_dir=a", "train.max_steps=2")
    write_day(2)
    assert "16 rows read" in cli("train", "output_dir=a", "train.max_steps=4").err
    assert "16 rows read" in cli("data", "output_dir=a").err
    assert Checkpoints(Path("a/checkpoints")).newest().plan.seed == 0


def test_a_small_new_file_is_trained_on(cli):
    words = ["data", "target.name=model", *SMALL, "data.path=logs", "output_dir=a", "data.max_new_tokens=2"]
    write_day(1, 200)
    cli(*words)
    _, held_out = Store(Path("a/data")).split()
    write_day(2, 6)
    cli(*words)
    assert Store(Path("a/data")).split()[1] == held_out
    write_day(3, 64)
    cli(*words)
    training, newer = Store(Path("a/data")).split()
    assert newer[8:] == held_out and len(training) + len(newer) == 270


@pytest.mark.parametrize("name", ["day1.jsonl", "renamed.jsonl", "half-written.jsonl"])
def test_an_edited_or_broken_file_is_refused_until_the_store_is_taken_as_it_is(name, train, cli):
    train("data.path=logs", "train.max_steps=2", "output_dir=a")
    if name == "half-written.jsonl":
        Path("logs", name).write_text('{"prompt": "cut')
    else:
        write_day(1, 9).rename(Path("logs", name))
    assert name in cli("data", "output_dir=a", status=2).err
    assert name in cli("train", "output_dir=a", "train.max_steps=3", status=2).err
    assert len(metrics("a")) == 2
    said = cli("train", "output_dir=a", "train.max_steps=3", "data.path=null").err
    assert "8 rows read" in said and "Resuming from step 2" in said


def test_a_run_that_borrows_a_store_resumes_while_its_maker_grows_it(train, cli, monkeypatch):
    cli("data", "target.name=model", *SMALL, "data.store=store", "data.rows=8", "output_dir=maker")
    train("data.store=store", "data.rows=8", "train.max_steps=1", "output_dir=maker")
    train("data.store=store", "train.max_steps=2", "output_dir=a")

    def interrupted(*arguments, real=Builder.rows):
        yield next(real(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Builder, "rows", interrupted)
        cli("data", "output_dir=maker", "data.rows=20", status=130)
    with exclusive(Path("store")):
        assert "Resuming from step 2" in train("train.max_steps=3", "output_dir=a").err
    Path("maker").rename("moved")
    assert "20 rows read" in cli("train", "output_dir=moved").err
    assert "20 rows read" in train("train.max_steps=40", "output_dir=a").err
    assert "64 rows read" in cli("train", "output_dir=moved", "data.rows=null", "train.max_steps=2").err


def test_a_head_folder_under_version_control_is_not_replaced(train):
    train("data.path=logs", "train.max_steps=1", "output_dir=a")
    Path("a/head/.gitattributes").write_text("mine")
    assert "already finished" in train("output_dir=a").err
    assert "did not write" in train("train.max_steps=2", "output_dir=a", status=2).err
