"""Train on a fixed store, and score at 16 nodes by replaying the target's answers to validation.jsonl.

Those prompts are model-written and in no benchmark. For greedy answers, replay gives the rounds of real decoding.
"""

import shlex
import sys
from pathlib import Path

import torch

from draftsmith.cli.main import main
from draftsmith.data.store import Store
from draftsmith.files import digest, read_json, read_lines, write_json
from draftsmith.heads.folder import load_head
from draftsmith.train.examples import Examples
from draftsmith.train.validation import acceptance_length

PROMPTS = Path(__file__).with_name("validation.jsonl")
TOKENS = 96


def _run(*words: str) -> None:
    if status := main(list(words)):
        sys.exit(status)


class Trials:
    """A finished trial is read back from `out`, so an experiment can be stopped and extended."""

    def __init__(self, store: Path, out: Path) -> None:
        self.store, self.out, answers = store, out, out / "validation"
        if not Store.exists(answers / "data") or not Store(answers / "data").manifest["finished"]:
            target = f"target.name={Store(store).spec.name}"
            _run("data", target, f"data.path={PROMPTS}", f"data.max_new_tokens={TOKENS}", f"output_dir={answers}")
        self.examples = Examples(Store(answers / "data"), (), None, torch.device("cpu"))
        self.documents = [self.examples.load(entry) for entry in self.examples.store.entries]

    def score(self, variant: str, budget: str, seed: int = 0) -> dict:
        """The head alone after training with the settings in `variant`, and the steps that it took."""
        words = [f"data.store={self.store}", f"budget={budget}", f"seed={seed}", *shlex.split(variant)]
        if not (result := (folder := self.out / digest(words)) / "score.json").exists():
            _run("train", "train.evaluations=1", *words, f"output_dir={folder}")
            acceptance = acceptance_length(load_head(folder), self.examples, self.documents, TOKENS)
            write_json(result, {"acceptance": acceptance, "steps": read_lines(folder / "metrics.jsonl")[-1]["step"]})
        return read_json(result)
