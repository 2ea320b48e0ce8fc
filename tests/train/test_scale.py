import os
import re
import socket

import pytest
import torch
from conftest import SMALL_DATA, load_config
from safetensors.torch import load_file
from tiny import save_model, spawn, write_rows
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig

from draftsmith.conf.schema import choices_of
from draftsmith.data.shards import read_index
from draftsmith.data.store import Store
from draftsmith.files import read_lines
from draftsmith.heads.folder import load_head
from draftsmith.train.checkpoints import Checkpoints

TRAINING = [*SMALL_DATA, "train.max_steps=6", "train.batch_tokens=40", "train.softmax_size=32", "train.save_every=3"]


def assert_close_runs(first, second):
    lines = [[line["loss"] for line in read_lines(folder / "metrics.jsonl")] for folder in (first, second)]
    assert lines[0] == pytest.approx(lines[1], rel=1e-3)
    tensors = [load_file(folder / "checkpoints/step-000000006/tensors.safetensors") for folder in (first, second)]
    torch.testing.assert_close(
        *({k: t for k, t in side.items() if ":" not in k} for side in tensors), atol=3e-4, rtol=1e-3
    )


def train_in_two_processes(started_by, *words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    if started_by == "accelerate":
        launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--mixed_precision=fp16"]
        launcher += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    with spawn(*words, launcher=launcher, env=environment) as process:
        said = process.communicate(timeout=200)[0]
    assert process.returncode == 0, said


def test_each_process_streams_its_own_share(model_dir, tmp_path):
    words = [f"target.name={model_dir}", f"output_dir={tmp_path}", "data.features=stream", "data.buffer_tokens=400"]
    train_in_two_processes("torchrun", "train", *TRAINING, *words, "train.max_steps=24", "train.evaluations=1")
    store = Store(tmp_path / "data")
    writers = {entry.row: read_index(store.folder / entry.shard)[1].rank for entry in store.entries}
    assert writers == {row: row % 2 for row in range(40)} and store.is_finished
    progress = Checkpoints(tmp_path / "checkpoints").newest().progress
    assert progress.step == 24 and progress.turn_start and progress.rows_reached == [[0, 40]]


@pytest.mark.parametrize(("started_by", "fsdp"), [("accelerate", False), ("torchrun", True)])
def test_two_processes_give_the_weights_of_one(started_by, fsdp, model_dir, tmp_path, cli):
    words = ["train", f"target.name={model_dir}", *TRAINING]
    settings = [f"output_dir={tmp_path / 'two'}", f"train.fsdp={fsdp}", "train.accumulation=2"]
    train_in_two_processes(started_by, *words, *settings)
    cli(*words, f"output_dir={tmp_path / 'one'}")
    assert len(list(tmp_path.glob("two/data/shard-*"))) == 2
    assert_close_runs(tmp_path / "one", tmp_path / "two")


def test_accumulation_changes_nothing(model_dir, tmp_path, cli):
    for turns in (1, 4):
        cli(
            "train",
            f"target.name={model_dir}",
            *TRAINING,
            "head=dspark",
            f"train.accumulation={turns}",
            f"output_dir={tmp_path / str(turns)}",
        )
    assert_close_runs(tmp_path / "1", tmp_path / "4")


def test_a_long_row_and_a_large_vocabulary_never_meet_in_one_tensor(tmp_path, cli):
    """scripts/scaling.py measures the memory of this at full size."""

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model = save_model(tmp_path / "model", vocab_size=20_000, max_position_embeddings=4096)
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "answer": "xyz" * 1000}])
    words = [
        f"target.name={model}",
        f"output_dir={tmp_path}",
        f"data.path={path}",
        "data.regenerate=false",
        "data.max_length=4096",
        "target.device=cpu",
    ]
    cli("data", *words)
    with Largest() as largest:
        cli("train", *words, "train.max_steps=1", "head.steps=2", "head.vocab_size=null", "train.depth_keep=1")
    assert 10**6 < largest.size < 3000 * 3000


@pytest.mark.parametrize("recipe", choices_of("recipe"))
def test_recipes_pass_a_dry_run(recipe, model_dir, tmp_path, cli):
    (tmp_path / "config.json").write_text((model_dir / "config.json").read_text())
    said = cli(
        "train", f"recipe={recipe}", f"target.name={tmp_path}", "dry_run=true", f"output_dir={tmp_path / 'out'}"
    ).out
    assert all(word in said for word in ("parameters", "Memory", "Disk")) and not (tmp_path / "out").exists()
    assert load_config([f"recipe={recipe}"]) != load_config([])


@pytest.mark.parametrize("recipe", choices_of("recipe"))
def test_recipes_train_a_tiny_model_of_their_family(recipe, tmp_path, cli):
    kind = {"gpt-oss-20b": "gpt_oss", "qwen3-8b": "qwen3"}.get(recipe, "llama")
    shrunk = ["data.rows=6", "data.max_new_tokens=12", "train.max_steps=2", "train.batch_tokens=40"]
    model = save_model(tmp_path / "model", kind)
    cli("train", f"recipe={recipe}", f"target.name={model}", f"output_dir={tmp_path / 'out'}", *shrunk)
    assert [line["step"] for line in read_lines(tmp_path / "out/metrics.jsonl")] == [1, 2]
    assert load_head(tmp_path / "out").trained_depth == load_config([f"recipe={recipe}"]).head["steps"]


def test_a_dry_run_foretells_a_named_gpu(tmp_path, cli):
    sizes = {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
    }
    LlamaConfig(**sizes).save_pretrained(tmp_path)
    words = ["train", f"target.name={tmp_path}", f"output_dir={tmp_path / 'out'}", "data.features=stream"]

    def foretold(*settings):
        said = cli(*words, *settings).out
        assert said.count("(estimate") == 4 and "measured" not in said
        found = re.search(r"Data: (\S+) .* in (\S+) hours.*\nTraining: (\S+) steps.* in (\S+) hours", said)
        return [float(figure.replace(",", "")) for figure in found.groups()], said

    (tokens, data_hours, steps, training_hours), said = foretold("dry_run=h100", "budget=10h")
    assert data_hours + training_hours == pytest.approx(10, abs=0.1) and 2 <= steps * 8192 / tokens <= 4
    assert 5000 < tokens / data_hours / 3600 < 15_000 and "does not fit" not in said
    assert foretold("dry_run=8xH100", "budget=10h")[0][0] == pytest.approx(8 * tokens, rel=0.06)
    (tokens, _, steps, _), said = foretold("dry_run=l4", "train.max_steps=30000", "data.rows=100000")
    assert (tokens, steps) == (1e8, 30_000) and "does not fit" in said
    assert "h100" in cli(*words, "dry_run=h10", status=2).err and not (tmp_path / "out").exists()


def test_a_dry_run_foretells_the_real_sizes(trained, target, model_dir, tmp_path, cli):
    words = ["train", f"target.name={model_dir}", *SMALL_DATA, "dry_run=true", f"output_dir={tmp_path}"]
    said = cli(*words).out
    for title, module in (("Target", target.model), ("Head", load_head(trained))):
        assert re.search(f"{title}: .*, {sum(p.numel() for p in module.parameters()):,} parameters", said)

    def bytes_in(pattern):
        return sum(path.stat().st_size for path in trained.glob(pattern))

    def megabytes(words):
        return float(re.search(rf"{words}\D*([\d,.]+) MB", said)[1].replace(",", ""))

    tokens = Store(trained / "data").counts()["tokens"]
    assert megabytes("Disk for data") == pytest.approx(bytes_in("data/shard-*") / tokens, rel=0.01)
    assert megabytes("target's weights") == round((model_dir / "model.safetensors").stat().st_size / 1e6, 1)
    assert "rate" in said and "measured" not in said
    measured = re.search(
        r"Writing rate: ([\d,]+) .*measured.*\nTraining rate: .*measured", cli(*words, f"output_dir={trained}").out
    )
    store = Store(trained / "data")
    assert int(measured[1].replace(",", "")) == pytest.approx(
        store.counts()["supervised_tokens"] / store.seconds, rel=0.06
    )
    written = bytes_in("head/*.safetensors") + 2 * bytes_in("checkpoints/*80/*.safetensors")
    assert megabytes("two checkpoints") == pytest.approx(written / 1e6, abs=0.06)
