"""The training loop: batches, the clock, held-out scores, checkpoints and signals."""

import functools
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from draftsmith import terminal
from draftsmith.data.shards import Entry
from draftsmith.heads.base import Head
from draftsmith.intervals import with_interval
from draftsmith.layout import RunFolder
from draftsmith.memory import out_of_memory_advice
from draftsmith.terminal import log
from draftsmith.train.batches import global_batches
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

SAVE_SECONDS = 120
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
        # Setting up is training time too.
        self._started = time.monotonic()
        self._earlier_seconds = start.progress.seconds
        self._saved_at_seconds = start.progress.seconds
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
        if start.move:
            with out_of_memory_advice("start"):
                start.move.fit(head, data)
        elif not start.state and not plan.config.init_from and not head.ships_with_target:
            with out_of_memory_advice("start"):
                initialise_from_data(head, data, plan.config.fitted_start)
        self.learner = Learner(head, plan, data, start.state)
        self.accelerator = self.learner.accelerator
        has_validation = data.held_out[0].row < 0
        if start.state and (self.progress.share < 1 or has_validation) and self.accelerator.is_main_process:
            self.best_head.rescore(self.progress)

    def train(self, track: TrackConfig, on_step: StepCallback | None = None) -> None:
        """Heads and checkpoints are written while training goes on, and all are on disk when this returns."""
        with self.writes, out_of_memory_advice("train"):
            if self.progress.share >= 1:
                self._restore_lost_head()
                return
            if self.progress.step:
                log.info("Resuming from step %d.", self.progress.step)
            if not self.accelerator.is_main_process:
                self._loop([])
                return
            with closing(Tracker(track, self.folder.root, self.settings, self.progress.step)) as tracker:
                self._loop([tracker.log, on_step] if on_step else [tracker.log])

    def _loop(self, listeners: list[StepCallback]) -> None:
        progress = self.progress
        config = self.plan.config
        batches = global_batches(self.data.training, config.batch_tokens, self.plan.seed, progress.documents)
        inputs = self._step_inputs(batches)
        held_out_note = ""
        with _deferred_signals() as interrupted, terminal.progress("train") as show, closing(inputs):
            while progress.share < 1:
                step_input = next(inputs)
                line = self._step(step_input)
                stops = self._advance(step_input.global_documents, interrupted.is_set())
                line["seconds"] = round(progress.seconds, 2)
                line["epoch"] = progress.documents / len(self.data.training)

                evaluations_due = int(progress.share * config.evaluations + 1e-9)
                if evaluations_due > progress.evaluations:
                    progress.evaluations = evaluations_due
                    if head := self.learner.snapshot():
                        line |= self.best_head.offer(head, progress)
                    score = with_interval(line.get(SCORE), line.get(f"{SCORE}_interval"))
                    held_out_note = f", held-out acceptance {score} in a chain of 3"

                self._notify(listeners, line)
                if stops or self._save_is_due():
                    self._save()
                if stops or progress.share >= 1:
                    self.writes.wait()  # while a second signal still cannot cut it off
                show(progress.share, f"step {progress.step}, loss {line['loss']:.3f}{held_out_note}")
                if stops:
                    raise Stopped(f"Stopped and saved at step {progress.step}. The same command resumes.")

    def _step_inputs(self, batches: Iterator[list[Entry]]) -> Generator[StepInput, None, None]:
        """An accelerator must not wait for the disk or a server, so the next batch is fetched during a step."""
        if self.data.device.type == "cpu" or self.data.features.runs_target:
            yield from map(self.learner.fetch, batches)
        else:
            yield from prefetched(batches, self.learner.fetch)

    def _step(self, step_input: StepInput) -> dict[str, Any]:
        """One optimizer step. Returns the start of its line in `metrics.jsonl`."""
        learning_rate = self.plan.schedule.learning_rate(self.progress, self.plan.config.lr, self.plan.config.warmup)
        return {"step": self.progress.step + 1} | self.learner.step(step_input, self.progress.step, learning_rate)

    def _advance(self, documents: int, interrupted: bool) -> bool:
        """Count a step, and return whether to stop. All processes adopt one clock, and all stop if one was told to."""
        progress = self.progress
        seconds = self._earlier_seconds + time.monotonic() - self._started
        stops = float(interrupted)
        if self.accelerator.num_processes > 1:
            own = torch.tensor([[seconds, stops]], device=self.data.device)
            seconds, stops = self.accelerator.gather(own).amax(0).tolist()
        if not progress.seconds:
            progress.setup_seconds = seconds
        progress.seconds = seconds
        progress.step += 1
        progress.documents += documents
        progress.share = self.plan.schedule.share_done(progress, len(self.data.training))
        return bool(stops)

    def _notify(self, listeners: list[StepCallback], line: dict[str, Any]) -> None:
        try:
            for listener in listeners:
                listener(dict(line))
        except BaseException:
            # A callback may raise to stop the run, which must lose no step. Saving needs every process.
            if self.accelerator.num_processes == 1:
                self._save()
            raise

    def _save_is_due(self) -> bool:
        progress = self.progress
        if progress.share >= 1:
            return True
        if self.plan.config.save_every:
            return progress.step % self.plan.config.save_every == 0
        return progress.seconds - self._saved_at_seconds > max(SAVE_SECONDS, progress.seconds / 20)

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
