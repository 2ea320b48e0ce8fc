"""Answers from servers on loopback that these tests start."""

import contextlib
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time

import gguf
import httpx
import pytest
from tiny import START, STOP, make_model, make_tokenizer, reference, write_rows

from draftsmith.data import connection
from draftsmith.data import server as server_module
from draftsmith.data.store import Store
from draftsmith.target.gguf.names import IN_LAYERS
from draftsmith.target.source import ModelSource

PROMPTS = [{"prompt": f"Question {index}"} for index in range(6)]


def reply(text="Fine.", **more):
    return json.dumps({"choices": [{"text": text, "finish_reason": "stop", **more}]})


@pytest.fixture
def scripted():
    """Its `plan` lists what to do with the next requests, and `for_text` what to do whenever a prompt has a text.

    That is a status to answer with, `hang`, `trickle`, or a status with a body and headers.
    """
    tokenizer = make_tokenizer()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            server.keys.append(self.headers["Authorization"])
            prompt = tokenizer.decode(request["prompt"])
            action = server.plan.pop(0) if server.plan else 200
            action = next((value for text, value in server.for_text.items() if text in prompt), action)
            if action == "hang":
                ended.wait(30)
                return
            if not isinstance(action, tuple):
                action = (200, None, {}) if action == "trickle" else (action, reply(), {})
            status, body, headers = action
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError):
                while body is None and not ended.wait(0.02):
                    self.wfile.write(b" ")
                self.wfile.write((body or "").encode())

        def log_message(self, *words):
            pass

    ended = threading.Event()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.plan = []
    server.for_text = {}
    server.requests = []
    server.keys = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    ended.set()
    server.shutdown()
    server.server_close()


def words_for(model_dir, folder, port):
    path = write_rows(folder / "prompts.jsonl", PROMPTS)
    return [
        "data",
        f"target.name={model_dir}",
        f"output_dir={folder}",
        f"data.path={path}",
        f"data.server.url=http://127.0.0.1:{port}/v1",
    ]


def test_errors_and_time_outs_are_retried(scripted, model_dir, tmp_path, cli):
    scripted.plan = [503, "hang", 429]
    cli(*words_for(model_dir, tmp_path, scripted.server_port), "data.server.timeout=0.5")
    store = Store(tmp_path / "data")
    assert len(store.entries) == 6 and len(scripted.requests) >= 9
    assert make_tokenizer().decode(store.read(store.entries[0]).tokens).endswith("assistant\nFine.</s>")


def test_a_refusal_is_explained_and_finished_rows_are_kept(scripted, model_dir, tmp_path, cli):
    scripted.plan = [200, 200, 404]
    words = [*words_for(model_dir, tmp_path, scripted.server_port), "data.server.concurrency=1"]
    assert "status 404" in cli(*words, status=2).err
    cli(*words)
    assert (len(scripted.requests), len(Store(tmp_path / "data").entries)) == (7, 6)


def test_the_server_writes_a_prompt_and_then_answers_it(scripted, model_dir, tmp_path, cli):
    words = [word for word in words_for(model_dir, tmp_path, scripted.server_port) if "data.path" not in word]
    cli(*words, "data.rows=1", "data.max_new_tokens=90")
    asking, answering = scripted.requests
    opening, _, opener = make_tokenizer().decode(asking["prompt"]).partition("\n")
    assert (opening, asking["temperature"], asking["max_tokens"]) == ("<s>user", 1.0, 30 - len(opener))
    assert make_tokenizer().decode(answering["prompt"]) == f"<s>user\n{opener}Fine.</s>\n<s>assistant\n"
    assert (answering["temperature"], answering["max_tokens"]) == (0.0, 90)


def test_the_server_is_held_to_the_local_rule_for_a_short_start(scripted, model_dir, tmp_path, cli):
    words = [word for word in words_for(model_dir, tmp_path, scripted.server_port) if "data.path" not in word]
    # So short a prompt has room for no opener but "Why" or "Who".
    cli(*words, "data.rows=4", "data.max_new_tokens=12", "data.system=Be brief.")
    asking = [request for request in scripted.requests if request["temperature"] == 1.0]
    assert len(asking) == 4
    for request in asking:
        before, _, opener = make_tokenizer().decode(request["prompt"]).partition("<s>user\n")
        assert (before, request["max_tokens"]) == ("<s>system\nBe brief.</s>\n", 4 - len(opener))
        assert (request["logit_bias"][str(STOP)], request["top_k"], request["top_p"]) == (-100, 32, 1.0)


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        ((400, "over the model's length", {}), "status 400"),
        (500, "status 500"),
        ("hang", "no reply in time"),
        ("trickle", "no reply in time"),
        ((200, "<html>", {}), "a reply that is not JSON"),
        ((200, "plain", {"Content-Encoding": "gzip"}), "DecodingError"),
        ((200, '{"choices": []}', {}), "a reply that is not an OpenAI completion"),
        ((200, reply("\ud800"), {}), "a reply that is not an OpenAI completion"),
        ((200, reply("", token_ids=[999999, 1]), {}), "token ids outside the vocabulary"),
    ],
    ids=range(9),
)
def test_a_row_that_the_server_fails_on_is_named_and_counted(action, reason, scripted, model_dir, tmp_path, cli):
    scripted.for_text = {"Question 3": action}
    timeout = 0.7 if reason == "no reply in time" else 30
    words = [
        *words_for(model_dir, tmp_path, scripted.server_port),
        "data.server.retries=0",
        "data.server.concurrency=2",
    ]
    said = cli(*words, f"data.server.timeout={timeout}").err
    assert "Question 3" in said
    assert Store(tmp_path / "data").counts()["rows_dropped"] == {f"failed at the server: {reason}": 1}


def test_a_server_that_refuses_everything_stops_the_run_and_keeps_the_key(
    scripted, model_dir, tmp_path, cli, monkeypatch
):
    words = [*words_for(model_dir, tmp_path, scripted.server_port), "data.server.api_key_env=MOCK_KEY"]
    scripted.for_text = {"": (400, "bad key made-up-key-123", {})}
    monkeypatch.setenv("MOCK_KEY", "made-up-key-123\r")
    said = cli(*words, status=2).err
    assert "status 400: bad key HIDDEN" in said and scripted.keys[0] == "Bearer made-up-key-123"
    monkeypatch.setenv("MOCK_KEY", "made-up\nkey-123")
    said += cli(*words, status=2).err
    assert "made-up" not in said
    assert not any(b"made-up" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_key_in_the_address_is_not_repeated_from_a_reply(scripted, model_dir, tmp_path, cli):
    *words, url = words_for(model_dir, tmp_path, scripted.server_port)
    scripted.for_text = {"": (404, "Cannot POST /v1/completions?key=made-up", {})}
    assert "Cannot POST /v1/completions?HIDDEN" in cli(*words, f"{url}?key=made-up", status=2).err


def test_an_answer_ends_at_its_first_stop_token(scripted, model_dir, tmp_path, cli):
    scripted.for_text = {"": (200, reply("Fine.</s>\n<s>user\nAnd", finish_reason="length"), {})}
    cli(*words_for(model_dir, tmp_path, scripted.server_port), "data.rows=1")
    store = Store(tmp_path / "data")
    assert make_tokenizer().decode(store.read(store.entries[0]).tokens).endswith("assistant\nFine.</s>")


def test_retry_after_is_followed(scripted, model_dir, tmp_path, cli, monkeypatch):
    waits = []
    sleep = connection.asyncio.sleep
    monkeypatch.setattr(connection.asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    scripted.plan = [200, (429, "", {"Retry-After": "7"}), 503, 503]
    cli(*words_for(model_dir, tmp_path, scripted.server_port), "data.server.concurrency=1")
    assert [seconds for seconds in waits if seconds] == [7, 2, 8]


@pytest.mark.parametrize("action", ["hang", "trickle"])
def test_the_budget_ends_requests_that_do_not(action, scripted, model_dir, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(server_module, "FIRST_ANSWER_SECONDS", 0.0)
    words = [*words_for(model_dir, tmp_path, scripted.server_port), "budget=0.3s"]
    scripted.for_text = {"": action}
    assert "no answer within the budget" in cli(*words, status=2).err
    monkeypatch.undo()
    scripted.for_text = {"Question 3": action}
    assert " 0 dropped" in cli(*words).err
    assert 0 < len(Store(tmp_path / "data").entries) < 6


def test_ctrl_c_leaves_no_request_behind(scripted, model_dir, tmp_path, cli):
    scripted.for_text = {"": "hang"}

    def interrupt():
        while not scripted.requests:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=interrupt, daemon=True).start()
    before = {thread for thread in threading.enumerate() if not thread.daemon}
    cli(*words_for(model_dir, tmp_path, scripted.server_port), status=130)
    # Python waits at its exit for any other kind of thread.
    assert {thread for thread in threading.enumerate() if not thread.daemon} <= before


def test_online_data_from_a_server_does_not_load_the_weights(scripted, model_dir, target, tmp_path, cli, monkeypatch):
    _, *words = [*words_for(model_dir, tmp_path, scripted.server_port), "data.features=online"]
    with monkeypatch.context() as patch:
        patch.delattr(ModelSource, "load_model")
        cli("data", *words)
    cli("train", *words, "train.max_steps=1")
    assert Store(tmp_path / "data").spec.fingerprint == target.spec.fingerprint


def write_tiny_gguf(path):
    model = make_model()
    vocabulary = make_tokenizer().get_vocab()
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 4, "context_length": 512, "embedding_length": 32, "feed_forward_length": 64}
    sizes |= {
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "attention.key_length": 32,
        "attention.value_length": 32,
        "rope.dimension_count": 32,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([1] * 256 + [3] * 3)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(START)
    writer.add_eos_token_id(STOP)
    names = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
    names |= {f"model.layers.{i}.{ours}": f"blk.{i}.{theirs}" for i in range(4) for ours, theirs in IN_LAYERS.items()}
    for name, tensor in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not installed")
def test_answers_from_a_real_llama_server(model_dir, target, tmp_path, cli):
    write_tiny_gguf(tmp_path / "tiny.gguf")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Random weights write broken UTF-8, which the server will not send, so it is held to letters.
    command = [
        "llama-server",
        "-m",
        tmp_path / "tiny.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-t",
        "1",
        "--grammar",
        "root ::= [a-z]+",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=8)) as client:
                while client.get(f"http://127.0.0.1:{port}/health").status_code != 200:
                    time.sleep(0.1)
            cli(*words_for(model_dir, tmp_path, port), "data.max_new_tokens=6")
        finally:
            server.kill()
    letters = target.chat.encode("abcdefghijklmnopqrstuvwxyz")
    banned = [token for token in range(259) if token not in [*letters, STOP]]
    store = Store(tmp_path / "data")
    same = 0
    for document in map(store.read, store.entries):
        start = document.loss_mask.index(True)
        same += document.tokens[start:] == reference(target.model, document.tokens[:start], 6, suppress_tokens=banned)
    assert same >= 5
