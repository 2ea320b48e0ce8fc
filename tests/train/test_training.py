import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from conftest import PINNED, SMALL_DATA
from safetensors.torch import load_file
from tiny import make_model, make_tokenizer, save_model, write_rows

import draftsmith
from draftsmith.cli.main import main
from draftsmith.data.document import Document
from draftsmith.data.features import FeatureSource
from draftsmith.data.shards import write_shard
from draftsmith.data.store import Store
from draftsmith.files import read_lines
from draftsmith.heads.folder import load_head
from draftsmith.target.signals import TargetSignals
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target
from draftsmith.train import best_head, trainer
from draftsmith.train.dataset import TrainingData

TRAINABLE = ["medusa", "hydra", "eagle", "eagle3", "dflash", "dflash2", "dspark"]


def weights(folder):
    return load_file(folder / "head/model.safetensors")


def losses(folder):
    return [line["loss"] for line in read_lines(folder / "metrics.jsonl")]


def forbid_the_targets_layers(monkeypatch):
    """Whether they would be packed for the CPU kernel or loaded by transformers."""
    for owner, loader in ((Target, "load"), (ModelSource, "load_model")):
        monkeypatch.setattr(owner, loader, lambda *_: pytest.fail("The target's layers were loaded."))


@pytest.fixture(scope="module")
def cyclic(tmp_path_factory):
    """A target whose layers add little, so that it writes as a table of pairs of tokens would; and a store of it."""
    folder = tmp_path_factory.mktemp("cyclic")
    model = make_model()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                parameter.mul_(0.001)
        model.lm_head.weight.copy_(model.model.embed_tokens.weight[torch.randperm(len(model.lm_head.weight))] * 4)
    model.save_pretrained(folder / "model")
    make_tokenizer().save_pretrained(folder / "model")
    assert main(["data", f"target.name={folder / 'model'}", f"output_dir={folder}", *SMALL_DATA, "data.rows=8"]) == 0
    return folder / "model", folder / "data"


@pytest.mark.parametrize(
    "head",
    [
        *(f"head={name}" for name in TRAINABLE),
        "head._target_=gated_head.GatedHead",
    ],
)
def test_every_head_learns_without_the_targets_layers(head, on_store, tmp_path, cli, monkeypatch):
    forbid_the_targets_layers(monkeypatch)
    cli(
        "train",
        *on_store,
        head,
        f"output_dir={tmp_path}",
        "train.max_steps=40",
        "train.lr=0.02",
        "train.softmax_size=24",
    )
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 41))
    assert sum(losses(tmp_path)[-5:]) < 0.9 * sum(losses(tmp_path)[:5])
    assert lines[-1]["held_out_accuracy"]


@pytest.mark.parametrize("head", TRAINABLE)
def test_training_raises_the_acceptance_of_real_decoding(head, cyclic, tmp_path, cli):
    """The target's next token follows from its last one, which any head can learn."""
    model, store = cyclic
    words = [
        "train",
        f"data.store={store}",
        f"head={head}",
        "train.batch_tokens=128",
        "train.fitted_start=false",
        *PINNED,
    ]
    cli(*words, f"output_dir={tmp_path / 'before'}", "train.max_steps=1", "train.lr=0")
    cli(*words, f"output_dir={tmp_path / 'after'}", "train.max_steps=60", "train.lr=0.03")
    lengths = []
    for name in ("before", "after"):
        decoder = draftsmith.load(model, tmp_path / name, nodes=4, tree="chain", dtype="float32", device="cpu")
        outputs = [decoder.generate(prompt, 16) for prompt in ("unseen", "prompts", "alone")]
        lengths.append(sum(len(output.tokens) - 1 for output in outputs) / sum(output.rounds for output in outputs))
    # A block head drafts without seeing its own earlier tokens, so it learns this most slowly.
    assert lengths[1] > lengths[0] + (0.2 if head in ("dflash", "dflash2", "dspark") else 1)


def test_online_features_do_load_the_targets_layers(model_dir, tmp_path, cli, monkeypatch):
    words = [f"target.name={model_dir}", f"output_dir={tmp_path}", *SMALL_DATA, "data.rows=4", "data.features=online"]
    cli("data", *words)
    forbid_the_targets_layers(monkeypatch)
    with pytest.raises(pytest.fail.Exception, match="layers were loaded"):
        cli("train", *words, "train.max_steps=1")


def test_settings_reach_the_loss(on_store, tmp_path, cli):
    def first_loss(*settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        cli("train", *on_store, f"output_dir={folder}", "train.max_steps=1", *settings)
        return losses(folder)[0]

    plain = first_loss()
    distance = first_loss("train.loss.soft=0", "train.loss.features=1")
    assert first_loss("train.loss.soft=2", "train.loss.features=3") == pytest.approx(2 * plain + 3 * distance, rel=1e-4)
    # Weights count against their sum, so only their proportions matter.
    assert first_loss("train.loss.depth_weights=[5,4,3.2]") == pytest.approx(plain, rel=1e-4)
    assert first_loss("train.loss.depth_weights=[1,0]") == pytest.approx(first_loss("head.steps=1"), rel=1e-4)


def test_a_teacher_that_is_all_but_certain_is_the_greedy_token(model_dir, tmp_path, cli):
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Say {number}"} for number in range(8)])
    words = [f"target.name={model_dir}", f"data.path={path}", f"data.store={tmp_path / 'store'}", *SMALL_DATA]

    def first_loss(name, *settings):
        cli(
            "train", *words, f"output_dir={tmp_path / name}", "train.max_steps=1", "train.fitted_start=false", *settings
        )
        return losses(tmp_path / name)[0]

    certain = first_loss("certain", "train.loss.temperature=0.01")
    hard = first_loss("hard", "train.loss.soft=0", "train.loss.hard=1")
    assert abs(certain - hard) < 0.2 * abs(first_loss("plain") - hard)


def test_each_optimizer_takes_its_own_first_step(on_store, tmp_path, cli):
    words = ["train", *on_store, "train.max_steps=1", "train.warmup=0", "train.weight_decay=0"]
    cli(*words, f"output_dir={tmp_path / 'start'}", "train.lr=0")
    steps = {}
    for optimizer in ("adamw", "muon"):
        cli(*words, f"output_dir={tmp_path / optimizer}", f"train.optimizer={optimizer}", "train.lr=0.01")
        steps[optimizer] = weights(tmp_path / optimizer)["fc.weight"] - weights(tmp_path / "start")["fc.weight"]
    # Adam's first step moves every weight by the rate. Muon's is near to orthogonal, at a fifth of that size.
    assert steps["adamw"].abs().quantile(torch.tensor([0.05, 0.95])).tolist() == pytest.approx([0.01] * 2, rel=0.01)
    singular_values = torch.linalg.svdvals(steps["muon"]) / (0.01 * 0.2 * 96**0.5)
    assert 0.5 < singular_values[15] <= singular_values[0] < 1.3


def test_online_features_give_the_same_loss(model_dir, tmp_path, cli):
    for mode in ("stored", "online"):
        words = [f"output_dir={tmp_path / mode}", f"data.features={mode}", "train.max_steps=4"]
        cli("train", f"target.name={model_dir}", *SMALL_DATA, *words)
    assert losses(tmp_path / "online") == pytest.approx(losses(tmp_path / "stored"), rel=2e-3)
    assert Store(tmp_path / "online/data").layers == ()


@pytest.mark.parametrize(
    ("figure", "shape"),
    [("acceptance_length", {"nodes": 16}), ("chain_acceptance_length", {"nodes": 4, "tree": "chain"})],
)
def test_replayed_acceptance_is_that_of_real_decoding(figure, shape, model_dir, trained):
    store, decoder = Store(trained / "data"), draftsmith.load(model_dir, trained / "head", dtype="float32", **shape)
    documents = [store.read(entry) for entry in store.split()[1]]
    outputs = [decoder.generate(document.tokens[: document.last_answer.start], 16) for document in documents]
    real = sum(len(output.tokens) - 1 for output in outputs) / sum(output.rounds for output in outputs)
    assert json.loads((trained / "head/config.json").read_text())["training"][figure] == pytest.approx(real)


def test_the_best_head_is_kept(on_store, tmp_path, cli, monkeypatch):
    scores = iter([1.5, 2.5, 2.0])
    monkeypatch.setattr(
        best_head, "validate", lambda *_: {"chain_acceptance_length": next(scores), "acceptance_length": 9}
    )
    cli("train", *on_store, f"output_dir={tmp_path}", "train.max_steps=6")
    assert json.loads((tmp_path / "head/config.json").read_text())["training"]["step"] == 4


def test_answers_shorter_than_the_depth_train(model_dir, tmp_path, cli):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "answer": "b"}])
    cli(
        "train",
        f"target.name={model_dir}",
        f"data.path={path}",
        "data.regenerate=false",
        f"output_dir={tmp_path}",
        "train.max_steps=3",
    )
    assert all(0 < loss < 100 for loss in losses(tmp_path))


def test_warm_start_and_lora_keep_the_vocabulary(on_store, tmp_path, cli):
    cli("train", *on_store, f"output_dir={tmp_path / 'base'}", "train.max_steps=3", "head.vocab_size=100")
    tuned, base = save_model(tmp_path / "tuned", seed=9), weights(tmp_path / "base")
    words = [
        "train",
        f"target.name={tuned}",
        *SMALL_DATA,
        f"train.init_from={tmp_path / 'base/head'}",
        "train.max_steps=3",
    ]
    cli(*words, f"output_dir={tmp_path / 'full'}")
    cli(*words, f"output_dir={tmp_path / 'lora'}", "train.lora_rank=2")
    full, lora = weights(tmp_path / "full"), weights(tmp_path / "lora")
    assert full.keys() == lora.keys() == base.keys()
    assert torch.equal(full["vocabulary"], base["vocabulary"]) and torch.equal(
        lora["lm_head.weight"], base["lm_head.weight"]
    )
    ranks = [int(torch.linalg.matrix_rank(new["fc.weight"] - base["fc.weight"], atol=1e-6)) for new in (lora, full)]
    assert ranks[0] == 2 < ranks[1]
    assert (
        "Leave out head.vocab_size" in cli(*words, f"output_dir={tmp_path / 'x'}", "head.vocab_size=50", status=2).err
    )


def test_a_trained_output_matrix_takes_its_share_of_the_rate(on_store, trained, tmp_path, cli):
    words = ["train.optimizer=adamw", "train.lr=0.01", "train.warmup=0", "train.weight_decay=0", "train.max_steps=1"]
    cli("train", *on_store, *words, "train.freeze_output=false", f"output_dir={tmp_path}")
    head = load_head(tmp_path)
    start = Store(trained / "data").frozen().unembedding[head.vocabulary]
    assert (head.lm_head.weight - start).abs().max().item() == pytest.approx(0.001, rel=0.01)


@pytest.mark.parametrize(
    ("setting", "frozen"), [("seed=0", True), ("train.freeze_output=false", False), ("head=medusa", False)]
)
def test_eagle3_keeps_the_targets_output_rows_on_little_data(setting, frozen, on_store, trained, tmp_path, cli):
    cli("train", *on_store, setting, "head.vocab_size=100", f"output_dir={tmp_path}", "train.max_steps=2")
    head = load_head(tmp_path)
    rows = Store(trained / "data").frozen().unembedding[head.vocabulary]
    assert torch.equal(head.readout(0)[0].weight, rows.float()) == frozen


def test_a_budget_ends_training_with_the_schedule_run_down(on_store, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=itertools.count(0, 0.25).__next__))
    cli(
        "train",
        *on_store,
        f"output_dir={tmp_path}",
        "budget=2s",
        "train.max_epochs=1e9",
        "train.lr=0.01",
        "train.warmup=0",
    )
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert [line["seconds"] for line in lines] == [0.25 * step for step in range(1, 9)]
    # From the end of the first step, which includes setting up, the rate falls straight to zero at the budget.
    assert [line["lr"] for line in lines[1:]] == pytest.approx([0.01 * (1 - step / 7) for step in range(7)])


def test_the_rate_rises_and_then_falls_to_zero(on_store, tmp_path, cli):
    cli("train", *on_store, f"output_dir={tmp_path}", "train.max_steps=10", "train.warmup=0.2", "train.lr=0.01")
    rates = [line["lr"] / 0.01 for line in read_lines(tmp_path / "metrics.jsonl")]
    assert rates == pytest.approx([0.01, 0.45, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])


def test_the_saved_config_repeats_the_run(trained, tmp_path, cli):
    shutil.copytree(trained, tmp_path / "run")
    assert "already finished" in cli("train", "--config", trained / "config.yaml", f"output_dir={tmp_path / 'run'}").err


def test_wandb_continues_one_run_and_tensorboard_is_written(on_store, tmp_path, cli, monkeypatch):
    words = [
        "train",
        *on_store,
        f"output_dir={tmp_path}",
        "train.max_steps=4",
        "train.save_every=2",
        "track.wandb=true",
        "track.tensorboard=true",
    ]
    cli(*words)
    shutil.rmtree(tmp_path / "checkpoints/step-000000004")
    cli(*words)
    cli("eval", f"output_dir={tmp_path}", "track.wandb=true", "eval.limit=1", "eval.max_new_tokens=4")
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{(tmp_path / 'wandb-id').read_text()}.wandb"}
    assert any(b"eval/head+lookup" in log.read_bytes() for log in logs)
    assert any(b"loss" in file.read_bytes() for file in tmp_path.glob("tensorboard/events*"))


def test_the_vocabulary_prefers_tokens_of_many_documents_and_of_the_teacher(target, tmp_path):
    spread, repeated, runner_up, unseen = 203, 201, 202, 200
    documents = []
    for row in range(10):
        tokens = [1, spread, *[repeated if row == 0 else 2] * 20]
        teacher = torch.tensor([[2, runner_up]] * 21, dtype=torch.int32), torch.tensor([[0.9, 0.01]] * 21).log().half()
        documents.append(Document(row, tokens, [False] + [True] * 21, TargetSignals(torch.zeros(21, 1, 32), *teacher)))
    Store.create(tmp_path, target.spec, target.frozen, {}, (4,))
    write_shard(tmp_path, documents, {}, 0, 1.0)
    store = Store(tmp_path)
    ranked = TrainingData(store, FeatureSource(store), torch.device("cpu")).ranked_tokens.tolist()
    assert sorted([unseen, 0, repeated, runner_up, spread], key=ranked.index) == [
        spread,
        runner_up,
        repeated,
        0,
        unseen,
    ]
