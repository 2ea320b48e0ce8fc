"""Score heads by replaying the target's greedy answers, which gives the very rounds of real decoding.

The validation prompts and documents are model-written, about things that do not exist, and in no benchmark.
"""

import itertools
import json
import shlex
import shutil
from collections import Counter
from pathlib import Path

import torch
from common import VALIDATION_PROMPTS

from draftsmith import Run
from draftsmith.conf.values import from_command_line
from draftsmith.data.features import FeatureSource
from draftsmith.data.store import FROZEN, Store
from draftsmith.files import digest, read_json, write_json
from draftsmith.heads.folder import load_head
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.head_runtime import HeadRuntime
from draftsmith.train.best_head import CHAIN, acceptance_length
from draftsmith.train.dataset import TrainingData

TOKENS = 128
MAX_LENGTH = 4096
DOCUMENTS = Path(__file__).with_name("validation_documents.jsonl")


class Answers:
    """The target's answers to some prompts, kept in `folder` with the hidden states `layers`."""

    def __init__(self, folder: Path, model: str, prompts: list, layers: set[int], quantization: str = "none") -> None:
        settings = {"data.max_new_tokens": TOKENS, "data.max_length": MAX_LENGTH, "data.features": "stored"}
        settings |= {"head.taps": sorted(layers), "target.dtype": "float32", "target.quantization": quantization}
        # By default, the room for such long rows would leave a large model only a few at a time.
        run = Run(folder / digest([model, prompts, settings]), model, settings=settings | {"data.batch_size": 16})
        store = Store(run.make_data(prompts).folder)
        self.data = TrainingData(store, FeatureSource(store), torch.device("cpu"))
        self.documents = self.data.features.fetch(store.entries)

    def acceptance(self, head: Path, tree: TreeConfig) -> float:
        """Of the head alone."""
        runtime = HeadRuntime(load_head(head), self.data.frozen)
        return acceptance_length(runtime, tree, self.data, self.documents, TOKENS)


def short_prompts() -> list[str]:
    return [json.loads(line)["prompt"] for line in VALIDATION_PROMPTS.read_text().splitlines()]


def long_prompts() -> list[list[dict]]:
    """Three conversations about each document: a summary, a question on it beside another, and a follow-up turn."""
    rows = [json.loads(line) for line in DOCUMENTS.read_text().splitlines()]
    conversations = []
    for row, other in zip(rows, [*rows[1:], rows[0]], strict=True):
        text = row["text"]
        follow_up = [
            f"{text}\n\nHave you read this?",
            "Yes. What would you like to know?",
            "Retell it for a newsletter.",
        ]
        for turns in ([f"Summarize: {text}"], [f"{text}\n{other['text']}\n{row['question']}"], follow_up):
            roles = ("user", "assistant", "user")
            conversations.append([{"role": role, "content": words} for role, words in zip(roles, turns, strict=False)])
        conversations[-1][1]["train"] = False  # Only the follow-up is answered.
    return conversations


def first_shards(store: Path, tokens: int, folder: Path) -> Path:
    """A store in `folder` that links to as many of `store`'s shards as come closest to `tokens` supervised tokens."""
    if not Store.exists(folder):
        whole = Store(store)
        sizes: Counter[str] = Counter()
        for entry in whole.entries:
            sizes[entry.shard] += entry.supervised_tokens
        totals = dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))
        shards = [shard for shard, total in totals.items() if total - sizes[shard] / 2 <= tokens]
        folder.mkdir(parents=True)
        for name in [FROZEN, *shards]:
            (folder / name).symlink_to(store.resolve() / name)
        whole.manifest.write(folder)
        part = Store(folder)
        part.update_manifest(finished=part.counts() | {"rows_asked": len(part.rows_done)})
    return folder


class Trials:
    """Trains variants on one store. A finished trial is read back from `out`, so an experiment can be extended."""

    def __init__(self, store: Path, out: Path) -> None:
        self.store = store
        self.out = out
        spec, layers = Store(store).spec, set(Store(store).layers)
        self.short = Answers(out / "validation", spec.model, short_prompts(), layers)
        self.long = Answers(out / "validation", spec.model, long_prompts(), layers)

    def score(self, variant: str, seed: int = 0) -> dict:
        """The head alone after training with the `key=value` words in `variant`, and what that took."""
        words = [f"data.store={self.store}", f"seed={seed}", *shlex.split(variant)]
        folder = self.out / digest(words)
        result = folder / "score.json"
        if not result.exists():
            lines: list[dict] = []
            run = Run(folder, settings=from_command_line(["train.evaluations=1", "train.save_every=1000000", *words]))
            head = run.train(on_step=lines.append).head
            scores = {
                "steps": lines[-1]["step"],
                "seconds": lines[-1]["seconds"],
                "chain": self.short.acceptance(head, CHAIN),
                "long_chain": self.long.acceptance(head, CHAIN),
            }
            write_json(result, scores)
            shutil.rmtree(folder / "checkpoints")
        return read_json(result)
