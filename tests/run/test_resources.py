"""Disk and memory: what is chosen from them, and what happens when they run out."""

from types import SimpleNamespace

import pytest
import torch
from conftest import SMALL_DATA
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import make_model

from draftsmith.data import answers, fill
from draftsmith.data.config import DataConfig
from draftsmith.data.store import Store
from draftsmith.engine import limits
from draftsmith.engine.engine import Engine
from draftsmith.run import estimate
from draftsmith.run.budget import drafts_per_token
from draftsmith.target.source import ModelSource
from draftsmith.train.learner import Learner

GB = 10**9


@pytest.mark.parametrize(
    ("device", "disk", "fits", "chosen"),
    [
        ("cpu", 400, True, "stored"),
        ("cpu", 300, True, "stream"),
        ("cpu", 300, False, "stored"),
        ("cuda", 2000, True, "stream"),
    ],
)
def test_the_choice_for_166_gb_of_features(device, disk, fits, chosen, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "free_disk", lambda folder: disk * GB)
    monkeypatch.setattr(estimate, "free_memory", lambda device: 128 * GB)
    features, reason = estimate.choose_features(166 * GB, tmp_path, torch.device(device), lambda: fits)
    assert features == chosen and "166.0 GB" in reason


def test_a_small_disk_gets_stream_features_and_the_store_keeps_them(model_dir, tmp_path, cli, monkeypatch):
    words = [f"target.name={model_dir}", f"output_dir={tmp_path}", *SMALL_DATA]
    with monkeypatch.context() as patch:
        patch.setattr(estimate, "free_disk", lambda folder: 1000)
        assert "Hidden states: stream" in cli("train", *words, "dry_run=true").out
        patch.setattr(estimate, "free_memory", lambda device: 1000)
        assert "does not fit in memory" in cli("train", *words, "dry_run=true").out
        patch.setattr(estimate, "free_memory", lambda device: 100 * GB)
        assert "Hidden states: stream" in cli("data", *words).err
    cli("data", *words, "data.rows=44")
    store = Store(tmp_path / "data")
    assert store.layers == () and len(store.rows_done) == 44


def test_a_disk_that_runs_low_ends_the_data_and_training_goes_on(model_dir, tmp_path, cli, monkeypatch):
    words = [f"target.name={model_dir}", f"output_dir={tmp_path}", *SMALL_DATA, "data.batch_size=4"]
    room = iter([GB] * 9)
    with monkeypatch.context() as patch:
        patch.setattr(fill, "free_disk", lambda folder: next(room, 1000))
        assert "so the data ends here" in cli("train", *words, "train.max_steps=1").err
    assert (tmp_path / "head").exists() and 10 <= len(Store(tmp_path / "data").rows_done) <= 14
    assert "40 rows read" in cli("data", *words).err


@pytest.mark.parametrize(
    ("owner", "method", "setting"),
    [
        (ModelSource, "_load_pretrained", "target.device_map"),
        (Engine, "step", "data.batch_size"),
        (Learner, "step", "train.accumulation"),
    ],
)
def test_out_of_memory_names_the_setting_to_change(owner, method, setting, model_dir, tmp_path, cli, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(owner, method, fail)
    words = [f"target.name={model_dir}", f"output_dir={tmp_path}", *SMALL_DATA, "target.runtime=eager"]
    assert setting in cli("train", *words, "train.max_steps=1", status=2).err


def test_a_gpu_batch_is_sized_for_typical_rows_and_long_ones_wait(target, monkeypatch):
    """Rows that outgrow the cache are read again, and give the same text."""
    config = DataConfig(max_new_tokens=60, max_length=128).sized_for("cpu", 512)
    prompts = [(row, [row + 1] * 20) for row in range(6)]

    def texts():
        documents = answers.Answerer(target, config, (1, 4), seed=0).answer(iter(prompts), lambda: False)
        return {one.row: (one.tokens, one.signals.features.float().sum().item()) for one in documents}

    roomy = texts()
    # Half of it is for the cache. A token has keys and values of 32 in four layers, and two layers of features.
    monkeypatch.setattr(limits, "free_memory", lambda device: 2 * 400 * (8 * 32 + 2 * 32) * 4)
    with monkeypatch.context() as patch:
        patch.setattr(target, "device", torch.device("cuda"))
        tight = answers.Answerer(target, config, (1, 4), seed=0).limits()
    assert (tight.sequences, tight.tokens) == (6, 400)
    monkeypatch.setattr(answers.Answerer, "limits", lambda self: tight)
    assert texts() == roomy


def test_an_adapter_whose_names_fit_no_layer_is_refused(model_dir, tmp_path, cli):
    get_peft_model(make_model(), LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name.replace(".layers.", ".language_model.layers."): one for name, one in load_file(path).items()}, path)
    words = [f"target.name={model_dir}", f"target.adapter={path.parent}", f"output_dir={tmp_path / 'run'}"]
    assert "adapter" in cli("data", *words, *SMALL_DATA, status=2).err


def test_a_share_above_one_trains_no_depth_twice():
    config = SimpleNamespace(anchor_share=2.0, depth_keep=0.5)
    assert drafts_per_token(SimpleNamespace(trained_depth=3), config) == 1 + 1 + 0.5
