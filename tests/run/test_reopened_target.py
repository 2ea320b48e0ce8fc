"""All that defines the target comes back when a run is reopened."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import SMALL_DATA
from peft import LoraConfig, get_peft_model
from tiny import make_model, reference

from draftsmith.conf.loader import load_settings
from draftsmith.conf.values import from_command_line
from draftsmith.files import read_json
from draftsmith.run.workspace import Workspace

TRAIN = ["train", *SMALL_DATA, "data.rows=4", "train.max_steps=1"]


@pytest.fixture(autouse=True)
def project(model_dir, tmp_path, monkeypatch):
    shutil.copytree(model_dir, tmp_path / "model")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def adapted():
    """Saves `adapter/`, and returns the model with it merged in."""
    model = get_peft_model(make_model(), LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model.peft_config["default"].base_model_name_or_path = "model"
    model.save_pretrained("adapter")
    return model.merge_and_unload()


def target_for(*words):
    return Workspace(load_settings(from_command_line(words))).target_settings()


def test_precision_quantisation_and_template_stay_with_the_head_and_the_store(cli):
    cli(*TRAIN, "target.name=model", "target.quantization=int4", "target.template_args.think=false", "output_dir=a")
    cli("train", "data.store=a/data", "train.max_steps=1", "output_dir=b")
    for words in ("output_dir=a", "drafter.head=a/head", "drafter.head=a target.name=model", "output_dir=b"):
        target = target_for(*words.split())
        assert (target.quantization, target.template_args, target.device) == ("int4", {"think": False}, "auto")
    assert target_for("output_dir=a").dtype == "float32"
    assert target_for("output_dir=a", "target.quantization=none").quantization == "none"
    assert target_for("drafter.head=a", "target.name=owner/another").quantization == "none"

    cli("eval", "output_dir=a", "eval.limit=1", "eval.max_new_tokens=4", "eval.baselines=[]", "tree.nodes=2")
    results = read_json(Path("a/results.json"))
    assert results["config"]["target"]["quantization"] == "int4"
    assert (
        results["environment"]["target_fingerprint"] == read_json(Path("a/head/config.json"))["target"]["fingerprint"]
    )


def test_naming_the_base_model_keeps_the_adapter(adapted, target, cli):
    def answer_of(model):
        return target.chat.decode(reference(model, target.chat.prompt_tokens("a"), 12)) + "\n"

    cli(*TRAIN, "target.name=model", "target.adapter=adapter", "output_dir=a")
    generate = ["generate", "prompt=a", "generate.max_new_tokens=12", "target.name=model"]
    for head in ("output_dir=a", "drafter.head=a/head"):
        assert cli(*generate, head).out == answer_of(adapted) != answer_of(target.model)
    assert cli(*generate, "output_dir=a", "target.adapter=null").out == answer_of(target.model)
    assert "Resuming from step 1" in cli("train", "output_dir=a", "target.name=model", "train.max_steps=2").err


def test_another_model_must_say_whether_it_needs_the_adapter(adapted, cli):
    cli(*TRAIN, "target.name=model", "target.adapter=adapter", "output_dir=a")
    Path("model").rename("moved")
    assert "target.adapter=null" in cli("generate", "output_dir=a", "prompt=a", "target.name=moved", status=2).err
    cli("train", "output_dir=a", "target.name=moved", "target.adapter=adapter")
    target = target_for("output_dir=a")
    assert (Path(target.name), Path(target.adapter)) == (Path("moved").absolute(), Path("adapter").absolute())


def test_an_adapter_named_as_the_model_goes_on_without_a_warning_until_it_changes(adapted, cli):
    words = [*TRAIN, "target.name=adapter", "output_dir=a"]
    cli(*words)
    for again in (words, ["train", "output_dir=a"]):
        assert "Warning" not in cli(*again, "train.max_steps=2").err
    torch.manual_seed(1)
    retrained = get_peft_model(make_model(), LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False))
    retrained.peft_config["default"].base_model_name_or_path = "model"
    retrained.save_pretrained("adapter")
    assert "the adapter's weights differ" in cli(*words, "train.max_steps=3", status=2).err


def test_a_recipe_defines_the_target_too_and_what_was_given_beside_it_stays(cli):
    small = ["train.batch_tokens=64", "head.steps=2", "output_dir=a"]
    cli(*TRAIN, "recipe=qwen3-8b", "target.name=model", *small)
    assert target_for("output_dir=a").template_args == {"enable_thinking": False}
    assert "already finished" in cli("train", "output_dir=a").err
