"""The engine's thread. Requests reach it through one queue, and each gets its tokens back through its own."""

import asyncio
import queue
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from draftsmith.engine.engine import StepResult
from draftsmith.engine.generation import Round
from draftsmith.engine.limits import Limits
from draftsmith.engine.llm import LLM
from draftsmith.engine.sequence import Sequence
from draftsmith.errors import UserError, first_line
from draftsmith.memory import release_freed_memory
from draftsmith.serve.errors import ApiError, client_left, failed, queue_full, shutting_down
from draftsmith.serve.metrics import ServerMetrics
from draftsmith.serve.recorder import Recorder
from draftsmith.terminal import log

#: An idle worker looks at the clock this often, for the recorder's sake.
IDLE_SECONDS = 0.5
#: Requests of all sizes leave holes in the heap, which would add up over a long run.
RELEASE_SECONDS = 5.0


class TokenUpdate(NamedTuple):
    """New rounds of one of a request's answers. The last update of an answer says why it ended."""

    choice: int
    rounds: list[Round]
    finish_reason: str | None


Updates = asyncio.Queue[TokenUpdate | ApiError]


@dataclass(eq=False)
class ChoiceJob:
    """A sequence, and the request that waits for it."""

    sequence: Sequence
    choice: int
    updates: Updates
    streamed: bool
    """Otherwise its tokens come in one update, which spares waking the HTTP thread in every round."""
    recorded: dict[str, Any] | None
    """Its prompt as a row of data, if it may be recorded."""
    arrived: float
    unsent: list[Round] = field(default_factory=list)
    has_begun: bool = False


class Worker:
    """Steps the engine in `run`. `check_room`, `submit` and `cancel` are for the HTTP thread."""

    def __init__(
        self, llm: LLM, limits: Limits, max_queue: int, metrics: ServerMetrics, recorder: Recorder | None
    ) -> None:
        self.llm = llm
        self.limits = limits
        self.metrics = metrics
        self.recorder = recorder
        self._capture = recorder.capture if recorder else None
        self.engine = llm.new_engine(limits, self._capture)
        #: How many sequences may run and wait together.
        self.capacity = limits.sequences + max_queue
        # No request takes the whole server: half of the queue and a quarter of the batch stay free for others.
        self.most_per_request = max(1, self.capacity // 2)
        self.most_running_per_request = max(1, limits.sequences * 3 // 4)
        #: Is called as soon as a request arrives, and again when it is queued.
        self.on_request: Callable[[], None] = lambda: None
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: list[tuple[Updates, TokenUpdate | ApiError]] = []
        self._http_loop: asyncio.AbstractEventLoop | None = None
        #: Those that are in the engine.
        self._jobs: dict[Sequence, ChoiceJob] = {}
        #: Those that wait to enter it.
        self._backlog: list[ChoiceJob] = []
        #: All these and the ones still in the inbox. Both threads change it.
        self.unfinished = 0
        self._counting = threading.Lock()
        self._deadline: float | None = None

    @property
    def stopping(self) -> bool:
        return self._deadline is not None

    def check_room(self, count: int) -> None:
        """Refuse `count` more sequences if they would not be taken now."""
        if self.stopping:
            raise shutting_down()
        if count > self.most_per_request:
            message = f"This asks for {count} choices, and a request may have {self.most_per_request}. Split it."
            raise ApiError(message, param="n")
        if self.unfinished + count > self.capacity:
            raise queue_full()

    def submit(self, jobs: list[ChoiceJob]) -> None:
        self._http_loop = asyncio.get_running_loop()
        self._post(lambda: self._backlog.extend(jobs), len(jobs))
        self.on_request()

    def change_llm(self, make: Callable[[], LLM]) -> None:
        """Wait for the engine's thread to `make` it between two steps. Running sequences are prefilled again."""
        done: Future[None] = Future()

        def change() -> None:
            try:
                self.check_room(0)
                llm = make()
                for sequence in self._jobs:
                    self.engine.abort(sequence)
                    sequence.finish_reason = None
                self._restart(llm, list(self._jobs))
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._post(change, 0)
        done.result()

    def _post(self, task: Callable[[], None], sequences: int) -> None:
        """Under the lock, so that nothing enters the inbox after it was read for the last time."""
        with self._counting:
            self.check_room(sequences)
            self.unfinished += sequences
            self._inbox.put(task)

    def cancel(self, jobs: list[ChoiceJob]) -> None:
        """Free those of `jobs` that have not finished."""
        self._inbox.put(lambda: self._abort(jobs, client_left()))

    def stop(self, grace_seconds: float) -> None:
        """Take no more requests, and let `run` return when all are answered or the time is up."""
        self._deadline = time.monotonic() + grace_seconds

    def run(self) -> None:
        released_at = time.monotonic()
        try:
            while not self._is_done():
                self._read_inbox(wait=not self.engine.busy and not self._backlog)
                self._admit()
                if self.engine.busy:
                    self._step()
                self._send()
                self.metrics.running.set(len(self.engine.scheduler.running))
                self.metrics.waiting.set(len(self.engine.scheduler.waiting) + len(self._backlog))
                self.metrics.cache_tokens.set(self.engine.tokens_held)
                if self.recorder:
                    self.recorder.write_if_due()
                if time.monotonic() - released_at > RELEASE_SECONDS:
                    release_freed_memory()
                    released_at = time.monotonic()
        finally:
            with self._counting:
                self.stop(0)
            self._read_inbox(wait=False)
            self._abort([*self._jobs.values(), *self._backlog], shutting_down())
            self._send()

    def _is_done(self) -> bool:
        with self._counting:
            return self._deadline is not None and (not self.unfinished or time.monotonic() >= self._deadline)

    def _read_inbox(self, wait: bool) -> None:
        with suppress(queue.Empty):
            self._inbox.get(block=wait, timeout=IDLE_SECONDS)()
        while not self._inbox.empty():
            self._inbox.get()()

    def _admit(self) -> None:
        """Give the engine each request's next sequences, up to its share of the batch."""
        if not self._backlog:
            return
        places = Counter(job.updates for job in self._jobs.values())
        for job in list(self._backlog):
            if places[job.updates] < self.most_running_per_request:
                places[job.updates] += 1
                self._backlog.remove(job)
                self._jobs[job.sequence] = job
                self.engine.add(job.sequence)

    def _abort(self, jobs: list[ChoiceJob], error: ApiError) -> None:
        for job in jobs:
            if job.sequence in self._jobs:
                self.engine.abort(job.sequence)
                self._fail(job, error, "abort")
            elif job in self._backlog:
                self._backlog.remove(job)
                self._fail(job, error, "abort")

    def _step(self) -> None:
        try:
            results = self.engine.step()
        except Exception:  # Running out of memory, most likely.
            log.warning("A pass failed, and so did the requests in it.\n%s", traceback.format_exc())
        else:
            for result in results:
                self._take(result)
            return
        # No cache can be trusted now. Those who were waiting had no part in the pass, and stay.
        waiting = list(self.engine.scheduler.waiting)
        if len(waiting) == len(self._jobs):
            waiting = waiting[1:]  # it failed as it let the first one in
        for sequence in self._jobs.keys() - set(waiting):
            self._fail(self._jobs[sequence], failed())
        self._restart(self.llm, waiting)

    def _restart(self, llm: LLM, sequences: list[Sequence]) -> None:
        """Go on in a new engine. If `llm` cannot make one, the last one does."""
        del self.engine  # Its memory is for the next.
        try:
            self.engine = llm.new_engine(self.limits, self._capture)
            self.llm = llm
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold its memory.
            self.engine = self.llm.new_engine(self.limits, self._capture)
            raise
        finally:
            for sequence in sequences:
                self.engine.add(sequence)

    def _take(self, result: StepResult) -> None:
        sequence = result.sequence
        job = self._jobs[sequence]
        if sequence.error:
            cause = first_line(sequence.error)
            is_grammars = isinstance(sequence.error, UserError)  # whose message may quote the client's text
            log.warning("A request failed while its tokens were sampled: %s", "its grammar" if is_grammars else cause)
            advice = f"No token can be chosen with these sampling settings ({cause}). Use milder ones."
            self._fail(job, ApiError(cause if is_grammars else advice))
            return

        if job.has_begun:
            self.metrics.observe_round(result.round)
        else:
            job.has_begun = True
            self.metrics.observe_first_token(sequence, time.monotonic() - job.arrived)
        job.unsent.append(result.round)
        reason = sequence.finish_reason
        if job.streamed or reason:
            self._outbox.append((job.updates, TokenUpdate(job.choice, job.unsent, reason)))
            job.unsent = []
        if reason:
            self._retire(job, reason)
            if self.recorder and job.recorded:
                self.recorder.add(sequence, job.recorded)

    def _fail(self, job: ChoiceJob, error: ApiError, reason: str = "error") -> None:
        self._retire(job, reason)
        self._outbox.append((job.updates, error))

    def _retire(self, job: ChoiceJob, reason: str) -> None:
        self._jobs.pop(job.sequence, None)
        with self._counting:
            self.unfinished -= 1
        self.metrics.answers.labels(reason).inc()
        self.metrics.duration.observe(time.monotonic() - job.arrived)

    def _send(self) -> None:
        """All of a pass's updates cross to the HTTP thread together."""
        if self._outbox and self._http_loop and not self._http_loop.is_closed():
            self._http_loop.call_soon_threadsafe(_deliver, self._outbox)
        self._outbox = []


def _deliver(outbox: list[tuple[Updates, TokenUpdate | ApiError]]) -> None:
    for updates, update in outbox:
        updates.put_nowait(update)
