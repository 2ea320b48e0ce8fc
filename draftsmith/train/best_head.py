"""Score a run's head on held-out samples, and keep the best one in `head/`."""

import functools
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from draftsmith.data.document import Document
from draftsmith.data.shards import Entry
from draftsmith.engine.replay import replay
from draftsmith.errors import UserError
from draftsmith.files import digest, read_json
from draftsmith.heads.base import Head
from draftsmith.heads.folder import load_head, save_head
from draftsmith.intervals import interval
from draftsmith.layout import RunFolder
from draftsmith.paths import without_folders
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.head_runtime import HeadRuntime
from draftsmith.spec.proposer import Proposer
from draftsmith.train.batches import signals_of
from draftsmith.train.config import LossConfig
from draftsmith.train.dataset import TrainingData
from draftsmith.train.objective import Objective
from draftsmith.train.plan import Progress, TrainingPlan
from draftsmith.transfers import Background

TREE = TreeConfig(nodes=16)
#: What a serving engine drafts: the root, and three tokens in a row.
CHAIN = TreeConfig(nodes=4, kind="chain")
#: The figure that decides. It holds in a serving engine too, where that of a tree does not.
SCORE = "chain_acceptance_length"
#: A short decode is noisy, so a later head is kept unless it falls below this share of the best score.
NOISE_MARGIN = 0.98
#: A run's last score takes so many documents, and of each answer its share of these tokens, or the least.
MOST_DOCUMENTS = 256
SCORED_TOKENS = 8192
LEAST_TOKENS_EACH = 64
#: Those on the way take the least of fewer, so that a short budget is not spent on scoring.
MOST_ON_THE_WAY = 32
SECONDS_FOR_EACH_DOCUMENT = 15  # of training
#: Features are fetched for so many at a time. The loss and the trees decide nothing, and take only the first so many.
FETCHED_DOCUMENTS = 8


class Sample(NamedTuple):
    """The held-out documents to score. Two scores can be compared only if `id` agrees."""

    entries: list[Entry]
    tokens_each: int
    id: str

    @classmethod
    def of(cls, data: TrainingData, count: int = MOST_DOCUMENTS, tokens: int = SCORED_TOKENS) -> "Sample":
        entries = data.held_out[:count]
        documents = [data.store.read(entry, annotated=False) for entry in entries]
        longest = max(len(answer) for document in documents for answer in document.answers)
        tokens_each = min(longest, max(LEAST_TOKENS_EACH, tokens // len(entries)))
        return cls(entries, tokens_each, digest([tokens_each, [document.tokens for document in documents]]))


def replayed(
    runtime: HeadRuntime, tree: TreeConfig, data: TrainingData, documents: list[Document], tokens_each: int
) -> np.ndarray:
    """`[documents, 2]`: the tokens and rounds of the real decoding loop, with stored answers in place of the target."""
    proposer = Proposer([runtime.drafter()], tree)
    counts = []
    for document in documents:
        features = signals_of(document).features[:, data.tap_columns(proposer.taps)].to(data.device)
        is_synthetic = document.row >= 0 and document.row not in data.store.digests
        answers = [document.last_answer] if is_synthetic else document.answers
        rounds = [
            one for answer in answers for one in replay(proposer, document.tokens, answer[:tokens_each], features)
        ]
        counts.append((sum(len(one.tokens) for one in rounds), len(rounds)))
    return np.array(counts)


def acceptance_length(
    runtime: HeadRuntime, tree: TreeConfig, data: TrainingData, documents: list[Document], tokens_each: int
) -> float:
    tokens, rounds = replayed(runtime, tree, data, documents, tokens_each).sum(0)
    return float(tokens / rounds)


@torch.no_grad()
def validate(head: Head, data: TrainingData, config: LossConfig, sample: Sample) -> dict[str, Any]:
    """The held-out figures of `metrics.jsonl`, and each row's tokens and rounds, by which two heads can be paired."""
    entries, tokens_each, _ = sample
    runtime = HeadRuntime(head, data.frozen)
    first = data.features.fetch(entries[:FETCHED_DOCUMENTS])
    by_row: dict[int, np.ndarray] = {}
    for start in range(0, len(entries), FETCHED_DOCUMENTS):
        documents = data.features.fetch(entries[start : start + FETCHED_DOCUMENTS]) if start else first
        for document, counts in zip(documents, replayed(runtime, CHAIN, data, documents, tokens_each), strict=True):
            by_row[document.row] = counts + by_row.get(document.row, 0)
    tokens, rounds = np.array(list(by_row.values())).T  # each [rows]

    collator = data.collator(head, anchor_share=0.5)
    objective = Objective(head, config)
    losses, tallies = zip(*(objective(collator.pack([document])) for document in first), strict=True)
    weights, rows, hits = torch.stack(tallies).sum(0)  # each [depths]
    return {
        "held_out_loss": float(sum(losses) / weights.sum().clamp_min(1e-9)),
        "held_out_accuracy": (hits / rows.clamp_min(1)).tolist(),
        "acceptance_length": acceptance_length(runtime, TREE, data, first, LEAST_TOKENS_EACH),
        SCORE: float(tokens.sum() / rounds.sum()),
        f"{SCORE}_interval": interval([tokens], [rounds]),
        "held_out": {"id": sample.id, "tokens": tokens.tolist(), "rounds": rounds.tolist()},
    }


def training_notes(folder: Path) -> dict[str, Any]:
    """How the head in `folder` was made and what it scored. Empty if there is none."""
    return (read_json(folder / "config.json").get("training") or {}) if (folder / "config.json").exists() else {}


def saved_head(folder: Path) -> Head | None:
    """The head in a run's `head/`, unless it is missing or damaged."""
    try:
        return load_head(folder.absolute())  # a relative name could be taken for a hub id
    except UserError:
        return None


@dataclass
class BestHead:
    """The `head/` folder of a run in training."""

    folder: Path
    data: TrainingData
    plan: TrainingPlan
    writes: Background
    #: The run that the head was moved from, if it had a proxy phase.
    proxy: RunFolder | None

    def offer(self, head: Head, progress: Progress) -> dict[str, Any]:
        """Score `head`, and save it if it is the best so far. It takes `head` over, and returns its figures."""
        figures = validate(head, self.data, self.plan.config.loss, sample := self._on_the_way())
        is_kept = figures[SCORE] >= NOISE_MARGIN * progress.best
        if is_kept:
            progress.best = max(progress.best, figures[SCORE])
        if progress.share >= 1 and (whole := Sample.of(self.data)).id != sample.id:
            if is_kept:
                figures = validate(head, self.data, self.plan.config.loss, whole)
            else:
                self._rescore(whole)
        if is_kept:
            self.writes.run(functools.partial(save_head, head.cpu(), self.folder, self._notes(progress, figures)))
        return {key: value for key, value in figures.items() if key != "held_out"}

    def resume(self, progress: Progress) -> None:
        """The saved head's score must be of the rows that the heads to come get, or of new validation prompts."""
        if progress.share < 1:
            score = self._rescore(self._on_the_way())
            progress.best = progress.best if score is None else score
        elif self.data.held_out[0].row < 0:
            self._rescore(Sample.of(self.data))

    def _rescore(self, sample: Sample) -> float | None:
        """None if the saved head has been scored on just that, and 0 if it is lost."""
        self.writes.wait()
        head = saved_head(self.folder)
        if head is None:
            return 0.0
        notes = training_notes(self.folder)
        if notes.get("held_out", {}).get("id") == sample.id:
            return None
        head.to(self.data.device).attach(self.data.frozen)
        figures = validate(head, self.data, self.plan.config.loss, sample)
        save_head(head.cpu(), self.folder, notes | figures)
        return figures[SCORE]

    def _on_the_way(self) -> Sample:
        seconds = self.plan.schedule.seconds
        count = max(2, int(seconds / SECONDS_FOR_EACH_DOCUMENT)) if seconds else MOST_ON_THE_WAY
        return Sample.of(self.data, min(count, MOST_ON_THE_WAY), tokens=0)

    def _notes(self, progress: Progress, figures: dict[str, Any]) -> dict[str, Any]:
        """The `training` part of the head's config.json, from which the model card is written."""
        store, config = self.data.store, self.plan.config
        proxy = config.proxy and without_folders(config.proxy)
        return {
            **({"proxy_data": self._proxy_notes(self.proxy)} if self.proxy else {}),
            "step": progress.step,
            "seconds": round(progress.seconds),
            **figures,
            "data": {"folder": _way_to(store.folder, self.folder), **store.counts()},
            "recipe": asdict(config) | {"init_from": bool(config.init_from), "proxy": proxy},
        }

    def _proxy_notes(self, proxy: RunFolder) -> dict[str, Any]:
        training = training_notes(proxy.head) or {"data": {}, "step": None}
        return training["data"] | {"folder": _way_to(proxy.store, self.folder), "steps": training["step"]}


def _way_to(folder: Path, start: Path) -> str:
    """A relative path, so that the two can move together. On Windows, none leads to another drive."""
    folder, start = folder.resolve(), start.resolve()
    return os.path.relpath(folder, start) if folder.drive == start.drive else str(folder)
