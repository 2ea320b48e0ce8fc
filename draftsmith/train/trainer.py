"""The training loop: batches, the clock, held-out scores, checkpoints and signals."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from draftsmith import terminal
from draftsmith.data.store import Entry
from draftsmith.heads.base import Head
from draftsmith.layout import RunFolder
from draftsmith.terminal import log
from draftsmith.train.batches import global_batches
from draftsmith.train.best_head import SCORE, BestHead, saved_head
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.config import TrackConfig
from draftsmith.train.dataset import TrainingData
from draftsmith.train.learner import Learner, State
from draftsmith.train.plan import Plan
from draftsmith.train.schedule import Progress
from draftsmith.train.start import initialise_from_data
from draftsmith.train.tracking import Tracker

SAVE_SECONDS = 120
#: Is called with each line of `metrics.jsonl`.
StepCallback = Callable[[dict[str, Any]], object]


class Stopped(KeyboardInterrupt):
    """Training was interrupted, and has saved."""


@dataclass
class Start:
    """Where a trainer sets out from."""

    head: Head
    progress: Progress
    #: A checkpoint's tensors, for a run that goes on.
    state: State | None = None
    #: Whether `progress.best` was scored on other rows than this run holds out, or by another measure.
    stale_score: bool = False


class Trainer:
    """Trains one head to the end of its plan. `settings` are stored with each checkpoint."""

    def __init__(
        self, start: Start, data: TrainingData, plan: Plan, folder: RunFolder, settings: dict[str, Any]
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
        self.best_head = BestHead(folder.head, data, plan)

        head = start.head.to(data.device).train()
        head.attach(data.frozen)
        if not start.state and not plan.config.init_from:
            initialise_from_data(head, data, plan.config.fitted_start)
        self.learner = Learner(head, plan.config, data.tap_columns(head.taps), plan.seed, start.state)
        self.accelerator = self.learner.accelerator
        if self.learner.can_sample_softmax:
            self.learner.sample_softmax(data.ranked_tokens)
        if start.stale_score and self.accelerator.is_main_process:
            self.best_head.rescore(self.progress)

    def train(self, track: TrackConfig, on_step: StepCallback | None = None) -> None:
        progress = self.progress
        if progress.share >= 1:
            self._restore_lost_head()
            return
        if progress.step:
            log.info("Resuming from step %d.", progress.step)
        if not self.accelerator.is_main_process:
            self._loop([])
            return
        tracker = Tracker(track, self.folder.root, self.settings, progress.step)
        try:
            self._loop([tracker.log, on_step] if on_step else [tracker.log])
        finally:
            tracker.finish()

    def _loop(self, listeners: list[StepCallback]) -> None:
        progress = self.progress
        config = self.plan.config
        batches = global_batches(self.data.training, config.batch_tokens, self.plan.seed, progress.documents)
        held_out_note = ""
        with _deferred_signals() as interrupted, terminal.progress("train") as show:
            while progress.share < 1:
                entries = next(batches)
                line = self._step(entries)
                stops = self._advance(len(entries), interrupted.is_set())
                line["seconds"] = round(progress.seconds, 2)
                line["epoch"] = progress.documents / len(self.data.training)

                evaluations_due = int(progress.share * config.evaluations + 1e-9)
                if evaluations_due > progress.evaluations:
                    progress.evaluations = evaluations_due
                    line |= self._evaluate()
                    held_out_note = f", held-out acceptance {line.get(SCORE, 0):.2f} in a chain of 3"

                self._tell(listeners, line)
                if stops or self._save_is_due():
                    self._save()
                show(progress.share, f"step {progress.step}, loss {line['loss']:.3f}{held_out_note}")
                if stops:
                    raise Stopped(f"Stopped and saved at step {progress.step}. The same command resumes.")

    def _step(self, entries: list[Entry]) -> dict[str, Any]:
        """One optimizer step on the global batch `entries`. Returns the start of its line in `metrics.jsonl`."""
        config = self.plan.config
        own_entries = entries[self.accelerator.process_index :: self.accelerator.num_processes]
        documents = self.data.features.fetch(own_entries or entries[:1])
        stats = [self.data.store.token_stats(entry) for entry in entries] if self.learner.can_sample_softmax else []
        learning_rate = self.plan.schedule.learning_rate(self.progress, config.lr, config.warmup)
        result = self.learner.step(documents, self.progress.step, learning_rate, stats, idle=not own_entries)
        return {
            "step": self.progress.step + 1,
            "loss": result.loss,
            "accuracy": result.accuracy,
            "lr": learning_rate,
            "gradient_norm": result.gradient_norm,
        }

    def _advance(self, documents: int, interrupted: bool) -> bool:
        """Count a step, and return whether to stop. All processes adopt one clock, and all stop if one was told to."""
        progress = self.progress
        seconds = self._earlier_seconds + time.monotonic() - self._started
        own = torch.tensor([[seconds, interrupted]], device=self.data.device)
        progress.seconds, stops = self.accelerator.gather(own).amax(0).tolist()
        progress.step += 1
        progress.documents += documents
        progress.share = self.plan.schedule.share_done(progress, len(self.data.training))
        return bool(stops)

    def _evaluate(self) -> dict[str, Any]:
        head = self.learner.snapshot()
        return self.best_head.offer(head, self.progress) if head else {}

    def _tell(self, listeners: list[StepCallback], line: dict[str, Any]) -> None:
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
            checkpoints.save(self.progress, self.data.store.identity, self.settings, self.plan, state)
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
