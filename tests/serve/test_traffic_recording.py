import signal
import socket
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest
import torch
from conftest import PINNED
from serving import ask, metric, serving, wait_for
from tiny import TEMPLATE, annotate, save_model, spawn
from transformers import AutoTokenizer

import draftsmith
from draftsmith.data.store import Store
from draftsmith.errors import UserError
from draftsmith.serve import recorder
from draftsmith.target.chat import Chat
from draftsmith.terminal import console, log

STEPS = ["train.batch_tokens=128", "train.lr=0.02", *PINNED]


@pytest.fixture
def at_once(monkeypatch):
    """Each conversation is written as soon as it ends."""
    monkeypatch.setattr(recorder, "SHARD_SECONDS", 0)


def converse(served, numbers):
    """Returns when the recorder has dealt with them all."""
    before = metric(served, "draftsmith_recorded_total")
    for number in numbers:
        ask(served, f"Question {number}", max_tokens=16, extra_body={"min_tokens": 16})
    wait_for(lambda: metric(served, "draftsmith_recorded_total") == before + len(numbers))


def rows(folder):
    return [entry.row for entry in Store(folder).entries]


def test_a_recording_holds_what_the_target_computes_and_a_head_learns_from_it(trained, target, tmp_path, cli):
    folder = tmp_path / "traffic"
    prompts = [f"The same long opening, and then question {number}" for number in range(6)]
    with serving(f"output_dir={trained}", f"serve.record={folder}", "data.max_length=80") as served:
        texts = [ask(served, prompt, max_tokens=12).choices[0].message.content for prompt in prompts]
        ask(served, "A secret", store=False)
        ask(served, "A load test", extra_body={"ignore_eos": True})
        ask(served, "Too long " * 9)
        ask(served, "Cut off at the limit", max_tokens=99, extra_body={"min_tokens": 99})
        wait_for(lambda: metric(served, "draftsmith_recorded_total", outcome="too_long") == 1)

    store = Store(folder)
    *documents, cut_off = [store.read(entry) for entry in store.entries]
    assert len(cut_off.tokens) == 80
    for prompt, text, document in zip(prompts, texts, documents, strict=True):
        start = document.last_answer.start
        assert document.tokens[:start] == target.chat.prompt_tokens(prompt)
        assert target.chat.decode(document.tokens[start:]) == text
    for document in [*documents, cut_off]:
        fresh = annotate(target, document, store.layers, top_k=32).signals
        torch.testing.assert_close(document.signals.features, fresh.features, atol=0.02, rtol=0.02)
        torch.testing.assert_close(document.signals.teacher_logprobs, fresh.teacher_logprobs, atol=0.01, rtol=0.01)
        assert torch.equal(document.signals.teacher_ids[:, 0], fresh.teacher_ids[:, 0])
    assert folder.stat().st_mode & 0o077 == 0

    words = [f"data.store={folder}", f"train.init_from={trained / 'head'}", "train.max_steps=20", *STEPS]
    cli("train", f"output_dir={tmp_path / 'tuned'}", *words)
    assert rows(folder) == list(range(7))
    before, after = (
        draftsmith.load(head=run / "head", nodes=6, dtype="float32").generate(prompts[0], 12).acceptance_length
        for run in (trained, tmp_path / "tuned")
    )
    assert after > before


def test_a_recording_keeps_its_newest_within_its_limit_but_never_takes_from_training(
    trained, tmp_path, at_once, caplog
):
    folder = tmp_path / "traffic"
    words = [f"output_dir={trained}", f"serve.record={folder}", "serve.record_gb=0.0003"]
    settings = {"data.store": folder, "train.init_from": trained / "head", "train.batch_tokens": 32}

    def train(steps, on_step=None):
        return draftsmith.Run(tmp_path / "tuned", settings=settings | {"train.max_steps": steps}).train(on_step)

    with serving(*words) as served:
        with pytest.raises(UserError, match="no conversation yet"):
            train(2)
        converse(served, range(3))
        assert train(2).steps == 2
        converse(served, range(3, 5))
        assert train(4).steps == 4  # it goes on, with the new rows
        assert "5 rows read" in caplog.text

        def fill_up(step):
            if len(rows(folder)) == 5:
                converse(served, range(5, 20))

        train(7, fill_up)
        assert rows(folder)[0] == 0 and metric(served, "draftsmith_recorded_total", outcome="in_use") > 0
        converse(served, range(20, 25))
    assert rows(folder)[-5:] == list(range(20, 25))
    assert rows(folder)[0] > 0
    assert 200_000 < sum(path.stat().st_size for path in folder.iterdir()) <= 300_000

    kept = rows(folder)
    with pytest.raises(UserError, match="which is more than"), serving(*words, "serve.record_gb=0.0001"):
        pass
    assert rows(folder) == kept


def test_a_recording_is_one_servers_of_one_model_and_takes_no_other_rows(model_dir, tmp_path, cli, at_once):
    folder = tmp_path / "traffic"
    words = [f"target.name={model_dir}", f"serve.record={folder}", "serve.port=0", f"output_dir={tmp_path / 'run'}"]
    with serving(*words) as served:
        converse(served, [0])
        assert "Another run is using" in cli("serve", *words, status=2).err
    other = save_model(tmp_path / "other", seed=1)
    wider = save_model(tmp_path / "wider", hidden_size=64)
    assert "other shapes" in cli("serve", *words, f"target.name={wider}", status=2).err
    assert "weights differ" in cli("train", *words, f"data.store={folder}", f"target.name={other}", status=2).err
    assert "trained on as it is" in cli("data", *words, f"data.store={folder}", "data.temperature=1", status=2).err
    assert rows(folder) == [0]


def prompts_in(store):
    documents = [store.read(entry) for entry in store.entries]
    return sorted(document.tokens[: document.last_answer.start] for document in documents)


def test_new_weights_record_beside_the_old_rows_and_any_target_answers_them_all(model_dir, tmp_path, at_once):
    folder = tmp_path / "traffic"
    tuned = save_model(tmp_path / "tuned", seed=1)
    for model, numbers in ((model_dir, [0, 1]), (tuned, [2])):
        with serving(f"target.name={model}", f"serve.record={folder}") as served:
            converse(served, numbers)
    assert (rows(folder / "earlier/0001"), rows(folder)) == ([0, 1], [2])
    assert Store(folder / "earlier/0001").spec.model == str(model_dir)

    other = save_model(tmp_path / "other", template=TEMPLATE.replace("<s>", "<s>#"), hidden_size=64)
    run = draftsmith.Run(tmp_path / "run", other, settings={"data.path": folder, "data.max_new_tokens": 4})
    chat = Chat(AutoTokenizer.from_pretrained(other))
    assert prompts_in(Store(run.make_data().folder)) == sorted(chat.prompt_tokens(f"Question {n}") for n in range(3))

    # The earlier store is the first to go, and goes whole.
    with serving(f"target.name={tuned}", f"serve.record={folder}", "serve.record_gb=0.00018") as served:
        converse(served, range(3, 9))
    assert not list((folder / "earlier").iterdir()) and rows(folder)[-1] == 8
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 180_000
    assert {path.stem for path in folder.glob("*.jsonl")} == {path.stem for path in folder.glob("shard-*.safetensors")}


def test_a_recording_of_tokens_alone_is_prompts_too(tmp_path):
    released = Path(__file__).parents[1] / "released"
    recording = released / "b825711/recording"
    run = draftsmith.Run(tmp_path, released / "model", settings={"data.path": recording, "data.max_new_tokens": 4})
    assert prompts_in(Store(run.make_data().folder)) == prompts_in(Store(recording))


def test_a_store_is_prompts_for_another_template(model_dir, tmp_path):
    system = {"role": "system", "content": "Be brief."}
    chats = [[{"role": "user", "content": "Hi"}], [system, {"role": "user", "content": "Bye"}]]
    store = draftsmith.Run(tmp_path / "first", model_dir, settings={"data.max_new_tokens": 4}).make_data(chats).folder
    other = save_model(tmp_path / "other", template=TEMPLATE.replace("<s>", "<s>#"))
    run = draftsmith.Run(tmp_path / "second", other, settings={"data.path": store, "data.max_new_tokens": 4})
    chat = Chat(AutoTokenizer.from_pretrained(other))
    assert prompts_in(Store(run.make_data().folder)) == sorted(map(chat.prompt_tokens, chats))


def test_recorded_requests_are_answered_again_in_their_own_format(model_dir, target, tmp_path):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [1, 2]}}}
    with serving(f"target.name={model_dir}", f"serve.record={tmp_path / 'traffic'}") as served:
        ask(served, "A", response_format=schema)
        ask(served, "B", extra_body={"regex": "yes"})
    run = draftsmith.Run(tmp_path / "run", model_dir, settings={"data.path": tmp_path / "traffic"})
    store = Store(run.make_data().folder)
    answers = {target.chat.decode(one.tokens[one.last_answer.start :]) for one in map(store.read, store.entries)}
    assert answers == {"[1, 2]", "yes"}


def test_a_disk_that_fails_does_not_end_the_serving(model_dir, tmp_path, at_once, monkeypatch, caplog):
    def full(*arguments):
        raise OSError("No space left on device")

    with serving(f"target.name={model_dir}", f"serve.record={tmp_path}") as served:
        with monkeypatch.context() as patch:
            patch.setattr("draftsmith.data.shards.save_file", full)
            converse(served, [0])
        converse(served, [1])
    assert rows(tmp_path) == [1] and "No space left" in caplog.text


def test_a_log_that_cannot_be_written_does_not_end_the_serving(model_dir, tmp_path, cli, monkeypatch):
    def full(*arguments, **options):
        raise OSError("No space left on device")

    cli("serve", status=2)  # which leaves the command line's handler on the log
    assert log.handlers
    with serving(f"target.name={model_dir}", f"serve.record={tmp_path}", "data.max_length=32") as served:
        monkeypatch.setattr(console, "print", full)
        ask(served, "Too long " * 9, extra_body={"unknown": 1})
        next_reply = ask(served)
    assert next_reply.choices and rows(tmp_path) == [0]


def test_a_recording_is_private_in_a_folder_that_was_not(model_dir, tmp_path):
    def modes():
        return [path.stat().st_mode & 0o777 for path in (tmp_path, *tmp_path.glob("shard-*"))]

    for shards in (1, 2):
        for path in (tmp_path, *tmp_path.glob("shard-*")):
            path.chmod(0o755)
        with serving(f"target.name={model_dir}", f"serve.record={tmp_path}") as served:
            ask(served)
        assert modes() == [0o700] + [0o600] * 2 * shards


def test_the_command_completes_its_recording_on_sigterm_and_goes_on_after_a_kill(model_dir, tmp_path, at_once):
    words = [f"target.name={model_dir}", f"serve.record={tmp_path}", "serve.port=0", "serve.model_name=tiny"]
    with serving(*words) as served:
        converse(served, [0])
    # All that a kill can leave is a shard that is half written.
    half_written = tmp_path / ".shard-000000001.safetensors.partial"
    half_written.write_bytes(b"half")
    with spawn("serve", *words, "tree.nodes=4", *PINNED) as process:
        try:
            address = next(line for line in process.stdout if line.startswith("Serving at ")).split()[-1]
            assert address.startswith("http://127.0.0.1:")
            with (
                socket.create_connection(("127.0.0.1", urlsplit(address).port)) as stalled,
                openai.OpenAI(base_url=address, api_key="any") as client,
            ):
                stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
                ask(SimpleNamespace(client=client))
                process.send_signal(signal.SIGHUP)
                assert "no head to read again" in process.stdout.readline()
                process.send_signal(signal.SIGTERM)
                assert (process.communicate(timeout=60)[0], process.returncode) == ("", 0)
        finally:
            process.kill()
    assert rows(tmp_path) == [0, 1] and not half_written.exists()
