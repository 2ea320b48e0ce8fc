"""The training loop: batches, the clock, held-out scores, checkpoints and signals."""

import functools
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, distributed

from draftsmith import terminal
from draftsmith.errors import UserError
from draftsmith.heads.base import Head
from draftsmith.intervals import with_interval
from draftsmith.layout import RunFolder
from draftsmith.memory import out_of_memory_advice
from draftsmith.terminal import log
from draftsmith.train.batches import Shares
from draftsmith.train.best_head import SCORE, BestHead, saved_head
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.config import TrackConfig
from draftsmith.train.dataset import TrainingData
from draftsmith.train.learner import Learner, State, StepInput
from draftsmith.train.move import Move
from draftsmith.train.plan import Progress, TrainingPlan
from draftsmith.train.start import initialise_from_data
from draftsmith.train.tracking import Tracker
from draftsmith.transfers import Background, prefetched

#: An accelerator's figures are read this often, so that it does not wait for the host after each step.
READ_SECONDS = 2.0
#: The shape to compile for follows from so many batches.
SAMPLED_BATCHES = 200
#: Is called with each line of `metrics.jsonl`.
StepCallback = Callable[[dict[str, Any]], object]


class Stopped(KeyboardInterrupt):
    """Training was interrupted, and has saved."""


@dataclass
class Start:
    """The head and the progress that training starts with."""

    head: Head
    progress: Progress
    #: A checkpoint's tensors, for a run that goes on.
    state: State | None = None
    #: Where the head's weights come from, if that is another model's head.
    move: Move | None = None


class Trainer:
    """Trains one head to the end of its plan. `settings` are stored with each checkpoint."""

    def __init__(
        self, start: Start, data: TrainingData, plan: TrainingPlan, folder: RunFolder, settings: dict[str, Any]
    ) -> None:
        # When the run would have begun, had it never stopped. Setting up is training time too.
        self._began = time.monotonic() - start.progress.seconds
        self._saved_at_seconds = self._read_at_seconds = start.progress.seconds
        #: For each step whose figures are not read yet, those, and the rest of its line in `metrics.jsonl`.
        self._unread: list[tuple[Tensor, dict[str, Any]]] = []
        self.data = data
        self.plan = plan
        self.folder = folder
        self.settings = settings
        self.progress = start.progress
        self.writes = Background(data.device)
        proxy = RunFolder(folder.proxy) if "proxy_steps" in settings else None
        self.best_head = BestHead(folder.head, data, plan, self.writes, proxy)

        head = start.head.to(data.device).train()
        head.attach(data.frozen)
        with out_of_memory_advice("start"):
            if start.move:
                start.move.fit(head, data)
            elif not start.state and not plan.config.init_from and not head.ships_with_target:
                initialise_from_data(head, data, plan.config.fitted_start)
        if distributed.is_initialized() and data.store.is_streamed:  # Each process has fitted its own rows.
            for tensor in head.state_dict().values():
                distributed.broadcast(tensor, src=0)
        self.learner = Learner(head, plan, data, start.state)
        self.accelerator = self.learner.accelerator
        # The clock is shared between hosts, as a collective on the device would wait for the step.
        self._hosts = distributed.new_group(backend="gloo") if self.accelerator.num_processes > 1 else None
        if start.state and self.accelerator.is_main_process:
            self.best_head.resume(self.progress)

    def train(self, track: TrackConfig, on_step: StepCallback | None = None) -> None:
        """Heads and checkpoints are written while training goes on, and all are on disk when this returns."""
        with self.writes, out_of_memory_advice("train"):
            if self.progress.share >= 1:
                self._restore_lost_head()
                return
            if self.progress.step:
                log.info("Resuming from step %d.", self.progress.step)
            with ExitStack() as stack:
                listeners: list[StepCallback] = []
                if self.accelerator.is_main_process:
                    tracker = Tracker(track, self.folder.root, self._used_settings(), self.progress.step)
                    listeners = [stack.enter_context(closing(tracker)).log, *filter(None, [on_step])]
                self.data.prepare(self.plan, self.progress)
                if self.data.device.type == "cuda" and self.plan.compiles:
                    self.learner.compile(list(itertools.islice(self._batches(), SAMPLED_BATCHES)))
                self._loop(listeners)
                while self.progress.share < 1:
                    self.data.prepare(self.plan, self.progress)
                    self._loop(listeners)

    def _used_settings(self) -> dict[str, Any]:
        """For a tracker: with the values that `auto` and unset settings took."""
        store = self.data.store
        resolved = {"head": self.plan.head_options, "train": asdict(self.plan.config)}
        return self.settings | resolved | {"target": store.spec.name, "data": store.key["data"] | store.counts()}

    def _batches(self) -> Iterator[Shares]:
        return self.data.batches(self.plan, self.progress, self.accelerator.num_processes)

    def _loop(self, listeners: list[StepCallback]) -> None:
        """Train until the batches or the schedule end."""
        progress = self.progress
        inputs = self._step_inputs()
        held_out_note = ""
        with _deferred_signals() as interrupted, terminal.progress("train", progress.share) as show, closing(inputs):
            for step_input in inputs:
                stops = self._step(step_input, interrupted)
                evaluations_due = int(progress.share * self.plan.config.evaluations + 1e-9)
                evaluates = evaluations_due > progress.evaluations
                saves = stops or self._save_is_due()
                reads = self.data.device.type == "cpu" or progress.seconds - self._read_at_seconds > READ_SECONDS
                if not (evaluates or saves or reads):
                    continue
                lines = self._read()
                if evaluates:
                    progress.evaluations = evaluations_due
                    if head := self.learner.snapshot():
                        lines[-1] |= self.best_head.offer(head, progress)
                    score = with_interval(lines[-1].get(SCORE), lines[-1].get(f"{SCORE}_interval"))
                    held_out_note = f", held-out acceptance {score} in a chain of 3"

                self._notify(listeners, lines)
                if saves:
                    self._save()
                if stops or progress.share >= 1:
                    self.writes.wait()  # while a second signal still cannot cut it off
                show(progress.share, f"step {progress.step}, loss {lines[-1]['loss']:.3f}{held_out_note}")
                if stops:
                    raise Stopped(f"Stopped and saved at step {progress.step}. The same command resumes.")
                if progress.share >= 1:
                    return

    def _step_inputs(self) -> Generator[StepInput, None, None]:
        """An accelerator must not wait for the disk or a server, so the next batch is fetched during a step."""
        if self.data.device.type == "cpu" or self.data.features.runs_target:
            yield from map(self.learner.fetch, self._batches())
        else:
            yield from prefetched(self._batches(), self.learner.fetch)

    def _step(self, step_input: StepInput, interrupted: threading.Event) -> bool:
        """One optimizer step. Returns whether to stop."""
        progress, config = self.progress, self.plan.config
        learning_rate = self.plan.schedule.learning_rate(progress, config.lr, config.warmup)
        figures = self.learner.step(step_input, progress.step, learning_rate)

        # All processes adopt one clock, and all stop if one was told to.
        clock = torch.tensor([time.monotonic() - self._began, interrupted.is_set()], dtype=torch.float64)
        if self._hosts:
            distributed.all_reduce(clock, distributed.ReduceOp.MAX, self._hosts)
        seconds, stops = clock.tolist()
        if not progress.seconds:
            progress.setup_seconds = seconds
        progress.seconds = seconds
        progress.step += 1
        progress.documents += step_input.global_documents
        progress.share = self.plan.schedule.share_done(progress, self.data.epoch_documents)

        epoch = progress.documents / self.data.training_documents
        line = {"step": progress.step, "lr": learning_rate, "seconds": round(seconds, 2), "epoch": epoch}
        self._unread.append((figures, line))
        return bool(stops)

    def _read(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl` that are new, by one wait for the device."""
        figures, lines = zip(*self._unread, strict=True)
        self._unread = []
        self._read_at_seconds = self.progress.seconds
        for line, (loss, norm, *accuracy) in zip(lines, torch.stack(figures).tolist(), strict=True):
            if not math.isfinite(norm + loss):
                raise UserError(
                    f"The loss is not finite at step {line['step']}. The last checkpoint is untouched. "
                    "Train in another output_dir with a lower train.lr, or with train.precision=float32."
                )
            # The accuracy is by depth: how often the head's top token was the teacher's.
            line.update(loss=loss, accuracy=accuracy, gradient_norm=norm)
        return list(lines)

    def _notify(self, listeners: list[StepCallback], lines: list[dict[str, Any]]) -> None:
        try:
            for line, listener in itertools.product(lines, listeners):
                listener(dict(line))
        except BaseException:
            # A callback may raise to stop the run, which must lose no step. Saving needs every process.
            if self.accelerator.num_processes == 1:
                self._save()
            raise

    def _save_is_due(self) -> bool:
        progress = self.progress
        if progress.share >= 1 or progress.step == progress.turn_end:
            return True
        if self.plan.config.save_every:
            return progress.step % self.plan.config.save_every == 0
        return progress.seconds - self._saved_at_seconds > self.data.save_seconds(progress)

    def _save(self) -> None:
        state = self.learner.state()
        if self.accelerator.is_main_process:
            checkpoints = Checkpoints(self.folder.checkpoints)
            arguments = (replace(self.progress), self.data.store.identity, self.settings, self.plan, state)
            self.writes.run(functools.partial(checkpoints.save, *arguments))
        self._saved_at_seconds = self.progress.seconds

    def _restore_lost_head(self) -> None:
        log.info("Training had already finished, at step %d.", self.progress.step)
        head = self.learner.snapshot()
        if head and not saved_head(self.folder.head):
            log.warning("%s is missing or damaged, so it is written from the last checkpoint.", self.folder.head)
            self.progress.best = 0.0
            self.best_head.offer(head, self.progress)


@contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM only set the event, so that the step can end and be saved."""
    received = threading.Event()
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may handle signals
        for kind in (signal.SIGINT, signal.SIGTERM):
            handlers[kind] = signal.signal(kind, lambda number, frame: received.set())
    try:
        yield received
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
