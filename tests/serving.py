"""A server in this process, with OpenAI's own client."""

import functools
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx
import openai
import torch
from conftest import PINNED
from prometheus_client.parser import text_string_to_metric_families

from draftsmith.conf.loader import load_settings
from draftsmith.conf.values import from_command_line
from draftsmith.engine import llm
from draftsmith.engine.hf_generate import sampling_and_stop
from draftsmith.run.serving import open_server
from draftsmith.run.workspace import Workspace

#: A request with this goes through whatever `intercept` has set up.
INTERCEPTED = {"presence_penalty": 1.0}
ENDLESS = {"max_tokens": 400, "extra_body": {"ignore_eos": True}, **INTERCEPTED}


@contextmanager
def serving(*words):
    words = [*PINNED, "serve.port=0", "serve.model_name=tiny", "tree.nodes=6", *map(str, words)]
    settings = load_settings(from_command_line(words))
    with open_server(Workspace(settings)) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            with (
                httpx.Client(base_url=server.url, timeout=30, trust_env=False) as http,
                openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0, timeout=30) as client,
            ):
                yield SimpleNamespace(server=server, http=http, client=client)
        finally:
            server.worker.stop(0)
            thread.join()


def ask(served, text="Hello", **options):
    options = {"model": "tiny", "temperature": 0, "max_tokens": 24} | options
    return served.client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)


def connect(served, sent=b""):
    """A bare connection, for a client that does not behave."""
    connection = socket.create_connection(served.server.listener.getsockname(), timeout=30)
    connection.sendall(sent)
    return connection


def metric(served, name, **labels):
    """As Prometheus' own parser reads it."""
    samples = (
        sample
        for family in text_string_to_metric_families(served.http.get("/metrics").text)
        for sample in family.samples
    )
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def intercept(monkeypatch, choose):
    """`choose` gets the length of the answer so far, and may return the next token."""

    def process(prompt_length, input_ids, scores):
        token = choose(input_ids.shape[1] - prompt_length)
        return scores if token is None else torch.zeros_like(scores).index_fill(1, torch.tensor([token]), 100)

    def with_processor(target, prompt, params):
        sampling, stop = sampling_and_stop(target, prompt, params)
        if sampling.presence_penalty:
            sampling = replace(sampling, presence_penalty=0, processors=(functools.partial(process, len(prompt)),))
        return sampling, stop

    monkeypatch.setattr(llm, "sampling_and_stop", with_processor)
