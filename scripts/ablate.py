"""Train variants on one store for equal time, and score them at 16 nodes by replaying the target's answers.

The prompts are those of validation.jsonl, which are model-written and in no benchmark.

Each variant is a quoted list of settings, as in: ablate.py runs/a/data "" "train.optimizer=adamw train.lr=1e-3"
"""

import argparse
import shlex
import statistics
from pathlib import Path

import torch
from common import draftsmith, print_table

from draftsmith.data.store import Store
from draftsmith.files import digest, read_lines
from draftsmith.heads.folder import load_head
from draftsmith.train.examples import Examples
from draftsmith.train.validation import acceptance_length

TOKENS = 96
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store", type=Path, help="a data folder with stored features")
parser.add_argument("variants", nargs="+")
parser.add_argument("--budget", default="2m")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
parser.add_argument("--out", type=Path, default=Path("runs/ablate"))
options = parser.parse_args()

prompts, answers = Path(__file__).with_name("validation.jsonl"), options.out / "validation"
data = [f"target.name={Store(options.store).spec.name}", f"data.path={prompts}", f"data.max_new_tokens={TOKENS}"]
if not Store.exists(answers / "data") or not Store(answers / "data").manifest["finished"]:
    draftsmith("data", *data, f"output_dir={answers}")
examples, rows = Examples(Store(answers / "data"), (), None, torch.device("cpu")), []
documents = [examples.load(entry) for entry in examples.store.entries]
for variant in options.variants:
    scores = []
    for seed in options.seeds:
        words = [f"data.store={options.store}", f"budget={options.budget}", f"seed={seed}", *shlex.split(variant)]
        draftsmith("train", "train.evaluations=1", *words, f"output_dir={(folder := options.out / digest(words))}")
        scores.append(
            [acceptance_length(load_head(folder), examples, documents, TOKENS, both) for both in (False, True)]
        )
    alone, with_lookup = zip(*scores, strict=True)
    steps = read_lines(folder / "metrics.jsonl")[-1]["step"]
    rows.append(
        [variant or "defaults", steps, statistics.mean(alone), max(alone) - min(alone), statistics.mean(with_lookup)]
    )
print_table(["Variant", "Steps", "Head alone", "Range over seeds", "With lookup"], rows)
