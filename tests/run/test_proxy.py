"""Heads that move between models, and runs that train on a proxy first."""

import json
import math
import shutil

import pytest
import torch
from conftest import PINNED, SMALL_DATA
from safetensors.torch import load_file
from tiny import make_head, make_model, make_tokenizer, save_model, spawn, write_rows

from draftsmith import Run, UserError
from draftsmith.conf.values import from_command_line
from draftsmith.data.features import FeatureSource
from draftsmith.data.store import Store
from draftsmith.heads.folder import load_head, save_head
from draftsmith.run import proxy
from draftsmith.run.budget import Pace
from draftsmith.target.config import TargetConfig
from draftsmith.target.small_model import open_small_model
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.dataset import TrainingData
from draftsmith.train.move import Move

QUICK = [*SMALL_DATA, "train.batch_tokens=64"]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Wider and deeper than `model_dir`, with a vocabulary that is padded further."""
    folder = tmp_path_factory.mktemp("models") / "large"
    return save_model(folder, hidden_size=64, num_hidden_layers=6, vocab_size=288)


def run_of(folder, *words):
    return Run(folder, settings=from_command_line([str(word) for word in words]))


def lines_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def plan_of(folder):
    return json.loads((folder / "draftsmith.json").read_text())["proxy"]


def test_a_proxy_run_extends_by_time(large, model_dir, tmp_path, cli):
    words = [f"output_dir={tmp_path}"]
    cli("train", f"target.name={large}", f"train.proxy={model_dir}", "budget=400s", *words, *QUICK)
    first, first_steps = plan_of(tmp_path), len(lines_of(tmp_path))
    assert 0 < first["seconds"] < 400
    newest = Checkpoints(tmp_path / "checkpoints").newest()
    assert newest.settings["budget"] == pytest.approx(400 - first["seconds"])
    assert "budget: 400s" in (tmp_path / "config.yaml").read_text()
    assert "already finished" in cli("train", *words).err

    cli("train", "budget=1600s", *words)
    second = plan_of(tmp_path)
    assert second["seconds"] > first["seconds"] and second["steps"] > first["steps"]
    assert Checkpoints(tmp_path / "checkpoints").newest().settings["proxy_steps"] == second["steps"]
    assert load_head(tmp_path / "head").options["width"] == 32
    assert json.loads((tmp_path / "head/config.json").read_text())["training"]["step"] > first_steps

    # Too little to be worth a new move.
    assert "Moving" not in cli("train", "budget=1700s", *words).err
    assert plan_of(tmp_path) == second


@pytest.fixture(scope="module")
def by_steps(large, model_dir):
    return [f"target.name={large}", f"train.proxy={model_dir}", "train.max_steps=6", "train.save_every=2", *QUICK]


@pytest.fixture(scope="module")
def proxied(by_steps, tmp_path_factory):
    """A finished run with a proxy. Tests must not change it."""
    return run_of(tmp_path_factory.mktemp("runs") / "proxied", *by_steps).train().head.parent


class Interrupted(Exception):
    pass


@pytest.mark.parametrize(("in_proxy", "step"), [(True, 3), (True, 6), (False, 3)])
def test_it_resumes_in_any_phase(proxied, by_steps, tmp_path, cli, in_proxy, step):
    def stop(line):
        if line["step"] == step and line.get("proxy", False) == in_proxy:
            raise Interrupted

    with pytest.raises(Interrupted):
        run_of(tmp_path, *by_steps).train(stop)
    assert "train.lr" in cli("train", f"output_dir={tmp_path}", "train.lr=0.5", status=2).err
    cli("train", f"output_dir={tmp_path}")
    torch.testing.assert_close(*(load_file(run / "head/model.safetensors") for run in (tmp_path, proxied)))


def test_more_steps_move_the_head_again(proxied, tmp_path, cli):
    run = shutil.copytree(proxied, tmp_path / "run")
    assert "Moving" in cli("train", f"output_dir={run}", "train.max_steps=12", "train.save_every=100").err
    assert [len(lines_of(folder)) for folder in (run / "proxy", run)] == [12, 12]

    shutil.rmtree(run / "proxy")
    assert "target alone" in cli("train", f"output_dir={run}", "train.max_steps=14").err
    assert len(lines_of(run)) == 14


def test_another_proxy_is_refused(proxied, trained, large, cli):
    for run, name in ((proxied, large), (proxied, "null"), (trained, large)):
        assert "began with" in cli("train", f"output_dir={run}", f"train.proxy={name}", status=2).err


@pytest.mark.parametrize("format", ["vllm", "sglang", "speculators", "gguf"])
def test_it_exports_with_a_card(proxied, model_dir, tmp_path, cli, format):
    cli("export", f"output_dir={proxied}", f"export.format={format}", f"export.path={tmp_path / 'out'}")
    card = (tmp_path / "out/README.md").read_text()
    assert f"moved here from {model_dir.name}," in card
    assert '"proxy_data"' in card
    assert str(model_dir.parent) not in card and "../" not in card


def test_the_proxys_head_starts_the_next_run(proxied, large, tmp_path, cli):
    words = [f"target.name={large}", f"train.init_from={proxied / 'proxy'}", f"data.store={proxied / 'data'}", *PINNED]
    cli("train", *words, f"output_dir={tmp_path}", "train.max_steps=1", "train.lr=0")
    assert not (tmp_path / "proxy").exists()
    moved, source = (load_file(run / "head/model.safetensors") for run in (tmp_path, proxied / "proxy"))
    assert torch.equal(moved["layers.0.mlp.up_proj.weight"], source["layers.0.mlp.up_proj.weight"])
    assert moved["fc.weight"].shape == (32, 3 * 64)
    assert moved["own_embedding"].shape == (288, 32)


@pytest.mark.parametrize("format", ["vllm", "speculators"])
def test_an_imported_head_moves(proxied, trained, model_dir, large, tmp_path, cli, format):
    theirs = tmp_path / "theirs"
    cli("export", f"output_dir={trained}", f"export.format={format}", f"export.path={theirs}")
    words = [f"target.name={large}", f"train.init_from={theirs}", f"data.store={proxied / 'data'}", *PINNED]
    words += [f"output_dir={tmp_path / 'run'}", "train.max_steps=1"]
    assert "train.proxy=" in cli("train", *words, status=2).err

    config = json.loads((theirs / "config.json").read_text())
    if format == "speculators":
        config["speculators_config"]["verifier"]["name_or_path"] = str(model_dir)
        (theirs / "config.json").write_text(json.dumps(config))
    else:
        words.append(f"train.proxy={model_dir}")
    cli("train", *words)
    assert load_head(tmp_path / "run/head").options["embedding_from"] == model_dir.name


def test_the_regression_finds_a_map_that_exists(trained, tmp_path):
    """On a head's own model, the right map is the identity. The model's file holds bfloat16, and so must the head's."""
    folder = tmp_path / "model"
    make_model().bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    source = ModelSource.find(TargetConfig(str(folder), dtype="float32", device="cpu"))
    head = make_head(Target.load(source), "eagle3")
    save_head(head, tmp_path / "head")
    store = Store(trained / "data")
    data = TrainingData(store, FeatureSource(store), torch.device("cpu"))

    move = Move.find(str(tmp_path / "head"), source, source)
    moved = move.new_head(source.spec, list(head.taps))
    move.fit(moved, data)
    features = store.read(data.held_out[0]).signals.features[:, data.tap_columns(head.taps)].float()
    assert (moved.fuse(features) - head.fuse(features)).norm() < 0.15 * head.fuse(features).norm()
    save_head(moved, tmp_path / "moved")
    stored = load_file(tmp_path / "moved/model.safetensors")["own_embedding"]
    assert stored.dtype == load_head(tmp_path / "moved").own_embedding.dtype == torch.bfloat16
    assert torch.equal(stored, load_file(folder / "model.safetensors")["model.embed_tokens.weight"])


def test_refusals_come_before_any_data(trained, model_dir, large, tmp_path, cli):
    other = shutil.copytree(large, tmp_path / "other")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"word{number}" for number in range(20)])
    tokenizer.save_pretrained(other)
    out = tmp_path / "run"
    for setting in (f"train.proxy={model_dir}", f"train.init_from={trained}"):
        assert "tokenizers" in cli("train", f"target.name={other}", setting, f"output_dir={out}", status=2).err
    twin = shutil.copytree(model_dir, tmp_path / "twin")
    tokenizer.save_pretrained(twin)
    words = [f"target.name={twin}", f"train.init_from={trained}", f"output_dir={out}"]
    assert "tokenizers" in cli("train", *words, status=2).err

    words = [f"target.name={large}", f"train.proxy={model_dir}", f"output_dir={out}"]
    assert "eagle3" in cli("train", *words, "head=medusa", status=2).err
    assert "On the proxy" in cli("train", *words, "dry_run=true").out
    assert not list(out.rglob("*.safetensors"))
    (out / "proxy").mkdir()
    (out / "proxy/notes.txt").write_text("mine")
    assert "will not replace" in cli("train", *words, status=2).err


def test_evaluation_leaves_out_what_the_proxy_has_seen(large, model_dir, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Question {number}"} for number in range(8)])
    run_of(tmp_path / "run", f"target.name={large}", *QUICK).make_data(["Another"])
    words = [f"target.name={model_dir}", f"data.path={prompts}", *QUICK]
    run_of(tmp_path / "seen", *words).make_data()
    run = run_of(tmp_path / "run", f"train.proxy={model_dir}", "train.max_steps=1")
    run.train()
    assert len(Store(run.folder / "proxy/data").entries) == 1  # the user's prompts, and no others
    shutil.rmtree(run.folder / "proxy/data")
    shutil.copytree(tmp_path / "seen/data", run.folder / "proxy/data")
    with pytest.raises(UserError, match="training data"):
        run.evaluate(["Question 3"])


def test_two_processes(by_steps, tmp_path):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    process = spawn("train", *by_steps, f"output_dir={tmp_path}", launcher=launcher)
    output, _ = process.communicate()
    assert process.returncode == 0, output
    assert len(lines_of(tmp_path)) == len(lines_of(tmp_path / "proxy")) == 6


SLOW, FAST = Pace(training=300, writing=90), Pace(training=2200, writing=900)


def test_the_split_follows_the_rates():
    def seconds(total, target=SLOW, small=FAST, tokens=math.inf):
        return proxy.split_budget(target, small, 2048, tokens, total)

    assert 0.6 * 900 < seconds(900) < 0.9 * 900
    assert seconds(60) == 0  # too short to fit the move
    assert seconds(900, small=Pace(600, 200)) == 0
    assert seconds(900, tokens=20_000) == 0  # The target can answer all prompts itself.
    assert 0 < seconds(900, tokens=120_000) < seconds(900)
    assert seconds(900, Pace(100_000, 30_000), Pace(800_000, 200_000)) == 0  # an 8B model on a GPU


@pytest.fixture
def family(model_dir, monkeypatch):
    """`model_dir` stands in for the family's small model, and is ten times as fast. Lists who asked for it."""
    asked = []

    def find(source):
        asked.append(source)
        return open_small_model(source, str(model_dir))

    monkeypatch.setattr(proxy, "small_model_name", lambda source: "family/small")
    monkeypatch.setattr(proxy, "find_small_model", find)
    monkeypatch.setattr(proxy, "_pace", lambda workspace, source: FAST if source.spec.hidden_size == 32 else SLOW)
    return asked


def test_auto_leaves_alone_what_the_user_has_shaped(family, large, trained, proxied, tmp_path):
    def phase(*words):
        return proxy.ProxyPhase.of(run_of(tmp_path, f"target.name={large}", *words)._workspace)

    for word in (
        *("train.proxy=null", "head=medusa", "head.num_layers=2", "train.max_steps=5", "data.rows=9", "budget=2s"),
        *(f"train.init_from={trained}", f"data.store={proxied / 'data'}"),
    ):
        assert phase(word) is None, word
    assert not family
    assert 300 < phase().plan.seconds < 600


def test_auto_goes_on_without_a_model_that_cannot_be_had(family, large, tmp_path, monkeypatch):
    monkeypatch.setattr(proxy, "find_small_model", lambda source: None)
    assert proxy.ProxyPhase.of(run_of(tmp_path, f"target.name={large}")._workspace) is None


def test_auto_takes_no_model_that_would_drop_the_rows_with_images(family, large, tmp_path, monkeypatch):
    monkeypatch.setattr(proxy, "_prompt_tokens", lambda workspace: 1e9)
    for name, row in {"text": {"prompt": "What?"}, "images": {"prompt": "What?", "image": "a.png"}}.items():
        rows = write_rows(tmp_path / f"{name}.jsonl", [row])
        workspace = run_of(tmp_path / name, f"target.name={large}", f"data.path={rows}")._workspace
        workspace.source.image_processor.reads_images = True
        assert (proxy.ProxyPhase.of(workspace) is None) == (name == "images")


def test_auto_adds_no_proxy_to_a_run_that_has_begun(family, trained):
    assert proxy.ProxyPhase.of(run_of(trained, "budget=1h")._workspace) is None
    assert not family
