"""`data.features=stream`: turns of making data and training, through a replay buffer."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from conftest import SMALL_DATA
from tiny import write_rows

import draftsmith
from draftsmith.conf.values import from_command_line
from draftsmith.data import fill
from draftsmith.data.answers import Answerer
from draftsmith.data.buffer import ReplayBuffer
from draftsmith.data.extraction import Extractor
from draftsmith.data.store import Store
from draftsmith.files import read_lines
from draftsmith.run import feed, stream
from draftsmith.run.budget import Pace
from draftsmith.train import trainer
from draftsmith.train.learner import Learner

STREAM = [*SMALL_DATA, "data.features=stream", "data.buffer_tokens=400", "train.batch_tokens=40", "train.evaluations=1"]


@pytest.fixture
def seen(monkeypatch):
    """The rows that each step trained on, and those that the target read again."""
    found = SimpleNamespace(steps=[], read_again=[])

    def step(self, inputs, *rest, real=Learner.step):
        found.steps.append([document.row for document in inputs.documents])
        return real(self, inputs, *rest)

    def extract(self, documents, real=Extractor.extract):
        found.read_again += [document.row for document in documents]
        return real(self, documents)

    monkeypatch.setattr(Learner, "step", step)
    monkeypatch.setattr(Extractor, "extract", extract)
    return found


def run_in(folder, model_dir, *words):
    return draftsmith.Run(folder, model_dir, settings=from_command_line([*STREAM, *words]))


def rows_of(entries):
    return {entry.row for entry in entries}


def test_every_row_is_written_once_and_replayed_and_only_tokens_are_stored(seen, model_dir, tmp_path):
    run_in(tmp_path, model_dir, "train.max_steps=36").train()
    store = Store(tmp_path / "data")
    training, held_out = store.split()
    assert store.is_finished and len(store.rows_done) == 40 and len(store.layers) == 0
    assert sum(path.stat().st_size for path in store.folder.glob("shard-*")) < 20 * store.counts()["tokens"]
    uses = Counter(itertools.chain(*seen.steps))
    assert uses.keys() == rows_of(training) and 2 <= min(uses.values()) <= max(uses.values()) <= 4
    assert max(seen.steps[0]) < 20 < min(seen.steps[-1]) and rows_of(held_out) == {0, 8, 16, 24, 32}
    # A row is read again only if it overflowed the buffer.
    assert len(set(seen.read_again) - rows_of(held_out)) <= 3


@pytest.mark.parametrize("stops_in", ["training", "writing"])
def test_a_stopped_run_fills_its_buffer_again_and_goes_on(stops_in, seen, model_dir, tmp_path, monkeypatch):
    run_in(tmp_path / "whole", model_dir, "train.max_steps=24").train()
    whole, seen.steps = seen.steps, []

    def stop(*_):
        raise KeyboardInterrupt

    def on_step(line):
        if line["step"] == 2:
            stop() if stops_in == "training" else patch.setattr(Answerer, "answer", stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run_in(tmp_path / "cut", model_dir, "train.max_steps=24").train(on_step=on_step)
    assert len(seen.steps) < 12 and len(Store(tmp_path / "cut/data").rows_done) < 20
    draftsmith.Run(tmp_path / "cut").train()
    assert seen.steps == whole
    losses = [[line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")] for name in ("whole", "cut")]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_a_longer_run_gets_new_rows_and_then_goes_round_the_store(seen, model_dir, tmp_path):
    run_in(tmp_path, model_dir, "train.max_steps=2", "data.rows=8").train()
    run_in(tmp_path, model_dir, "train.max_steps=50", "data.rows=24").train()
    training, _ = Store(tmp_path / "data").split()
    uses = Counter(itertools.chain(*seen.steps))
    assert len(training) == 21 and uses.keys() == rows_of(training) and min(uses.values()) >= 4
    assert 1 in seen.read_again and any(1 in rows for rows in seen.steps[30:])


@pytest.mark.parametrize(("step_seconds", "share"), [(0.25, 0.8), (1.25, 0.5)])
def test_the_measured_rates_split_the_budget(step_seconds, share, model_dir, tmp_path, monkeypatch):
    """A row of about 16 supervised tokens takes a second. The first estimate of training's rate is far off."""
    clock = SimpleNamespace(now=0.0)
    for module in (fill, feed, stream, trainer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def taking(seconds, method):
        def slow(self, work, *rest):
            clock.now += seconds * bool(work)
            return method(self, work, *rest)

        return slow

    monkeypatch.setattr(ReplayBuffer, "keep", taking(1, ReplayBuffer.keep))
    monkeypatch.setattr(Learner, "step", taking(step_seconds, Learner.step))
    monkeypatch.setattr(Pace, "measure", lambda *_, **__: Pace(training=10, writing=10))
    run_in(tmp_path, model_dir, "budget=60s", "data.rows=null", "data.batch_size=2", "data.buffer_tokens=250").train()
    store = Store(tmp_path / "data")
    assert store.is_finished and store.seconds / 60 == pytest.approx(share, abs=0.13) and 60 <= clock.now < 70


def test_the_files_own_answers_stream_and_no_validation_prompt_is_trained_on(seen, model_dir, tmp_path):
    rows = [{"prompt": f"Say {number}", "answer": f"It is {number}."} for number in range(40)]
    files = [f"data.path={write_rows(tmp_path / 'a.jsonl', rows)}", "data.regenerate=false"]
    files.append(f"data.validation_path={write_rows(tmp_path / 'b.jsonl', rows[::2])}")
    run_in(tmp_path / "run", model_dir, *files, "train.max_steps=16").train()
    store = Store(tmp_path / "run/data")
    trained_on = set(itertools.chain(*seen.steps))
    assert len(store.rows_done) == 40 and 16 <= len(trained_on) < 28


def test_eight_bits_keep_small_channels_beside_a_huge_one(target, trained):
    store = Store(trained / "data")
    documents = [store.read(entry) for entry in store.entries[:3]]
    documents[0].signals.features[:, 0, 0] = 3000
    buffer = ReplayBuffer(store, target, store.layers, capacity=sum(len(one.tokens) for one in documents[:2]))
    buffer.keep(documents)
    for original, fetched in zip(documents, buffer.fetch(store.entries[:3]), strict=True):
        exact, rounded = (one.signals.features[:, 1:].float() for one in (original, fetched))
        assert (rounded - exact).norm() < 0.01 * exact.norm()
        assert torch.equal(original.signals.teacher_ids[-3:, 0], fetched.signals.teacher_ids[-3:, 0])


def test_a_buffer_beyond_memory_is_refused_before_any_data(model_dir, tmp_path, cli):
    words = [f"target.name={model_dir}", f"output_dir={tmp_path}", *STREAM, f"data.buffer_tokens={10**13}"]
    assert "Lower data.buffer_tokens" in cli("train", *words, status=2).err and not Store.exists(tmp_path / "data")
