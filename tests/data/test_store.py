"""A store's manifest and key, and the work that a large one takes."""

import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny import make_tokenizer, save_model, write_rows

from draftsmith import UserError
from draftsmith.data import shards
from draftsmith.data.config import DataConfig, Source
from draftsmith.data.document import Document
from draftsmith.data.features import FeatureSource
from draftsmith.data.parts import Backlog, Inputs
from draftsmith.data.report import DataReport
from draftsmith.data.shards import write_shard
from draftsmith.data.store import Store
from draftsmith.kernel import binding
from draftsmith.target import target as target_module
from draftsmith.target.chat import Chat
from draftsmith.target.signals import TargetSignals
from draftsmith.target.vision.image import Image
from draftsmith.train.dataset import TrainingData

RELEASED = Path(__file__).parents[1] / "released"
GROWN = RELEASED / "b825711/grown"


def test_a_manifest_keeps_keys_that_it_does_not_know_and_names_damage(trained, tmp_path):
    path = shutil.copytree(trained / "data", tmp_path / "data") / "manifest.json"
    stored = json.loads(path.read_text()) | {"from_a_later_release": [1]}
    path.write_text(json.dumps(stored))
    Store(path.parent).update_manifest(filling_since=7.0)
    assert json.loads(path.read_text()) == stored | {"filling_since": 7.0}
    path.write_text(json.dumps(stored | {"finished": {"rows_read": "many"}}))
    with pytest.raises(UserError, match=r"manifest.json is damaged \(finished.rows_read: "):
        Store(path.parent)


def test_a_store_that_finished_its_cut_answers_gives_each_run_its_own():
    store = Store(GROWN / "data")
    trained_on = json.loads(next(GROWN.glob("checkpoints/*/state.json")).read_text())["data"]
    assert len(store.entries) == 10 and not store.cut_entries
    earlier = store.as_of(trained_on)
    assert len(earlier.entries) == 8 and earlier.cut_entries


@pytest.mark.parametrize("folder", ["finished/data", "b825711/finished/data"], ids=["910e6d2", "b825711"])
def test_a_released_store_numbers_the_rows_of_its_files_as_it_did(folder):
    """Or else growing it would make some rows twice, and others never."""
    store = Store(RELEASED / folder)
    inputs = Inputs(DataConfig(path=str(RELEASED / "prompts/*.jsonl")))
    rows = dict(Backlog(inputs, inputs.parts_of(store), store=None).rows(seed=0))
    chat = Chat(make_tokenizer())
    assert len(rows) == len(store.entries) == 12
    for document in map(store.read, store.entries):
        assert document.tokens[: document.last_answer.start] == chat.prompt_tokens(rows[document.row].messages)


def test_an_image_of_the_same_name_in_another_source_is_no_change(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_rows(tmp_path / name / "rows.jsonl", [{"prompt": name, "image": "1.png"}])
        (tmp_path / name / "1.png").write_text(name)
    inputs = Inputs(DataConfig(mix=[Source(str(tmp_path / name)) for name in "ab"]))
    span = SimpleNamespace(path="1.png", digest=Image(b"a").digest)
    store = SimpleNamespace(folder=tmp_path, entries=[SimpleNamespace(images=[span])])
    assert inputs.new_part(store, [inputs.first_part()]) is None
    (tmp_path / "a/1.png").write_text("edited")
    with pytest.raises(UserError, match=r"'1\.png' has changed"):
        inputs.new_part(store, [inputs.first_part()])


def test_tokens_are_ranked_by_the_definition_with_each_shard_opened_once(target, tmp_path, monkeypatch):
    vocabulary = target.spec.vocab_size
    Store.create(tmp_path, target.spec, target.frozen, {}, (4,))
    masses = []
    for shard in range(3):
        documents = []
        for row in range(shard, 60, 3):
            tokens, ids, logprobs = torch.randint(40, (9,)), torch.randint(80, (8, 4)), -torch.rand(8, 4).half() - 0.1
            logprobs[:2] = 0  # the prompt has no teacher
            signals = TargetSignals(torch.zeros(8, 1, 32), ids.int(), logprobs)
            documents.append(Document(row, tokens.tolist(), [False] * 3 + [True] * 6, signals))
            mass = 0.1 * tokens[:3].bincount(minlength=vocabulary) + 0.4 * tokens[3:].bincount(minlength=vocabulary)
            mass += ids[2:].flatten().bincount(logprobs[2:].flatten().float().exp(), vocabulary)
            masses += [mass] if row < 53 else []  # the last rows are held out
        write_shard(tmp_path, documents, {}, 0, 1.0)
    store = Store(tmp_path)
    data = TrainingData(store, FeatureSource(store), torch.device("cpu"))

    opened = []
    real_open = shards.safe_open
    monkeypatch.setattr(shards, "safe_open", lambda path, kind: opened.append(path) or real_open(path, kind))
    scores = (torch.stack(masses).sqrt().sum(0) + 0.3) / (torch.arange(vocabulary) + 500).sqrt()
    assert data.ranked_tokens.tolist() == scores.argsort(descending=True).tolist()
    assert len(opened) == 3
    store.check_ahead()
    assert len(opened) <= 6


def test_a_shards_notes_keep_names_that_are_not_utf_8(tmp_path):
    report = DataReport(["prompt"], ["caf\udce9"], Counter({"a note on caf\udce9": 2}))
    _, notes = shards.read_index(write_shard(tmp_path, [], {7: "caf\udce9"}, rank=0, seconds=1.0, report=report))
    assert (notes.remarks, notes.dropped) == (report, {7: "caf\udce9"})


def test_answers_written_in_int8_never_mix_with_exact_ones(tmp_path, cli, monkeypatch):
    if not (binding.library() and binding.library().draftsmith_fast_groups()):
        pytest.skip("this processor has no fast int8 products")
    packings = []
    load = target_module.load_packed
    monkeypatch.setattr(target_module, "load_packed", lambda source, bits: packings.append(bits) or load(source, bits))
    model = save_model(tmp_path / "model", hidden_size=256, num_hidden_layers=2)
    words = ["data", f"target.name={model}", "target.device=cpu", "data.max_new_tokens=12"]
    exact, rounded = f"output_dir={tmp_path / 'exact'}", f"output_dir={tmp_path / 'rounded'}"

    cli(*words, exact, "data.rows=1", "target.dtype=float32")
    assert "2 rows read" in cli(*words, exact, "data.rows=2", "target.dtype=auto").err
    assert 8 not in packings and Store(tmp_path / "exact/data").key["target"]["dtype"] == "torch.float32"

    cli(*words, rounded, "data.rows=1")
    said = cli(*words, rounded, "data.rows=2", "target.dtype=float32", status=2).err
    assert "target.dtype was auto (int8), now torch.float32" in said
    assert "2 rows read" in cli(*words, rounded, "data.rows=2", "target.dtype=auto").err
    assert packings.count(8) == 2
