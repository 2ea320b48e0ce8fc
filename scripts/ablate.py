"""Train variants on one store for equal time, and score them on its held-out rows. No benchmark prompt is used.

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

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store", type=Path, help="a data folder with stored features")
parser.add_argument("variants", nargs="+")
parser.add_argument("--budget", default="2m")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
parser.add_argument("--out", type=Path, default=Path("runs/ablate"))
options = parser.parse_args()

examples, rows = Examples(Store(options.store), (), None, torch.device("cpu")), []
held_out = [examples.load(entry) for entry in examples.held_out]
for variant in options.variants:
    scores = []
    for seed in options.seeds:
        words = [f"data.store={options.store}", f"budget={options.budget}", f"seed={seed}", *shlex.split(variant)]
        draftsmith("train", "train.evaluations=1", *words, f"output_dir={(folder := options.out / digest(words))}")
        scores.append(acceptance_length(load_head(folder), examples, held_out, 128))
    steps = read_lines(folder / "metrics.jsonl")[-1]["step"]
    rows.append([variant or "defaults", steps, statistics.mean(scores), max(scores) - min(scores)])
print_table(["Variant", "Steps", "Held-out acceptance, 16 nodes", "Range over seeds"], rows)
