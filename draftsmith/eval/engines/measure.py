"""Carry out a plan: send the same requests to the plain server and the drafting ones, in an order that is fair."""

import math
import re
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from draftsmith.errors import first_line
from draftsmith.eval.engines.plan import LEAST_NEW_TOKENS, EnginePlan
from draftsmith.eval.engines.server import PROBE_TEXT, EngineServer, RequestBatch, ServerError, ServerProcess
from draftsmith.eval.results import EngineEntry
from draftsmith.integrations.base import DRAFT_MODEL, HEAD, DraftCounts, DraftMode
from draftsmith.intervals import interval
from draftsmith.redaction import redact_words
from draftsmith.terminal import progress

PLAIN = DraftMode("plain", drafted=0, uses_head=False)
SWEEPS = 2  # the second takes the servers in reverse order, so that a steady drift in speed favours none
LEAST_BATCHES = 4  # in a sweep; fewer give no useful interval
WARM_UP_TOKENS = 16

#: One server's answers to every batch of requests, in order.
Sweep = list[RequestBatch]


def make_batches(prompts: list[list[int]], concurrency: int) -> list[list[list[int]]]:
    """Groups of `concurrency` prompts in which every prompt comes equally often, so that loads can be compared."""
    period = math.lcm(len(prompts), concurrency)
    requests = period * math.ceil(LEAST_BATCHES * concurrency / period)
    queue = []
    for lap in range(requests // len(prompts)):
        first = lap % len(prompts)  # each lap starts one later, to give a prompt other neighbours
        queue += [*prompts[first:], *prompts[:first]]
    return [queue[start : start + concurrency] for start in range(0, requests, concurrency)]


def make_entry(
    mode: DraftMode, command: str | None, prompts: int, concurrency: int, plain: list[Sweep], drafting: list[Sweep]
) -> EngineEntry:
    pairs: list[tuple[RequestBatch, RequestBatch]] = []
    bounds = []
    for sweeps in zip(drafting, plain, strict=True):
        in_sweep = [pair for pair in zip(*sweeps, strict=True) if len(pair[0].outputs) == concurrency]
        factors = [(ours.new_tokens, base.seconds, ours.seconds, base.new_tokens) for ours, base in in_sweep]
        tokens, plain_seconds, seconds, plain_tokens = zip(*factors, strict=True)
        bounds += interval([tokens, plain_seconds], [seconds, plain_tokens]) or []
        pairs += in_sweep

    speed, plain_speed = (
        sum(batch.new_tokens for batch in side) / sum(batch.seconds for batch in side)
        for side in zip(*pairs, strict=True)
    )
    bounds.append(speed / plain_speed)
    rounds = sum(ours.rounds for ours, _ in pairs)
    counts = sum((batch.counts for sweep in drafting for batch in sweep), DraftCounts())
    return EngineEntry(
        name=mode.name,
        # A running server's length lies just above its mean, as only the last drafts of an answer are cut short.
        drafted=mode.drafted or math.ceil(counts["proposed"] / max(counts["rounds"], 1)),
        concurrency=concurrency,
        acceptance_length=sum(ours.new_tokens - concurrency for ours, _ in pairs) / rounds if rounds else 1.0,
        speedup=speed / plain_speed,
        speedup_interval=[min(bounds), max(bounds)],
        uses_head=mode.uses_head,
        command=command,
        tokens_per_second=speed,
        plain_tokens_per_second=plain_speed,
        prompts=prompts,
        requests=concurrency * len(pairs),
        identical_outputs=sum(a == b for ours, base in pairs for a, b in zip(ours.outputs, base.outputs, strict=True)),
    )


class Measurement:
    """`run` finds the `entries` of each mode at each concurrency, and the engine's `version` if it tells."""

    def __init__(
        self, plan: EnginePlan, prompts: list[list[int]], tokenizer: PreTrainedTokenizerBase, logs: Path
    ) -> None:
        self.plan = plan
        self.prompts = prompts
        self.probe = tokenizer.encode(PROBE_TEXT, add_special_tokens=False)
        self.logs = logs
        self.batches = [batch for size in plan.concurrencies for batch in make_batches(prompts, size)]
        self.batches_sent = 0
        self.version: str | None = None
        self.entries: list[EngineEntry] = []

    def run(self) -> None:
        """Only a failure of the plain server or of the head alone raises. The plan notes other modes as `skipped`."""
        modes = self.plan.modes()
        side_by_side = self.plan.config.side_by_side or not self.plan.command
        servers = 2 * len(modes) if side_by_side else 1 + len(modes)
        self.batches_due = SWEEPS * servers * len(self.batches)
        measure = self._side_by_side if side_by_side else self._one_at_a_time
        with progress(self.plan.integration.engine) as self.show:
            measure(modes)

    def _one_at_a_time(self, modes: list[DraftMode]) -> None:
        """Never two servers in memory: plain, A, B, and then B, A, plain."""
        *earlier, last = order = [PLAIN, *modes]
        sweeps: dict[DraftMode, list[Sweep]] = {mode: [] for mode in order}
        for mode in [*earlier, last, *reversed(earlier)]:
            if mode.name not in self.plan.skipped:
                with self._skipping_failure(mode), self._serving(mode) as server:
                    for _ in range(SWEEPS if mode is last else 1):
                        sweeps[mode].append([self._time(server, batch, mode) for batch in self.batches])
        for mode in modes:
            if mode.name not in self.plan.skipped:
                self._record(mode, sweeps[PLAIN], sweeps[mode])

    def _side_by_side(self, modes: list[DraftMode]) -> None:
        """Each batch goes to the plain server and a drafting one, which take turns at going first."""
        with self._serving(PLAIN) as plain:
            for mode in modes:
                with self._skipping_failure(mode), self._serving(mode) as ours:
                    if not self.plan.command:
                        self._require_one_model(plain, ours)
                    self._record(mode, *self._alternate(plain, ours, mode))

    def _alternate(self, plain: EngineServer, ours: EngineServer, mode: DraftMode) -> tuple[list[Sweep], list[Sweep]]:
        sweeps: dict[EngineServer, list[Sweep]] = {server: [[] for _ in range(SWEEPS)] for server in (plain, ours)}
        for sweep in range(SWEEPS):
            for index, batch in enumerate(self.batches):
                for server in (ours, plain) if (index + sweep) % 2 else (plain, ours):
                    sweeps[server][sweep].append(self._time(server, batch, mode))
        return sweeps[plain], sweeps[ours]

    def _require_one_model(self, plain: EngineServer, ours: EngineServer) -> None:
        """An answer's first token owes nothing to drafting, so two servers of one model seldom differ there."""
        differing = sum(ours.send([one], 1).outputs != plain.send([one], 1).outputs for one in self.prompts)
        if differing > len(self.prompts) / 2:
            raise ServerError(
                f"eval.engine_url and eval.plain_url begin {differing} of {len(self.prompts)} answers differently. "
                "Serve the same model in both."
            )

    def _time(self, server: EngineServer, prompts: list[list[int]], mode: DraftMode) -> RequestBatch:
        with server.in_use():
            batch = server.send(prompts, self.plan.config.max_new_tokens)
        self.batches_sent += 1
        self.show(self.batches_sent / self.batches_due, f"{mode.name}, {len(prompts)} at once")
        return batch

    def _record(self, mode: DraftMode, plain: list[Sweep], drafting: list[Sweep]) -> None:
        command = shlex.join([*redact_words(self.plan.command), *mode.flags]) or None
        for concurrency in self.plan.concurrencies:
            self.entries.append(make_entry(mode, command, len(self.prompts), concurrency, plain, drafting))

    @contextmanager
    def _serving(self, mode: DraftMode) -> Iterator[EngineServer]:
        """The running server for `mode`, or else a new one, checked and warmed up."""
        plan = self.plan
        url = plan.config.plain_url if mode is PLAIN else plan.config.engine_url
        command = [*plan.command, *mode.flags, *plan.integration.counter_flags]
        with ExitStack() as stack:
            where = url or stack.enter_context(closing(ServerProcess(command, self._log_path(mode))))
            server = EngineServer(plan.integration, where)
            stack.callback(server.client.close)
            with server.in_use():
                server.check(self.probe)
                self._warm_up(server, mode)
            yield server

    def _warm_up(self, server: EngineServer, mode: DraftMode) -> None:
        """Each concurrency has batch shapes of its own, which engines compile or allocate for at first sight."""
        if mode.name == HEAD:
            self.version = server.version()
        new_tokens = min(WARM_UP_TOKENS, self.plan.config.max_new_tokens)
        batches = [server.send(make_batches(self.prompts, size)[0], new_tokens) for size in self.plan.concurrencies]
        drafts = any(batch.counts["rounds"] for batch in batches)
        if mode is PLAIN and drafts:
            raise ServerError(
                f"The plain server at {server.address} drafts. Remove the draft options from its config file "
                "or environment, or check that eval.engine_url and eval.plain_url are not swapped."
            )
        # A short answer may need no draft, and another mode may find none worth making.
        had_the_chance = any(len(output) >= LEAST_NEW_TOKENS for batch in batches for output in batch.outputs)
        if mode.name in (HEAD, DRAFT_MODEL) and had_the_chance and not drafts:
            raise ServerError(
                f"The server at {server.address} answers, but its counters show no drafts. Check that it loaded "
                f"the {mode.name}, that its statistics are not turned off, "
                f"and that {server.integration.title} is up to date."
            )

    @contextmanager
    def _skipping_failure(self, mode: DraftMode) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            if mode is PLAIN or mode.name == HEAD:
                raise
            self.plan.skip(mode.name, f"{first_line(error)} See {self._log_path(mode)}.")

    def _log_path(self, mode: DraftMode) -> Path:
        stem = re.sub(r"\W+", "-", mode.name)
        return self.logs / f"{stem}-{mode.drafted}.log"
