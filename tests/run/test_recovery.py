"""Whatever stops a run, the same command ends with the same weights."""

import errno
import os
import signal
import time

import pytest
import torch
from conftest import SMALL_DATA
from safetensors.torch import load_file
from tiny import save_model, spawn

from draftsmith import files
from draftsmith.cli.main import main
from draftsmith.heads.folder import load_head
from draftsmith.train import checkpoints, objective, trainer

STEPS = 30


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Tied embeddings and a reduced vocabulary, over several epochs."""
    folder = tmp_path_factory.mktemp("unbroken")
    words = [
        "train",
        f"target.name={save_model(folder / 'model', tie_word_embeddings=True)}",
        *SMALL_DATA,
        "head.vocab_size=150",
    ]
    words += [f"train.max_steps={STEPS}", "train.batch_tokens=100", "train.save_every=1", "train.softmax_size=32"]
    assert main([*words, f"output_dir={folder}"]) == 0
    return words, folder


def assert_same_end(folder, unbroken):
    for name in ("head/model.safetensors", f"checkpoints/step-{STEPS:09d}/tensors.safetensors"):
        torch.testing.assert_close(load_file(folder / name), load_file(unbroken[1] / name), atol=0, rtol=0)
    assert [line["step"] for line in files.read_lines(folder / "metrics.jsonl")] == list(range(1, STEPS + 1))


def at_step(monkeypatch, step, action):
    original = trainer.Trainer._step

    def wrapped(self, *arguments):
        if self.progress.step == step:
            action()
        return original(self, *arguments)

    monkeypatch.setattr(trainer.Trainer, "_step", wrapped)


def test_kill_during_a_save(unbroken, tmp_path, cli):
    words = [*unbroken[0], f"output_dir={tmp_path}"]
    with spawn(*words) as process:
        while not (list(tmp_path.glob("checkpoints/.*partial")) and list(tmp_path.glob("checkpoints/step-*"))):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.0005)
        process.kill()
    assert "Resuming from step" in cli(*words).err
    assert_same_end(tmp_path, unbroken)


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_signals_save_first(kind, unbroken, tmp_path, cli, monkeypatch):
    words = [*unbroken[0], f"output_dir={tmp_path}", "train.save_every=1000"]
    with monkeypatch.context() as patch:
        at_step(patch, 6, lambda: os.kill(os.getpid(), kind))
        assert "saved at step 7" in cli(*words, status=130).err
    assert "Resuming from step 7" in cli(*words).err
    assert_same_end(tmp_path, unbroken)


@pytest.mark.parametrize("fault", ["Could not write", "not finite"])
def test_a_full_disk_or_a_bad_loss_leaves_the_last_checkpoint(fault, unbroken, tmp_path, cli, monkeypatch):
    def full_disk(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def not_a_number(states, *others, real=objective.output_loss):
        return real(states * torch.nan, *others)

    words = [*unbroken[0], f"output_dir={tmp_path}"]
    broken = (
        (objective, "output_loss", not_a_number) if fault == "not finite" else (checkpoints, "save_file", full_disk)
    )
    with monkeypatch.context() as patch:
        at_step(patch, 5, lambda: patch.setattr(*broken))
        assert fault in cli(*words, status=2).err
    newest = tmp_path / "checkpoints/step-000000005/tensors.safetensors"
    newest.write_bytes(newest.read_bytes()[:-9])
    said = cli(*words).err
    assert "is cut off or damaged" in said and "Resuming from step 4" in said
    assert_same_end(tmp_path, unbroken)


def test_a_run_that_predates_the_fitted_start_goes_on_without_it(on_store, tmp_path, cli, monkeypatch):
    words, off = ["train", *on_store, "train.max_steps=6"], ["train.fitted_start=false", "train.freeze_output=false"]
    cli(*words, *off, f"output_dir={tmp_path / 'unbroken'}")
    words.append(f"output_dir={tmp_path / 'old'}")
    for step, extra in ((1, off), (3, [])):
        with monkeypatch.context() as patch:
            at_step(patch, step, lambda: os.kill(os.getpid(), signal.SIGINT))
            cli(*words, *extra, status=130)
        if extra:
            state = files.read_json(path := tmp_path / "old/checkpoints/step-000000002/state.json")
            del state["settings"]["train"]["fitted_start"], state["settings"]["train"]["freeze_output"], state["plan"]
            files.write_json(path, state | {"format_version": 1})
            for newer in ("draftsmith.json", "config.yaml"):
                (tmp_path / "old" / newer).unlink()
    assert "Resuming from step 4" in cli(*words).err
    ends = [load_head(tmp_path / name) for name in ("old", "unbroken")]
    assert ends[0].options == ends[1].options
    torch.testing.assert_close(*(head.state_dict() for head in ends), atol=0, rtol=0)


def test_other_settings_and_a_second_run_are_refused(unbroken, cli):
    words = [*unbroken[0], f"output_dir={unbroken[1]}"]
    assert "train.lr was None, now 0.5" in cli(*words, "train.lr=0.5", status=2).err
    with files.exclusive(unbroken[1]):
        assert "Another run is using" in cli(*words, status=2).err


def test_a_folder_survives_a_kill_between_its_two_renames(tmp_path):
    (tmp_path / ".head.previous").mkdir()
    files.recover(tmp_path / "head")
    assert [path.name for path in tmp_path.iterdir()] == ["head"]
