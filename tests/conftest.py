import functools
import logging
import os
from types import SimpleNamespace

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when transformers imports it.

from hypothesis import settings
from tiny import make_target, save_model
from torch.fx.experimental.proxy_tensor import make_fx

from draftsmith.cli.main import main
from draftsmith.conf.loader import load_settings
from draftsmith.conf.values import CommandLine, from_file, values_of
from draftsmith.kernel import binding
from draftsmith.ops import graphs
from draftsmith.terminal import log

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The defaults depend on the processor, and tests should not.
PINNED = ["target.device=cpu", "target.dtype=float32", "train.precision=float32", "train.optimizer=muon"]
SMALL_DATA = ["data.rows=40", "data.max_new_tokens=16", "data.max_length=96", *PINNED]


def load_config(words, file=None):
    return load_settings(values_of(CommandLine(words, from_file(file) if file else {}).compose())).config


@pytest.fixture(autouse=True)
def plain_logging():
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def target():
    return make_target()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and check its exit status."""

    def call(*words, status=0):
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert code == status, out + err
        return SimpleNamespace(out=out, err=err)

    return call


@pytest.fixture(scope="session")
def trained(model_dir, tmp_path_factory):
    """The output folder of a short run. Tests must not change it."""
    folder = tmp_path_factory.mktemp("runs") / "trained"
    steps = ["train.max_steps=80", "train.batch_tokens=256", "train.lr=0.02"]
    assert main(["train", f"target.name={model_dir}", f"output_dir={folder}", *SMALL_DATA, *steps]) == 0
    return folder


@pytest.fixture
def on_store(model_dir, trained):
    """The words for training on that run's data."""
    return [f"target.name={model_dir}", f"data.store={trained / 'data'}", "train.batch_tokens=64", *PINNED]


@pytest.fixture
def rerun_graphs(monkeypatch):
    """The path that GPUs take, on a CPU. To replay a graph is to run its function again."""
    monkeypatch.setattr(graphs, "record", lambda function, inputs, pool, device: functools.partial(function, *inputs))
    monkeypatch.setattr(graphs, "captures", lambda device: True)
    monkeypatch.setattr(binding, "library", lambda: None)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)


@pytest.fixture
def traced(rerun_graphs, monkeypatch):
    """The recordings made. As a CUDA graph does, a trace keeps only tensor operations, and cannot read a value."""
    recordings = []

    def record(function, inputs, pool, device):
        recordings.append(make_fx(lambda *tensors: tuple(function(*tensors)))(*inputs))
        assert "lift_fresh" not in recordings[-1].code, "a tensor is made on the host"
        return functools.partial(recordings[-1], *inputs)

    monkeypatch.setattr(graphs, "record", record)
    for module in ("ops.sampling", "engine.tree_sampler", "engine.round_graphs"):
        monkeypatch.setattr(f"draftsmith.{module}.argmax", lambda scores: scores.argmax(-1))  # not NumPy's
    return recordings
