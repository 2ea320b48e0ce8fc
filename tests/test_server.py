"""Answers from servers on loopback that these tests start."""

import http.server
import json
import shutil
import socket
import subprocess
import threading
import time

import gguf
import httpx
import pytest
from tiny import START, STOP, make_model, make_tokenizer, reference, write_rows

from draftsmith.data.store import Store
from draftsmith.target.gguf.names import IN_LAYERS

PROMPTS = [{"prompt": f"Question {index}"} for index in range(6)]


@pytest.fixture
def scripted():
    """Its `plan` lists what to do with the next requests: a status to answer with, or `hang`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status = server.plan.pop(0) if server.plan else 200
            if status == "hang":
                time.sleep(1)
                return
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"text": "Fine.", "finish_reason": "stop"}]}).encode())

        def log_message(self, *words):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.plan = []
    server.requests = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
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


def test_the_server_invents_a_prompt_and_then_answers_it(scripted, model_dir, tmp_path, cli):
    words = [word for word in words_for(model_dir, tmp_path, scripted.server_port) if "data.path" not in word]
    cli(*words, "data.rows=1", "data.max_new_tokens=90")
    inventing, answering = scripted.requests
    opening, _, opener = make_tokenizer().decode(inventing["prompt"]).partition("\n")
    assert (opening, inventing["temperature"], inventing["max_tokens"]) == ("<s>user", 1.0, 30 - len(opener))
    assert make_tokenizer().decode(answering["prompt"]) == f"<s>user\n{opener}Fine.</s>\n<s>assistant\n"
    assert (answering["temperature"], answering["max_tokens"]) == (0.0, 90)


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
