"""Hydra's own habits: config folders, defaults lists, interpolation, `--cfg`, and sweeps with its plugins."""

import re
from pathlib import Path

import pytest
import yaml
from conftest import SMALL_DATA

from draftsmith import UserError
from draftsmith.data.store import Store
from draftsmith.run import run
from draftsmith.train import best_head
from draftsmith.train.best_head import SCORE, training_notes

CONFIGS = {
    "team.yaml": "root: /data\ntarget: {adapter: '${root}/lora'}\ntrain: {lr: 1e-3, clip: 2}",
    "exp.yaml": "defaults: [team, {head: medusa}, {data: support}, _self_]\nseed: 3",
    "data/support.yaml": "path: support.jsonl",
    "data/code.yaml": "path: code.jsonl",
    "head/deep.yaml": "_target_: draftsmith.heads.medusa.Medusa\ndepth: 7",
    "experiment/fast.yaml": "# @package _global_\ndefaults: [{override /head: hydra}]\nbudget: 1m",
    "broken.yaml": "defaults: [absent]",
    "named.yaml": "head: medusa",
    "includes.yaml": "defaults: [named]",
    "needs.yaml": "output_dir: ???",
    "typo.yaml": "trian: {lr: 1}",
    "sparse.yaml": "recipe: qwen3-8b\ntrain:\n  # lr: 1\ndata:\n  columns:\n  rows: 5",
    "yes.yaml": "on: 1",
    "number.yaml": "head: 3",
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in CONFIGS.items():
        Path("conf", name).parent.mkdir(exist_ok=True, parents=True)
        Path("conf", name).write_text(text)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--config conf/exp.yaml", {"target.adapter": "/data/lora", "head._target_": ".*Medusa", "seed": "3"}),
        ("-cd conf -cn exp data=code head=deep", {"data.path": "code.jsonl", "head.depth": "7", "train.lr": "0.001"}),
        (
            "-cd conf -cn exp ~train.clip ++train.lr=0.5 root=/other",
            {"train.clip": "1.0", "target.adapter": "/other/lora"},
        ),
        ("-cd conf +experiment=fast +train.lr=2e-3", {"head._target_": ".*Hydra", "budget": "1m", "train.lr": "0.002"}),
        ("train.lr=1e-3 output_dir=runs/lr${train.lr}", {"output_dir": "runs/lr0.001"}),
        ("output_dir=${hydra:runtime.choices.head}-${seed}-${head.shape}", {"output_dir": "eagle3-0-auto"}),
        ("recipe=qwen3-8b target.template_args.mode=x", {"head.steps": "5", "target.template_args.mode": "x"}),
        ("--config conf/sparse.yaml train.lr=0.5", {"train.lr": "0.5", "data.rows": "5", "budget": "4h"}),
        ("--config conf/sparse.yaml recipe=null", {"data.rows": "5", "budget": "None"}),
        ("--config conf/named.yaml head=null recipe=null", {"head._target_": ".*Eagle3"}),
        ("dry_run=${oc.env:NO_SUCH_VARIABLE,'false'}", {"dry_run": "False"}),
    ],
)
def test_configs_compose_as_in_any_hydra_program(words, expected, cli):
    shown = yaml.safe_load(cli("train", "--cfg", "job", "--resolve", *words.split()).out)
    for key, pattern in expected.items():
        value = shown
        for name in key.split("."):
            value = value[name]
        assert re.fullmatch(pattern, str(value)), key
    assert [path.name for path in Path().iterdir()] == ["conf"]


def test_cfg_keeps_interpolations_unless_asked(cli):
    assert "adapter: ${root}/lora" in cli("train", "--config", "conf/team.yaml", "--cfg", "job").out
    assert "BasicLauncher" in cli("train", "--cfg", "hydra", "-p", "hydra.launcher").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--config conf/broken.yaml", "Could not load 'absent'"),
        ("--config conf/includes.yaml head.depth=2", "override /head: medusa"),
        ("--config conf/needs.yaml", "Bad value for output_dir"),
        ("--config conf/typo.yaml", "Did you mean train.lr?"),
        ("--config conf/team.yaml --config conf/exp.yaml", "Give --config once"),
        ("-cd conf/data --config-dir conf", "Give --config-dir once"),
        ("--package train", "Add --cfg job"),
        ("--config conf/yes.yaml", "There is no setting True"),
        ("--config conf/number.yaml", "cannot be composed"),
        ("target=org/model", "as in target.name="),
        ("-cd conf -cn exp data=suport", "Did you mean support?"),
        ("train.lr=1e-3,3e-3", "add --multirun"),
        ("head=eagle3,medusa", "add --multirun"),
        ("head=[eagle3,medusa]", "add --multirun"),
        ("output_dir=${train.rate}", "Bad value for output_dir"),
        ("hydra.run.dir=elsewhere", "takes its folder from output_dir"),
        ("-m train.lrr=1,2", "Did you mean train.lr?"),
        ("-m train.lr=1,-1", "must be at least 0"),
        ("-m train.lr=1,2 output_dir=runs/${train.lr}", "A sweep has one output_dir"),
        ("-m seed=1,2 data.server.url=http://me:secret@127.0.0.1:1", "Hydra would store the secret"),
    ],
)
def test_mistakes_are_named_and_write_nothing(words, message, cli):
    assert message in cli("train", *words.split(), status=2).err
    assert [path.name for path in Path().iterdir()] == ["conf"]


@pytest.fixture
def sweep(cli, model_dir):
    words = ["train", "-m", f"target.name={model_dir}", *SMALL_DATA, "data.rows=24", "output_dir=sweep"]
    quick = ["train.max_steps=2", "train.evaluations=1", "train.batch_tokens=64", "train.fitted_start=false"]
    return lambda *more, status=0: cli(*words, *quick, *more, status=status)


def test_a_sweep_shares_its_data_goes_on_and_ends_with_one_table(sweep, cli, monkeypatch):
    trained, real = [], run.train

    def train(workspace):
        trained.append(workspace.folder.root.name)
        if len(trained) == 3:
            raise KeyboardInterrupt
        return real(workspace)

    monkeypatch.setattr(run, "train", train)
    grid = ["head=medusa,eagle3", "train.lr=0,0.02"]
    sweep(*grid, status=130)
    said = sweep(*grid)
    names = [f"head-{head}_train.lr-{rate}" for head in ("medusa", "eagle3") for rate in ("0", "0.02")]
    assert trained == [*names[:3], *names[2:]]
    assert {path.name for path in Path().iterdir()} == {"conf", "sweep"}
    (store,) = (Store(path.parent) for path in Path("sweep").rglob("manifest.json"))
    assert len(store.manifest.filled_by) == 1 and len(store.entries) == 24

    scores = {name: training_notes(Path("sweep", name, "head"))[SCORE] for name in names}
    rows = [line.split() for line in said.out.splitlines() if line.startswith("head-") and "accepts" not in line]
    assert {row[0]: row[2] for row in rows} == {name: f"{score:.2f}" for name, score in scores.items()}
    assert [scores[row[0]] for row in rows] == sorted(scores.values(), reverse=True)
    assert all(name in Path("sweep/report.md").read_text() and "other rows" not in said.out for name in names)
    # Runs that were only trained can be compared, under their whole names.
    both = cli("report", f"sweep/{names[1]}", f"sweep/{names[3]}", "output_dir=both").out
    assert f"{names[1]} " in both and f"{scores[names[3]]:.2f}" in both


def test_other_data_gets_its_own_store(sweep):
    said = sweep("data.max_new_tokens=8,12", "head=medusa")
    assert len(list(Path("sweep").glob("shared-data-*/manifest.json"))) == 2 and "other rows" in said.out


def test_optuna_maximises_the_held_out_acceptance_and_outlives_a_failed_job(sweep, monkeypatch):
    scores = iter([1.5, 2.5, None, 2.0])

    def validate(*_):
        if score := next(scores):
            return {SCORE: score}
        raise UserError("The disk is full.")

    monkeypatch.setattr(best_head, "validate", validate)
    search = ["head=medusa", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "train.lr=interval(0,0.01)"]
    assert "The disk is full" in sweep(*search, status=2).err
    assert yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"] == 2.5
    assert sweep(*search).err.count("It had already finished") == 2


def test_submitit_runs_a_job_in_another_process(sweep, monkeypatch):
    monkeypatch.setattr(run, "train", None)
    monkeypatch.setenv("PYTHONPATH", str(Path(run.__file__).parents[2]))
    said = sweep("head=choice(medusa)", "hydra/launcher=submitit_local")
    assert f"{training_notes(Path('sweep/head-medusa/head'))[SCORE]:.2f}" in said.out
    assert {path.name for path in Path().iterdir()} == {"conf", "sweep"}
