"""One server under measurement: start it on a free loopback port, check it, time requests, and leave nothing behind."""

import json
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from draftsmith.errors import UserError
from draftsmith.eval.engines import supervisor
from draftsmith.http_client import TIMED_OUT, HttpClient, RequestFailure
from draftsmith.integrations.base import DraftCounts, ServerIntegration
from draftsmith.redaction import redact_words
from draftsmith.terminal import log, printable
from draftsmith.timing import clock

HOST = "127.0.0.1"
POLL_SECONDS = 0.2
HEALTH_TIMEOUT = 5.0  # seconds; SGLang decodes a token before it answers
START_TIMEOUT = 900.0  # seconds for a server to load its model and compile
GRACE_SECONDS = 15.0  # between SIGTERM and SIGKILL
KILL_SECONDS = 30.0  # for a killed server to give its memory back
# vLLM prints the cause of a failure, and then some sixty lines of a second traceback.
LOG_TAIL_LINES = 80
LOG_LINE_CHARACTERS = 300
# Letters, digits and signs from all over a vocabulary, in words that every tokenizer gives back unchanged.
PROBE_TEXT = "The lighthouse keeper counted 1,907 steps (twice); def area(radius): return 3.14 * radius ** 2"
VERSION = re.compile(r"[\w.+-]{1,40}", re.ASCII)
REQUEST_TIMEOUT = 600.0  # seconds


class ServerError(UserError):
    """A server did not start, answer or draft as it should."""


def is_healthy(client: HttpClient) -> bool:
    try:
        client.request("/health", timeout=HEALTH_TIMEOUT)
    except RequestFailure:
        return False
    return True


class ServerProcess:
    """A server that runs until `close`, with its output in `log_path`."""

    def __init__(self, command: Sequence[str], log_path: Path) -> None:
        with socket.create_server((HOST, 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://{HOST}:{port}"
        self.command = [*command, "--host", HOST, "--port", str(port)]
        self.log_path = log_path
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("wb") as log_file:
            self._supervisor = subprocess.Popen(
                # By path and isolated, so that it imports neither draftsmith nor the modules beside it.
                [sys.executable, "-I", supervisor.__file__, str(GRACE_SECONDS), *self.command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                start_new_session=True,  # out of reach of Ctrl-C, so that it lives to end the server
            )
        assert self._supervisor.stdout is not None
        with self._supervisor.stdout as pipe:
            group = pipe.readline()  # empty if the command could not be run
        self._group = int(group) if group else None

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        with closing(HttpClient(self.url, HEALTH_TIMEOUT)) as client:
            while not is_healthy(client):
                if (status := self._supervisor.poll()) is not None:
                    raise ServerError(f"The server ended with status {status} before it was ready.")
                if time.monotonic() > deadline:
                    raise ServerError(
                        f"The server was not ready at {self.url} within {START_TIMEOUT:g} s. If it needs longer, or "
                        "runs in a container, start two servers yourself and set eval.engine_url and eval.plain_url."
                    )
                time.sleep(POLL_SECONDS)

    def send_signal(self, number: int) -> None:
        if self._group is not None and self._supervisor.poll() is None:
            supervisor.signal_group(self._group, number)

    def close(self) -> None:
        assert self._supervisor.stdin is not None
        self._supervisor.stdin.close()
        try:
            self._supervisor.wait(GRACE_SECONDS + KILL_SECONDS)
        except subprocess.TimeoutExpired:
            log.warning("The server in process group %s was killed, but has not ended yet.", self._group)

    def describe(self) -> str:
        """The command and the end of its log, to follow an error's message."""
        lines = self.log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        tail = "\n".join(f"  {printable(line[:LOG_LINE_CHARACTERS])}" for line in lines)
        command = shlex.join(redact_words(self.command))
        return f"The command was: {command}\nThe end of its log, {self.log_path}:\n{tail}"


class RequestBatch(NamedTuple):
    """Requests that were sent at the same moment."""

    outputs: list[list[int]]
    seconds: float
    """Until the last answer, with the prefills: drafting slows those too, and under load they overlap decoding."""
    counts: DraftCounts

    @property
    def new_tokens(self) -> int:
        return sum(len(output) for output in self.outputs)

    @property
    def rounds(self) -> int:
        """All the target's passes after the prefills, counted once for each request that took part.

        A round yields one token more than it accepts, which reveals the rounds that had no draft and that engines do
        not count. But engines do count accepted tokens past an answer's end, and then their own figure is the larger.
        """
        return max(self.counts["rounds"], self.new_tokens - len(self.outputs) - self.counts["accepted"])


class EngineServer:
    """A running server by its address, or one that was started here, which is paused between uses."""

    def __init__(self, integration: ServerIntegration, where: str | ServerProcess) -> None:
        self.integration = integration
        self.process = None if isinstance(where, str) else where
        self.client = HttpClient(where if isinstance(where, str) else where.url, REQUEST_TIMEOUT)
        self.address = self.client.address

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the server run, and add its log to any failure."""
        if self.process is None:
            yield
            return
        self.process.send_signal(signal.SIGCONT)
        try:
            yield
        except ServerError as error:
            raise ServerError(f"{error}\n{self.process.describe()}") from error
        self.process.send_signal(signal.SIGSTOP)  # An idle server may spin, and slow down the one being timed.

    def version(self) -> str | None:
        """None if the server does not tell."""
        with suppress(ServerError):
            told = self._field(*self.integration.version_field)
            # llama.cpp says `b0-unknown` when it was built outside a git checkout.
            if VERSION.fullmatch(told) and "unknown" not in told:
                return told
        return None

    def check(self, probe: list[int]) -> None:
        """Wait for a server that is starting. `probe` is `PROBE_TEXT` in the target's tokens."""
        if self.process:
            self.process.wait_until_healthy()
        elif not is_healthy(self.client):
            raise ServerError(f"No server is ready at {self.address}. Start it, or let it finish loading.")
        text = self._field("/detokenize", self.integration.detokenized_key, {"tokens": probe})
        if text.split() != PROBE_TEXT.split():
            raise ServerError(
                f"{self.address} has another vocabulary: it reads the target's tokens for {PROBE_TEXT!r} "
                f"as {text!r}. Check that it serves the model that the head was trained for."
            )

    def send(self, prompts: Sequence[list[int]], max_new_tokens: int) -> RequestBatch:
        path = self.integration.completion_path
        bodies = [self.integration.completion_request(prompt, max_new_tokens) for prompt in prompts]
        before = self._metrics()
        start = clock()
        replies = [self.client.submit(self.client.send_json(path, body)) for body in bodies]
        with self._reading(path):
            outputs, counts = zip(*(self.integration.read_completion(reply.result()) for reply in replies), strict=True)
        seconds = clock() - start
        if not all(outputs):
            raise ServerError(f"{self.address} answered without token ids. Use a newer {self.integration.title}.")
        return RequestBatch(list(outputs), seconds, sum(counts, self._metrics() - before))

    def _field(self, path: str, key: str, body: dict[str, Any] | None = None) -> str:
        with self._reading(path):
            return str(json.loads(self.client.request(path, body))[key])

    def _metrics(self) -> DraftCounts:
        """The totals so far. An engine that has no page for them counts in its replies."""
        if self.integration.metrics_prefix is None:
            return DraftCounts()
        with self._reading("/metrics"):
            return self.integration.read_metrics(self.client.request("/metrics").decode())

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """Word the failure of a request, or of reading its reply."""
        try:
            yield
        except RequestFailure as failure:
            advice = "\nIf it is only slow, lower eval.max_new_tokens or eval.concurrency."
            advice = advice if failure.kind == TIMED_OUT else ""
            raise ServerError(f"A request to {self.address}{path} failed: {failure}{advice}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise ServerError(
                f"{self.address}{path} gave a reply that cannot be read ({error!r}). "
                "Check that eval.engine names this server's engine, and that the engine is up to date."
            ) from error
