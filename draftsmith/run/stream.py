"""`data.features=stream`: make data and train in turns.

A turn fills each process's replay buffer with rows of its own, and trains on them a few times. They are the rows that
the store has and training has not reached, and then new ones. When neither are left, training goes round the store.
"""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from draftsmith.data.shards import Entry, read_index
from draftsmith.data.store import as_ranges, in_ranges
from draftsmith.run.feed import FILL, Feed
from draftsmith.train.batches import Shares, global_batches
from draftsmith.train.dataset import TrainingData
from draftsmith.train.plan import Progress, TrainingPlan

#: Where there is time for more, rows come round again, which spreads their repeats out.
MOST_REPLAYS = 4
#: No turn begins in this last share of the time, in which the learning rate is too low to learn new rows.
LAST_SHARE = 0.05
#: So that a kill loses less than a minute. The end of a turn is saved too.
SAVE_SECONDS = 50


class Stream(TrainingData):
    """`training` is this process's part of the turn. `Progress` says which rows that has, so a resumed run goes on."""

    def __init__(self, feed: Feed, plan: TrainingPlan, progress: Progress, validation: list[Entry]) -> None:
        super().__init__(feed.store, feed.buffer, feed.workspace.source.device, validation)
        self.feed = feed
        digests = (read_index(self.store.folder / one.shard)[1].digests.get(-1 - one.row) for one in validation)
        self._validation_digests = set(filter(None, digests))
        self._read_store(progress)
        #: When this process began to train on the turn, and at which step.
        self._began: tuple[float, int] | None = None
        if not self._load_turn(progress):
            self._begin_turn(plan, progress, is_written=any(feed.processes.from_all(feed.buffer.has_documents)))

    @property
    def training_documents(self) -> int:
        return len(self.all_training)

    @property
    def epoch_documents(self) -> float:
        job = self.feed.job
        return max(self.training_documents, job.last_row or math.inf) if job else self.training_documents

    def save_seconds(self, progress: Progress) -> float:
        return SAVE_SECONDS

    def prepare(self, plan: TrainingPlan, progress: Progress) -> None:
        """Begin the next turn, if one has ended."""
        feed = self.feed
        if progress.turn_end is None or progress.step < progress.turn_end:
            return
        if self._began:
            since, first_step = self._began
            tokens = (progress.step - first_step) * plan.config.batch_tokens / feed.processes.count
            feed.pace = replace(feed.pace, training=tokens / (time.monotonic() - since))
        if progress.share > 1 - LAST_SHARE and not plan.schedule.max_steps:
            progress.turn_end = None
            return

        feed.buffer.clear()
        is_written = False
        while feed.job:
            waiting = self._waiting(progress)
            sizes = [sum(entry.length for entry in share) for share in self._by_process(waiting)]
            if (is_written and waiting) or max(sizes) >= FILL * feed.buffer.capacity:
                break
            feed.write(_seconds_left(plan, progress), waiting)
            is_written = True
            self._read_store(progress)
        self._begin_turn(plan, progress, is_written)

    def batches(self, plan: TrainingPlan, progress: Progress, processes: int) -> Iterator[Shares]:
        self._began = time.monotonic(), progress.step
        tokens = math.ceil(plan.config.batch_tokens / processes)
        endless = [
            global_batches(share, tokens, plan.seed, 0) if share else itertools.repeat([]) for share in self._turn
        ]
        end = None if progress.turn_end is None else progress.turn_end - progress.turn_start
        return map(list, itertools.islice(zip(*endless, strict=True), progress.step - progress.turn_start, end))

    def _read_store(self, progress: Progress) -> None:
        self.store = store = self.feed.store
        training, held_out = store.split()
        # A prompt of `data.validation_path` may turn up among those that were not read when it was chosen.
        self.all_training = [one for one in training if store.digests.get(one.row) not in self._validation_digests]
        if not self._validation_digests and held_out != self.held_out:  # Earlier scores are of other documents.
            self.held_out, progress.best = held_out, 0.0

    def _waiting(self, progress: Progress) -> list[Entry]:
        """The documents that training has not reached."""
        reached = in_ranges(progress.rows_reached)
        return [entry for entry in self.all_training if entry.row not in reached]

    def _by_process(self, entries: list[Entry]) -> Shares:
        count = self.feed.processes.count
        return [[entry for entry in entries if entry.row % count == rank] for rank in range(count)]

    def _load_turn(self, progress: Progress) -> bool:
        """Whether the store has any of its rows."""
        rows = in_ranges(progress.rows_reached) - in_ranges(progress.rows_before_turn)
        entries = [entry for entry in self.all_training if entry.row in rows]
        self._turn = self._by_process(entries)
        self.training = self._turn[self.feed.processes.rank] or entries
        return bool(entries)

    def _begin_turn(self, plan: TrainingPlan, progress: Progress, is_written: bool) -> None:
        """Rows that were just written are in the buffer. Of others, it takes as many as fit."""
        feed = self.feed
        if not (waiting := self._waiting(progress)):
            progress.rows_reached, waiting = [], self.all_training
        rows = set()
        for share in self._by_process(waiting):
            starts = itertools.accumulate((entry.length for entry in share), initial=0)
            room = (2 if is_written else FILL) * feed.buffer.capacity
            rows |= {entry.row for entry, start in zip(share, starts, strict=False) if start < room}
        later_rows = {entry.row for entry in waiting} - rows
        progress.rows_before_turn = progress.rows_reached
        progress.rows_reached = as_ranges(self.store.rows_done - later_rows)
        self._load_turn(progress)

        is_all = not feed.job and len(waiting) == len(self.all_training)
        progress.turn_start, progress.turn_end = progress.step, None
        if later_rows or not (is_all or feed.met_deadline):
            tokens = sum(entry.supervised_tokens for share in self._turn for entry in share)
            replays = feed.processes.as_on_main(self._replays(plan, progress, waiting))
            progress.turn_end = progress.step + math.ceil(replays * tokens / plan.config.batch_tokens)

    def _replays(self, plan: TrainingPlan, progress: Progress, waiting: list[Entry]) -> float:
        """How often each document of the turn is trained on."""
        feed, schedule = self.feed, plan.schedule
        pace = feed.pace
        tokens = sum(entry.supervised_tokens for entry in waiting)
        if schedule.max_steps:  # No rate is read, so the run is reproducible.
            tokens_left = (schedule.max_steps - progress.step) * plan.config.batch_tokens
            return min(max(1, tokens_left / (tokens + feed.tokens_to_come())), MOST_REPLAYS)
        if feed.job:
            share = feed.data_share(pace.writing)
            replays = (1 - share) / share * pace.training / pace.writing
        else:
            replays = (_seconds_left(plan, progress) or 0) * pace.training * feed.processes.count / tokens
            replays = min(replays, MOST_REPLAYS)
        return max(1, min(replays, schedule.max_epochs))


def _seconds_left(plan: TrainingPlan, progress: Progress) -> float | None:
    return plan.schedule.seconds and plan.schedule.seconds - progress.seconds
