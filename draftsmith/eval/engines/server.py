"""One server under measurement: check it, and time waves of requests."""

import json
import queue
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from draftsmith.eval.engines.base import Answer, DraftCounts, Engine
from draftsmith.eval.engines.client import Client, ServerError
from draftsmith.eval.engines.process import ServerProcess

Prompt = Sequence[int]

# Letters, digits and signs from all over a vocabulary, in words that every tokenizer gives back unchanged.
PROBE_TEXT = "The lighthouse keeper counted 1,907 steps (twice); def area(radius): return 3.14 * radius ** 2"
VERSION = re.compile(r"[\w.+-]{1,40}", re.ASCII)


@dataclass(frozen=True)
class Wave:
    """Requests that were sent at the same moment."""

    outputs: list[list[int]]
    seconds: float
    """Until the last answer, with the prompts' time: drafting slows that too, and under load it overlaps decoding."""
    counts: DraftCounts

    @property
    def new_tokens(self) -> int:
        return sum(len(output) for output in self.outputs)

    @property
    def decoded(self) -> int:
        """The tokens that came from rounds. Each answer's first comes from the pass over its prompt."""
        return sum(len(output[1:]) for output in self.outputs)

    @property
    def rounds(self) -> int:
        """All the target's passes after the prompts', counted once for each request that took part.

        A round yields one token more than it accepts, which reveals the rounds that had no draft and that engines do
        not count. But engines do count accepted tokens past an answer's end, and then their own figure is the larger.
        """
        return max(self.counts.rounds, self.decoded - self.counts.accepted)


class Server:
    """A server of `engine`. It has a `process` if it was started here, and is then paused between uses."""

    def __init__(self, engine: Engine, client: Client, process: ServerProcess | None = None) -> None:
        self.engine = engine
        self.client = client
        self.process = process

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the server run, and add its log to any failure."""
        if self.process is None:
            yield
            return
        self.process.resume()
        try:
            yield
        except ServerError as error:
            raise ServerError(f"{error}\n{self.process.describe()}") from error
        self.process.pause()

    def version(self) -> str | None:
        """None if the server does not tell."""
        try:
            told = str(json.loads(self.client.get_text(self.engine.version_path))[self.engine.version_field])
        except (ServerError, ValueError, LookupError, TypeError):
            return None
        # llama.cpp says `b0-unknown` when it was built outside a git checkout.
        return told if VERSION.fullmatch(told) and "unknown" not in told else None

    def check_vocabulary(self, probe: Prompt) -> None:
        """`probe` is `PROBE_TEXT` in the target's tokens."""
        fix = "Check that it serves the model that the head was trained for."
        try:
            text = self.engine.detokenize(self.client, probe)
        except ServerError as error:
            raise ServerError(f"{error}\nThe server cannot read the target's tokens. {fix}") from error
        if text.split() != PROBE_TEXT.split():
            raise ServerError(
                f"{self.client.address} has another vocabulary: it reads the target's tokens for {PROBE_TEXT!r} "
                f"as {text!r}. {fix}"
            )

    def send(self, prompts: Sequence[Prompt], max_new_tokens: int) -> Wave:
        before = self.engine.totals(self.client)
        start = time.perf_counter()
        answers = self._complete_together(prompts, max_new_tokens)
        seconds = time.perf_counter() - start
        counts = self.engine.totals(self.client) - before
        for answer in answers:
            counts += answer.counts
        if not all(answer.tokens for answer in answers):
            raise ServerError(f"{self.client.address} answered without token ids. Use a newer {self.engine.name}.")
        return Wave([answer.tokens for answer in answers], seconds, counts)

    def _complete_together(self, prompts: Sequence[Prompt], max_new_tokens: int) -> list[Answer]:
        finished: queue.SimpleQueue[tuple[int, Answer | Exception]] = queue.SimpleQueue()

        def complete(index: int) -> None:
            try:
                finished.put((index, self.engine.complete(self.client, prompts[index], max_new_tokens)))
            except Exception as error:
                finished.put((index, error))

        # Daemon threads, because a pool would wait for a hung server's answers even after Ctrl-C.
        for index in range(len(prompts)):
            threading.Thread(target=complete, args=(index,), daemon=True).start()

        deadline = time.monotonic() + self.client.timeout
        answers: dict[int, Answer] = {}
        while len(answers) < len(prompts):
            try:
                index, outcome = finished.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise self.client.timed_out() from None
            if isinstance(outcome, Exception):
                raise outcome
            answers[index] = outcome
        return [answers[index] for index in range(len(prompts))]
