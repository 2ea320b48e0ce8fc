"""The speed-up of a drafting command over the plain one, by the engine's own timings.

It is the check on `eval.engine`, and so uses none of draftsmith's code. Both servers are started, and each prompt goes
to one and then to the other, while the idle one is paused. The time of a request, with its prompt's, is llama-server's
`timings`, or the growth of vLLM's sum of request latencies in /metrics.

    python scripts/engine_speed.py llama.cpp 'llama-server -m model.gguf' '<the advised command>' runs/a/rounds.jsonl

The prompts are JSON lines. An evaluation's rounds.jsonl has `prompt_ids`, the very tokens that it sent. A row that has
only the text `prompt` goes through the server's own chat template.
"""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

HOST = "127.0.0.1"
START_SECONDS = 900
REQUEST_SECONDS = 600
STOP_SECONDS = 15
POLL_SECONDS = 0.1
LOG_TAIL_CHARACTERS = 4000
WARM_UP_TOKENS = 16
VLLM_LATENCY = "vllm:e2e_request_latency_seconds"

Row = dict[str, Any]


@dataclass
class Timing:
    """New tokens, and the seconds that the engine says they took."""

    tokens: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(self.tokens + other.tokens, self.seconds + other.seconds)

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def metric(page: str, name: str) -> float:
    """The sum of a Prometheus metric over its labels."""
    samples = [line for line in page.splitlines() if line.partition("{")[0].partition(" ")[0] == name]
    if not samples:
        sys.exit(f"/metrics has no {name}. Check that the engine is vLLM, and that its statistics are on.")
    return sum(float(sample.split()[-1]) for sample in samples)


@dataclass
class Server:
    """A server that is paused except while it answers."""

    engine: str
    process: subprocess.Popen[bytes]
    client: httpx.Client

    def time(self, row: Row, new_tokens: int) -> Timing:
        os.killpg(self.process.pid, signal.SIGCONT)
        if self.engine == "llama.cpp":
            timing = self._time_llama_cpp(row, new_tokens)
        else:
            timing = self._time_vllm(row, new_tokens)
        os.killpg(self.process.pid, signal.SIGSTOP)
        return timing

    def _time_llama_cpp(self, row: Row, new_tokens: int) -> Timing:
        timings = self._ask(row, max_tokens=new_tokens, repeat_penalty=1.0, cache_prompt=False)["timings"]
        return Timing(timings["predicted_n"], (timings["prompt_ms"] + timings["predicted_ms"]) / 1000)

    def _time_vllm(self, row: Row, new_tokens: int) -> Timing:
        before = self.client.get("/metrics").text
        # Only requests with the same salt share cached prefixes.
        reply = self._ask(row, max_tokens=new_tokens, repetition_penalty=1.0, cache_salt=uuid.uuid4().hex)
        # A request may be counted a moment after its answer has left.
        deadline = time.monotonic() + REQUEST_SECONDS
        after = self.client.get("/metrics").text
        while metric(after, f"{VLLM_LATENCY}_count") == metric(before, f"{VLLM_LATENCY}_count"):
            if time.monotonic() > deadline:
                sys.exit("vLLM answered, but did not count the request in /metrics.")
            time.sleep(POLL_SECONDS)
            after = self.client.get("/metrics").text
        seconds = metric(after, f"{VLLM_LATENCY}_sum") - metric(before, f"{VLLM_LATENCY}_sum")
        return Timing(reply["usage"]["completion_tokens"], seconds)

    def _ask(self, row: Row, **options: object) -> Any:
        if "prompt_ids" in row:
            path = "/v1/completions"
            prompt = {"prompt": row["prompt_ids"]}
        else:
            path = "/v1/chat/completions"
            prompt = {"messages": [{"role": "user", "content": row["prompt"]}]}
        response = self.client.post(path, json={**prompt, "temperature": 0, **options})
        if not response.is_success:
            sys.exit(f"{path} answered with status {response.status_code}: {response.text}")
        return response.json()


@contextmanager
def started(engine: str, command: str) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    words = [*shlex.split(command, comments=True), "--host", HOST, "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        httpx.Client(base_url=f"http://{HOST}:{port}", timeout=REQUEST_SECONDS, trust_env=False) as client,
    ):
        # A connection that is kept would go stale while its server is paused.
        client.headers["Connection"] = "close"
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        try:
            if not becomes_ready(process, client):
                log.seek(0)
                sys.exit(f"{words[0]} did not start. The end of its log:\n{log.read()[-LOG_TAIL_CHARACTERS:]}")
            yield Server(engine, process, client)
        finally:
            stop(process)


def becomes_ready(process: subprocess.Popen[bytes], client: httpx.Client) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return True
        time.sleep(POLL_SECONDS)
    return False


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a server and all its workers."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        os.killpg(process.pid, signal.SIGCONT)
        process.wait(STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def sweep(plain: Server, drafting: Server, rows: list[Row], new_tokens: int, number: int) -> tuple[Timing, Timing]:
    """Each prompt once. The servers take turns at going first."""
    plain_total = Timing()
    drafting_total = Timing()
    for index, row in enumerate(rows):
        plain_first = (index + number) % 2 == 0
        if plain_first:
            plain_total += plain.time(row, new_tokens)
        drafting_total += drafting.time(row, new_tokens)
        if not plain_first:
            plain_total += plain.time(row, new_tokens)
    return plain_total, drafting_total


def report(title: str, plain: Timing, drafting: Timing) -> None:
    speeds = f"{drafting.speed:.1f} tokens/s against {plain.speed:.1f}"
    tokens = f"{drafting.tokens} and {plain.tokens} tokens"
    print(f"{title}: {drafting.speed / plain.speed:.3f}x, {speeds}, over {tokens}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=["llama.cpp", "vllm"])
    parser.add_argument("plain", help="the command that serves the target plainly, without an address")
    parser.add_argument("drafting", help="the same with draft flags")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--max-new-tokens", type=int, default=128, help="as eval.max_new_tokens")
    parser.add_argument("--sweeps", type=int, default=2, help="how often each prompt is sent to each server")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.prompts.read_text(encoding="utf-8").split("\n") if line.strip()]
    if not rows or not all("prompt_ids" in row or "prompt" in row for row in rows):
        parser.error(f"{options.prompts} needs rows, each with `prompt_ids` or `prompt`")
    if min(options.sweeps, options.max_new_tokens) < 1:
        parser.error("--sweeps and --max-new-tokens must be at least 1")
    # So that the servers are ended then too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    plain_total = Timing()
    drafting_total = Timing()
    with started(options.engine, options.plain) as plain:
        plain.time(rows[0], WARM_UP_TOKENS)
        with started(options.engine, options.drafting) as drafting:
            drafting.time(rows[0], WARM_UP_TOKENS)
            for number in range(1, options.sweeps + 1):
                plain_timing, drafting_timing = sweep(plain, drafting, rows, options.max_new_tokens, number)
                report(f"Sweep {number}", plain_timing, drafting_timing)
                plain_total += plain_timing
                drafting_total += drafting_timing
    report(f"Speed-up by {options.engine}'s own timings", plain_total, drafting_total)


if __name__ == "__main__":
    main()
