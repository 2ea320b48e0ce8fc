"""The promises of the releases: their files open whole, and their names and keys work. See released/make*.py."""

import dataclasses
import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from conftest import load_config
from safetensors.torch import load_file
from serving import ask, serving
from tiny import reference, write_rows

import draftsmith
from draftsmith.cli.usage import COMMANDS
from draftsmith.conf.schema import flatten
from draftsmith.data.store import Store
from draftsmith.files import read_json, read_lines
from draftsmith.heads.folder import load_head
from draftsmith.spec import tuning
from draftsmith.train.config import TrainConfig

RELEASED = Path(__file__).parents[1] / "released"
TRAINING = [
    "target.name=model",
    "target.device=cpu",
    "target.dtype=float32",
    "train.precision=float32",
    "train.optimizer=muon",
    "train.max_steps=8",
    "train.batch_tokens=32",
]
DATA = ["data.path=prompts/*.jsonl", "data.max_new_tokens=12", "data.max_length=64", "data.top_k=4"]
LAST = "checkpoints/step-000000008/tensors.safetensors"
#: The files of 910e6d2 lie at the top.
each_release = pytest.mark.parametrize("release", [".", "b825711"], ids=["910e6d2", "b825711"])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A copy of the fixtures, as the working directory."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "project"))


def assert_same_weights(ours, released):
    # Another processor rounds otherwise. A change of recipe moves the weights a hundred times as far.
    torch.testing.assert_close(load_file(ours), load_file(RELEASED / released), atol=2e-4, rtol=1e-3)


@each_release
def test_the_head_opens_whole_and_decodes_from_anywhere(release, tmp_path, monkeypatch):
    head = Path(release, "finished/head").absolute()
    monkeypatch.chdir(tmp_path)
    torch.testing.assert_close(
        dict(load_head(head).state_dict()), load_file(head / "model.safetensors"), atol=0, rtol=0
    )
    decoder = draftsmith.load(head=head, nodes=16, dtype="float32", device="cpu")
    prompt = decoder.tokenizer.apply_chat_template(
        [{"role": "user", "content": "1aaa"}], add_generation_prompt=True, return_dict=False
    )
    output = decoder.generate(prompt, 12)
    assert output.tokens == reference(decoder.model, prompt, 12)
    assert len(output.passes[1].tree.tokens) > 8


@pytest.mark.parametrize(
    ("folder", "rows", "tokens"),
    [("finished/data", 12, 420), ("b825711/finished/data", 12, 420), ("b825711/recording", 6, 174)],
)
def test_a_store_opens_whole(folder, rows, tokens):
    store, shard = Store(Path(folder)), load_file(f"{folder}/shard-000000000.safetensors")
    assert (len(store.entries), store.counts()["tokens"]) == (rows, tokens)
    for entry in store.entries:
        document, span = store.read(entry), slice(entry.start, entry.start + entry.length)
        assert (document.tokens, document.loss_mask) == (
            shard["tokens"][span].tolist(),
            shard["written"][span].tolist(),
        )
        expected = [shard[name][span][:-1] for name in ("features", "teacher_ids", "teacher_logprobs")]
        torch.testing.assert_close(list(document.signals), expected, atol=0, rtol=0)


def test_a_grown_store_gives_its_finished_answers_and_its_run_goes_on(cli):
    store = Store(Path("b825711/grown/data"))
    assert [len(store.read(entry).tokens) for entry in store.entries] == [40] * 10
    # The run trained on the store before it grew, when four answers were still cut.
    assert "already finished" in cli("train", "output_dir=b825711/grown").err
    assert "Resuming from step 2" in cli("train", "output_dir=b825711/grown", "train.max_steps=3").err
    assert Store(Path("b825711/grown/data")).entries == store.entries


def test_a_recording_is_trained_on_and_added_to(cli):
    cli("train", *TRAINING, "data.store=b825711/recording", "output_dir=new")
    assert read_lines(Path("new/metrics.jsonl"))[-1]["step"] == 8
    with serving("drafter.head=b825711/finished/head", "serve.record=b825711/recording", "data.top_k=4") as served:
        ask(served, "Q6", max_tokens=8)
    assert [entry.row for entry in Store(Path("b825711/recording")).entries] == list(range(7))


@pytest.mark.parametrize(
    ("release", "folder", "head", "end"),
    [
        (".", "unfinished", [], f"finished/{LAST}"),
        (".", "subclass", ["head._target_=subclassed.Subclassed"], "subclass/end.safetensors"),
        ("b825711", "unfinished", [], f"finished/{LAST}"),
    ],
)
def test_an_unfinished_checkpoint_resumes_to_the_same_end(release, folder, head, end, cli):
    said = cli("train", *TRAINING, *head, f"data.store={release}/finished/data", f"output_dir={release}/{folder}").err
    assert "Resuming from step 4" in said
    assert_same_weights(f"{release}/{folder}/{LAST}", f"{release}/{end}")
    assert [line["step"] for line in read_lines(Path(release, folder, "metrics.jsonl"))] == list(range(1, 9))


@each_release
def test_a_run_reopens_from_its_folder_alone(release, tmp_path, monkeypatch):
    folder = Path(release, "unfinished").absolute()
    monkeypatch.chdir(tmp_path)
    assert draftsmith.Run(folder).train().steps == 8
    assert_same_weights(folder / LAST, f"{release}/finished/{LAST}")


@each_release
def test_a_store_takes_a_new_file_and_its_runs_still_resume(release, cli):
    shard = Path(release, "finished/data/shard-000000000.safetensors")
    before = shard.read_bytes()
    write_rows(Path("prompts/day2.jsonl"), [{"prompt": "2aaa"}, {"prompt": "2bbb"}])
    cli("data", *TRAINING, *DATA, f"output_dir={release}/finished")
    assert len(Store(shard.parent).entries) == 14 and shard.read_bytes() == before
    cli("train", *TRAINING, f"data.store={release}/finished/data", f"output_dir={release}/unfinished")
    assert_same_weights(f"{release}/unfinished/{LAST}", f"{release}/finished/{LAST}")


@each_release
def test_a_finished_run_goes_on(release, cli):
    folder = Path(release, "finished")
    assert "already finished" in cli("train", "--config", folder / "config.yaml").err
    assert "Resuming from step 8" in cli("train", *TRAINING, *DATA, "train.max_steps=12", f"output_dir={folder}").err
    assert read_lines(folder / "metrics.jsonl")[-1]["step"] == 12


@each_release
def test_the_tuning_is_used(release, cli):
    folder = Path(release, "finished")
    stored = read_json(folder / "tuning.json")
    # Only the machine and its runtime differ from those that it was made on.
    stored["valid_for"] |= {"hardware": tuning.hardware(torch.device("cpu")), "runtime": "generic"}
    (folder / "tuning.json").write_text(json.dumps(stored | {"nodes": 7}))
    words = [
        "target.device=cpu",
        "target.dtype=float32",
        "target.runtime=generic",
        "eval.limit=1",
        "eval.max_new_tokens=4",
    ]
    cli("eval", f"output_dir={folder}", *words)
    assert read_json(folder / "results.json")["results"][0]["nodes"] == 7


@each_release
def test_the_results_open_whole(release, cli):
    folder = Path(release, "finished")
    entry = read_json(folder / "results.json")["results"][0]
    said = cli("report", folder / "results.json", f"output_dir={folder}").out
    assert f"{entry['acceptance_length']:.2f}" in said and entry["name"] in (folder / "report.html").read_text()


def test_every_key_keeps_its_default():
    released = dict(flatten(yaml.safe_load(Path("unfinished/config.yaml").read_text())))
    ours = dict(
        flatten(dataclasses.asdict(load_config([*TRAINING, "data.store=finished/data", "output_dir=unfinished"])))
    )
    assert {key: ours[key] for key in released} == released | {
        "export.dtype": "auto",
        "data.features": "auto",
        "data.share": None,
    }


@pytest.mark.parametrize(
    ("head", "options", "training"),
    [
        ("medusa", {"vocab_size": "auto"}, {}),
        ("hydra", {"vocab_size": "auto"}, {}),
        ("eagle", {"shape": "auto"}, {"feature_noise": 0.1, "loss.features": 1.0, "loss.soft": 0.1}),
        ("eagle3", {"vocab_size": "auto", "shape": "auto"}, {"output_lr_factor": 0.1, "position_skip": 2048}),
        ("dflash", {"shape": "auto"}, {"anchor_share": 0.5, "loss.features": 5.0}),
        ("dspark", {"shape": "auto"}, {"anchor_share": 0.5, "loss.features": 5.0, "loss.soft": 0, "loss.lk_hybrid": 1}),
    ],
)
def test_every_head_keeps_its_class_and_recipe(head, options, training):
    config, plain = load_config([f"head={head}"]), dict(flatten(dataclasses.asdict(TrainConfig())))
    module, _, name = config.head.pop("_target_").rpartition(".")
    assert (module, name.lower(), config.head) == (f"draftsmith.heads.{head}", head, options)
    assert dict(flatten(dataclasses.asdict(config.train))) == plain | training


SAMPLING = "prompt, max_new_tokens=128, temperature=0.0, top_k=None, top_p=None, seed=None"
SIGNATURES = {
    "draftsmith:load": "model, head=None, draft_model=None, lookup=False, nodes='auto', dtype='auto', *, "
    "device='auto', adapter=None, tokenizer=None, tree='dynamic', depth=None, rule='exact', runtime='auto', "
    "template_args=None, trust_remote_code=False",
    "draftsmith:Decoder.generate": f"self, {SAMPLING}",
    "draftsmith:Decoder.stream": f"self, {SAMPLING}",
    "draftsmith:Decoder.reset": "self",
    "draftsmith:Head": "target, taps, depth, vocab_size=None",
    "draftsmith:Head.step": "self, carry, tokens, depth, context",
    "draftsmith:Head.remember": "self, features, roots, context",
    "draftsmith:Head.begin": "self, summary, roots, context",
    "draftsmith:Head.readout": "self, depth",
    "draftsmith:Head.initialise": "self, features, final",
    "draftsmith:Head.fit_start_in_pieces": "self, pieces",
    "draftsmith:Head.confidence": "self, state",
    "draftsmith:Head.embed": "self, tokens",
    "draftsmith:Head.new_output": "self",
    "draftsmith.heads.context:Context.store": "self, layer, keys_values",
    "draftsmith.heads.context:Context.attend": "self, layer, queries, own",
    "draftsmith.heads.medusa:Medusa": "target, depth=4, blocks=1, vocab_size=None, output='shared'",
    "draftsmith.heads.hydra:Hydra": "target, depth=4, blocks=2, prefix_layer=False, vocab_size=None, "
    "shared_output=True, shape=None",
    "draftsmith.heads.eagle:Eagle": "target, depth=6, steps=1, bias=False, shape=None",
    "draftsmith.heads.eagle3:Eagle3": "target, taps=None, depth=8, steps=3, vocab_size=None, num_layers=1, "
    "norm_before_residual=False, norm_before_fc=False, fc_norm=False, norm_output=False, shape=None",
    "draftsmith.heads.dflash:DFlash": "target, taps=None, block_size=5, num_layers=1, mask_token_id=None, shape=None",
    "draftsmith.heads.dspark:DSpark": "target, taps=None, block_size=4, num_layers=1, mask_token_id=None, "
    "markov_rank=64, confidence=True, shape=None",
    "draftsmith.cli.main:main": "arguments=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_still_means_the_same(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    ours = inspect.signature(pkgutil.resolve_name(name)).parameters
    positional = [key for key, parameter in released.items() if parameter.kind is not parameter.KEYWORD_ONLY]
    assert list(ours)[: len(positional)] == positional
    for key, parameter in released.items():
        assert ours[key].kind <= parameter.kind and parameter.default in (parameter.empty, ours[key].default)
    added = [parameter for key, parameter in ours.items() if key not in released]
    assert all(one.default is not one.empty or one.kind is one.VAR_KEYWORD for one in added)


def test_the_released_names_are_there():
    assert {"run", "data", "train", "tune", "eval", "export", "generate", "report"} <= COMMANDS.keys()
    assert {"Decoder", "Generation", "Head", "UserError", "load"} <= set(draftsmith.__all__)
    assert issubclass(draftsmith.UserError, ValueError) and draftsmith.Head.path_dependent is True
    decoder = draftsmith.load("model", "finished/head", nodes=4, device="cpu")
    output = decoder.generate("1aaa", 5)
    assert isinstance(output, draftsmith.Generation) and isinstance(decoder, draftsmith.Decoder)
    assert output.text == decoder.tokenizer.decode(output.tokens) and len(output.sources) == len(output.tokens) == 5
    assert output.acceptance_length == 4 / output.rounds and decoder.model.config.hidden_size == 32
