import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from conftest import SMALL_DATA
from tiny import STOP, TEMPLATE, annotate, make_tokenizer, reference, save_model, write_rows

from draftsmith.data import build
from draftsmith.data.config import DataConfig
from draftsmith.data.prepare import Preparer
from draftsmith.data.readers.formats import Conversation
from draftsmith.data.report import DataReport
from draftsmith.data.store import Store
from draftsmith.ops.sampling import topk_logprobs
from draftsmith.target.chat import Chat
from draftsmith.train.batches import Collator

TURNS = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Q", "ab", "R", "cd"], strict=True)
]
# Thinking models write an empty block into the last turn only, and into the prompt when thinking is off.
THINKING = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    "{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% if not think %}<think></think>{% endif %}{% endif %}"
)


def documents_of(folder):
    store = Store(folder)
    return [store.read(entry) for entry in store.entries]


def written_documents(chat):
    preparer = Preparer(SimpleNamespace(chat=chat, stop_tokens={STOP}), DataConfig().sized_for("cpu", 200))
    return preparer.documents(Conversation(TURNS), 0, DataReport())


def test_exactly_the_pairs_inside_answers_are_supervised(target):
    (document,) = written_documents(target.chat)
    batch = Collator([0], 3, torch.device("cpu")).pack([annotate(target, document, (4,), 4)])
    found = [
        [target.chat.decode(batch.roots[row : row + depth + 2].tolist(), special=True) for row in level.rows]
        for depth, level in enumerate(batch.levels)
        if level.weights.any()
    ]
    assert found == [["ab", "b</s>", "cd", "d</s>"], ["ab</s>", "cd</s>"]]


@pytest.mark.parametrize("think", [False, True])
def test_each_answer_follows_its_own_generation_prompt(think):
    chat = Chat(make_tokenizer(THINKING), {"think": think})
    documents = written_documents(chat)
    assert len(documents) == 2
    for document, turn in zip(documents, (1, 3), strict=True):
        start = document.loss_mask.index(True)
        assert document.tokens[:start] == chat.prompt_tokens(TURNS[:turn])
        assert (
            chat.decode(document.tokens[start:], special=True)
            == "<think></think>" * think + TURNS[turn]["content"] + "</s>"
        )


def test_stored_answers_and_features_are_the_targets_own(target, trained):
    documents, opening = documents_of(trained / "data"), target.chat.encode("<s>user\n")
    assert len({tuple(document.tokens) for document in documents}) > 30
    for document in documents[:6]:
        start, stored = document.last_answer.start, document.signals
        assert document.tokens[: len(opening)] == opening
        assert target.chat.decode(document.tokens[:start], special=True).endswith("</s>\n<s>assistant\n")
        assert document.tokens[start:] == reference(target.model, document.tokens[:start], 16)
        fresh = annotate(target, document, Store(trained / "data").layers, 32).signals
        torch.testing.assert_close(stored.features, fresh.features, atol=0.02, rtol=0.02)
        taught = torch.tensor(document.loss_mask[1:])
        assert taught[: start - 1].any()  # the synthetic prompt's words too
        torch.testing.assert_close(
            stored.teacher_logprobs[taught], fresh.teacher_logprobs[taught], atol=0.01, rtol=0.01
        )


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_5_text"])
def test_base_models_and_hybrids_synthesize_data_and_train(kind, tmp_path, cli):
    model = save_model(tmp_path / "model", kind, template=None)
    cli("train", f"target.name={model}", f"output_dir={tmp_path}", *SMALL_DATA, "data.rows=4", "train.max_steps=2")
    assert {document.tokens[0] for document in documents_of(tmp_path / "data")} == {256}


def test_likeliest_equals_a_full_sort():
    logits = torch.randn(3, 9001)
    torch.testing.assert_close(topk_logprobs(logits, 8), tuple(logits.log_softmax(-1).topk(8)))


@pytest.mark.parametrize("regenerate", [True, False])
def test_rows_read_are_rows_kept_plus_rows_dropped(regenerate, model_dir, tmp_path, cli):
    tools = {"tools": [{"name": "f"}], "messages": [TURNS[0], {"role": "assistant", "tool_calls": [{"name": "f"}]}]}
    rows = [
        {"messages": TURNS},
        tools,
        {"text": "Some plain text"},
        {"prompt": "a" * 200, "answer": "b"},
        {"prompt": ""},
    ]
    words = [
        f"data.path={write_rows(tmp_path / 'a.jsonl', rows)}",
        f"data.regenerate={regenerate}",
        "data.max_length=120",
    ]
    said = cli("data", f"target.name={model_dir}", f"output_dir={tmp_path}", *words).err
    assert "5 rows read, 3 kept, 2 dropped" in said
    assert Store(tmp_path / "data").counts()["rows_dropped"] == {"no prompt": 1, "prompt fills data.max_length": 1}


def test_no_usable_row_is_an_error_that_can_be_mended_in_place(model_dir, tmp_path, cli):
    words = [
        f"target.name={model_dir}",
        f"output_dir={tmp_path}",
        f"data.path={write_rows(tmp_path / 'a.jsonl', [{'prompt': 'a' * 50}])}",
    ]
    assert "No row can be trained on" in cli("train", *words, "data.max_length=20", status=2).err
    assert "1 kept" in cli("data", *words, "data.max_length=90").err


def test_preview_marks_the_supervised_tokens(model_dir, tmp_path, cli):
    words = [
        f"data.path={write_rows(tmp_path / 'a.jsonl', [{'messages': TURNS}])}",
        "data.regenerate=false",
        "data.preview=true",
    ]
    assert (
        "assistant\n⟦ab</s>⟧\n<s>user"
        in cli("data", f"target.name={model_dir}", f"output_dir={tmp_path / 'o'}", *words).out
    )
    assert not (tmp_path / "o").exists()


def test_generation_resumes_where_it_stopped(model_dir, trained, tmp_path, cli, monkeypatch):
    words, rows = ["data", f"target.name={model_dir}", f"output_dir={tmp_path}", *SMALL_DATA], build.Builder.rows

    def interrupted(*arguments):
        yield from (row for row, _ in zip(rows(*arguments), range(7), strict=False))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(build.Builder, "rows", interrupted)
        cli(*words, status=130)
    assert len(documents_of(tmp_path / "data")) == 7
    cli(*words)
    assert [d.tokens for d in documents_of(tmp_path / "data")] == [d.tokens for d in documents_of(trained / "data")]


def test_a_store_grows_only_when_more_is_asked_for(model_dir, tmp_path, cli):
    words = ["data", f"target.name={model_dir}", f"output_dir={tmp_path}", *SMALL_DATA]
    for rows, expected in ((5, 5), (5, 5), (3, 5), (9, 9)):
        assert f"{expected} rows read" in cli(*words, f"data.rows={rows}").err


def test_a_stale_store_is_refused(model_dir, trained, tmp_path, cli):
    shutil.copytree(trained / "data", tmp_path / "data")
    words = ["train", f"output_dir={tmp_path}", "train.max_steps=1", *SMALL_DATA]
    retemplated = shutil.copytree(model_dir, tmp_path / "model")
    make_tokenizer(TEMPLATE.replace("\n", " ")).save_pretrained(retemplated)
    assert "the chat template differs" in cli(*words, f"target.name={retemplated}", status=2).err
    assert "weights differ" in cli(*words, f"target.name={save_model(tmp_path / 'other', seed=3)}", status=2).err
    assert "data.top_k was 32, now 4" in cli(*words, "data.top_k=4", status=2).err
    assert "reads layers [0]" in cli(*words, "head.taps=[0,2,3]", status=2).err


def test_a_cut_off_shard_is_named_and_can_be_made_again(trained, tmp_path, cli):
    shutil.copytree(trained / "data", tmp_path / "data")
    shard = next((tmp_path / "data").glob("shard-*"))
    shard.write_bytes(shard.read_bytes()[:-100])
    words = ["train", f"output_dir={tmp_path}", "train.max_steps=1", *SMALL_DATA]
    assert f"{shard.name} is cut off" in cli(*words, status=2).err
    shard.unlink()
    assert "40 rows read" in cli(*words).err


def test_a_store_too_large_for_the_disk_is_refused_first(model_dir, tmp_path, cli):
    words = ["data.rows=10000000000", "data.features=stored"]
    said = cli("data", f"target.name={model_dir}", f"output_dir={tmp_path}", *words, status=2).err
    assert "data.features=stream" in said and not Store.exists(tmp_path / "data")


def test_a_mix_with_synthetic_prompts(model_dir, tmp_path, cli):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": f"Row {row}", "answer": "ok"} for row in range(10)])
    (tmp_path / "mix.yaml").write_text(
        json.dumps({"data": {"regenerate": False, "mix": [{"path": str(path)}, {"weight": 1}]}})
    )
    cli("data", "--config", tmp_path / "mix.yaml", f"target.name={model_dir}", f"output_dir={tmp_path}", *SMALL_DATA)
    texts = [make_tokenizer().decode(document.tokens) for document in documents_of(tmp_path / "data")]
    assert sum(text.endswith("ok</s>") for text in texts) == 10 < len(texts)
