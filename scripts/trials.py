"""Train on a fixed store, and score at 16 nodes by replaying the target's answers to validation.jsonl.

Those prompts are model-written and in no benchmark. For greedy answers, replay gives the rounds of real decoding.
"""

import shlex
from pathlib import Path

import torch
from common import VALIDATION_PROMPTS

from draftsmith import Run
from draftsmith.conf.values import from_command_line
from draftsmith.data.features import StoredFeatures
from draftsmith.data.store import Store
from draftsmith.decode.drafters.head_runtime import HeadRuntime
from draftsmith.files import digest, read_json, write_json
from draftsmith.heads.folder import load_head
from draftsmith.train.dataset import TrainingData
from draftsmith.train.validation import TREE, acceptance_length

TOKENS = 96


class Trials:
    """A finished trial is read back from `out`, so an experiment can be stopped and extended."""

    def __init__(self, store: Path, out: Path) -> None:
        self.store = store
        self.out = out
        target = Store(store).spec
        settings = {"target.adapter": target.adapter, "data.path": VALIDATION_PROMPTS, "data.max_new_tokens": TOKENS}
        answers = Store(Run(out / "validation", target.model, settings=settings).make_data().folder)
        self.data = TrainingData(answers, StoredFeatures(answers), torch.device("cpu"))
        self.documents = self.data.features.fetch(answers.entries)

    def score(self, variant: str, budget: str, seed: int = 0) -> dict:
        """The head alone after training with the `key=value` words in `variant`, and the steps that it took."""
        words = [f"data.store={self.store}", f"budget={budget}", f"seed={seed}", *shlex.split(variant)]
        folder = self.out / digest(words)
        result = folder / "score.json"
        if not result.exists():
            trained = Run(folder, settings=from_command_line(["train.evaluations=1", *words])).train()
            runtime = HeadRuntime(load_head(trained.head), self.data.frozen)
            acceptance = acceptance_length(runtime, TREE, self.data, self.documents, TOKENS)
            write_json(result, {"acceptance": acceptance, "steps": trained.steps})
        return read_json(result)
