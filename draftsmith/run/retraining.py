"""A program that trains one head on a recording, and compares it with the live one on the newest conversations.

Usage: python -m draftsmith.run.retraining FOLDER, where the server has left a `Job` and will find a `Verdict`.
"""

import logging
import math
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from draftsmith.data.document import Document
from draftsmith.data.shards import Entry
from draftsmith.data.store import FROZEN, Store
from draftsmith.engine.replay import replay
from draftsmith.errors import UserError
from draftsmith.files import read_json, write_json
from draftsmith.heads.folder import load_head
from draftsmith.run.api import Run
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.base import Drafter
from draftsmith.spec.drafters.head_runtime import HeadRuntime
from draftsmith.spec.drafters.lookup import LookupDrafter
from draftsmith.spec.proposer import Proposer
from draftsmith.terminal import log

JOB, VERDICT = "job.json", "verdict.json"
EPOCHS = 3
#: Only the newest answers are trained on, as many as fill so many batches.
MOST_BATCHES = 1000
#: Whole shards are held out, until they have this many conversations or this share of all.
HELD_OUT = 32
HELD_OUT_SHARE = 0.15
REPLAYED_TOKENS = 256  # of each answer
TREE = TreeConfig(nodes=8)
#: A new head must gain this much, and this many standard errors.
LEAST_GAIN = 0.02
STANDARD_ERRORS = 2


class Job(NamedTuple):
    """`live` is the folder of the head that serves, and `lookup` whether it has that beside it."""

    recording: str
    live: str | None
    lookup: bool
    tunes: bool
    batch_tokens: int
    settings: dict[str, Any]


class Verdict(NamedTuple):
    """For each held-out answer, the rounds that it takes with the live head and with the new one."""

    tokens: int
    live_rounds: list[int]
    new_rounds: list[int]

    @property
    def is_better(self) -> bool:
        saved = np.subtract(self.live_rounds, self.new_rounds)
        is_clear = len(saved) > 1 and saved.mean() > STANDARD_ERRORS * saved.std(ddof=1) / math.sqrt(len(saved))
        return bool(is_clear and saved.sum() >= LEAST_GAIN * sum(self.new_rounds))

    def in_words(self) -> str:
        new, live = (self.tokens / sum(rounds) for rounds in (self.new_rounds, self.live_rounds))
        figures = f"On {len(self.new_rounds)} recent answers, a new head accepts {new:.2f} against {live:.2f}"
        return f"{figures}." if self.is_better else f"{figures}, which is no clear gain."


def retrain(folder: Path) -> None:
    job = Job(**read_json(folder / JOB))
    recording = Store(Path(job.recording))
    training, held_out = _split(recording.entries, MOST_BATCHES * job.batch_tokens)
    documents = [recording.read(entry) for entry in held_out[-2 * HELD_OUT :]]
    store = _linked_store(recording, training, folder / "recent")

    steps = math.ceil(EPOCHS * sum(entry.supervised_tokens for entry in training) / job.batch_tokens)
    own = {"train.max_steps": steps, "train.init_from": job.live, "train.proxy": None, "train.evaluations": 1}
    drafters = {"drafter.lookup": job.lookup, "drafter.model": None}
    run = Run(folder, settings=job.settings | own | drafters | {"data.store": store.folder})
    new = run.train().head
    trusted = bool(job.settings.get("target.trust_remote_code"))
    rounds = [_rounds(head, job.lookup, trusted, store, documents) for head in (job.live, new)]
    tokens = sum(len(_replayed(document)) - 1 for document in documents)  # The first comes from the prefill.
    verdict = Verdict(tokens, *rounds)
    if verdict.is_better and job.tunes:
        run.tune()
    write_json(folder / VERDICT, verdict._asdict())


def _split(entries: list[Entry], most_tokens: int) -> tuple[list[Entry], list[Entry]]:
    """The answers to train on, and the later ones to hold out. No shard has both."""
    shard_starts = [index for index in range(1, len(entries)) if entries[index].shard != entries[index - 1].shard]
    if not shard_starts:
        raise UserError("The recording has only one shard so far, so nothing can be held out.")
    latest = len(entries) - math.ceil(min(HELD_OUT, HELD_OUT_SHARE * len(entries)))
    start = max((index for index in shard_starts if index <= latest), default=shard_starts[0])
    newest_first = np.cumsum([entry.supervised_tokens for entry in reversed(entries[:start])])
    return entries[max(0, start - 1 - int(newest_first.searchsorted(most_tokens))) : start], entries[start:]


def _linked_store(recording: Store, entries: list[Entry], folder: Path) -> Store:
    """Their shards, in a store of its own. Training may be stopped for hours, and the server must go on making room."""
    folder.mkdir()
    for name in {FROZEN, *(entry.shard for entry in entries)}:
        try:
            (folder / name).hardlink_to(recording.folder / name)
        except FileNotFoundError:  # It has just made room.
            continue
        except OSError:  # Not every file system has links.
            shutil.copy(recording.folder / name, folder)
    recording.write_manifest_in(folder)
    return Store(folder)


def _replayed(document: Document) -> range:
    return document.last_answer[:REPLAYED_TOKENS]


@torch.inference_mode()
def _rounds(head: str | Path | None, lookup: bool, trusted: bool, store: Store, documents: list[Document]) -> list[int]:
    drafters: list[Drafter] = [LookupDrafter(torch.device("cpu"))] if lookup else []
    if head:
        drafters.insert(0, HeadRuntime(load_head(head, store.spec, trusted), store.frozen()).drafter())
    proposer = Proposer(drafters, TREE)
    columns = [store.layers.index(tap) for tap in proposer.taps]
    counts = []
    for document in documents:
        assert document.signals is not None
        features = document.signals.features[:, columns]
        counts.append(len(replay(proposer, document.tokens, _replayed(document), features)))
    return counts


if __name__ == "__main__":
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    with suppress(OSError):  # If memory runs out, Linux is to end this process and not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    retrain(Path(sys.argv[1]))
