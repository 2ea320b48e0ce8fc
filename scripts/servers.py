"""What the benchmarks of `draftsmith serve` share: starting it, and loading a server with chat requests."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families


class Served(NamedTuple):
    """A server of ours that is running."""

    http: httpx.Client
    pid: int

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def client_for(url: str) -> httpx.Client:
    """With a connection for each request, as llama-server may close one just as it is used again."""
    return httpx.Client(base_url=url, timeout=600, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


@contextmanager
def serve(*words: object) -> Iterator[Served]:
    """Run `draftsmith serve` in float32 on a free port, with one prefix cache for all requests as in other engines."""
    usual = ["serve.port=0", "serve.share_cache=true", "target.dtype=float32"]
    command = [sys.executable, "-m", "draftsmith", "serve", *usual, *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            announcement = process.stdout.readline()
            if not announcement:
                sys.exit("The server did not start.")
            with client_for(announcement.split()[-1].removesuffix("/v1")) as http:
                yield Served(http, process.pid)
        finally:
            process.terminate()


class Answer(NamedTuple):
    """A streamed answer, with the seconds until its first chunk."""

    text: str
    tokens: int
    first_token_seconds: float


def chat(http: httpx.Client, prompt: str, max_tokens: int, **fields: object) -> Answer:
    """Greedy, unless `fields` say otherwise."""
    request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}
    request |= {"stream": True, "stream_options": {"include_usage": True}, **fields}
    start = time.perf_counter()
    lines = []
    with http.stream("POST", "/v1/chat/completions", json=request) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if not lines:
                first_token_seconds = time.perf_counter() - start
            lines.append(line)
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    return Answer(text, chunks[-1]["usage"]["completion_tokens"], first_token_seconds)


@dataclass
class Load:
    """All that one server has answered in its turns."""

    answers: list[Answer] = field(default_factory=list)
    seconds: float = 0.0

    def take_turn(self, http: httpx.Client, prompts: list[str], concurrency: int, max_tokens: int) -> None:
        """Each of `concurrency` clients sends its next request as soon as it has its answer."""
        start = time.perf_counter()
        with ThreadPoolExecutor(concurrency) as clients:
            self.answers += clients.map(lambda prompt: chat(http, prompt, max_tokens), prompts)
        self.seconds += time.perf_counter() - start

    @property
    def speed(self) -> float:
        """Generated tokens for each second of wall time, that of reading prompts included."""
        return sum(answer.tokens for answer in self.answers) / self.seconds
