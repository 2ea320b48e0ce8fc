"""Train variants on one store for equal time, and score each head alone on the validation prompts.

Each variant is a quoted list of settings, as in: ablate.py runs/a/data "" "train.optimizer=adamw train.lr=1e-3"
"""

import argparse
import statistics
from pathlib import Path

from common import print_table
from trials import Trials

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store", type=Path, help="a data folder with stored features")
parser.add_argument("variants", nargs="+")
parser.add_argument("--budget", default="2m")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
parser.add_argument("--out", type=Path, default=Path("runs/ablate"))
options = parser.parse_args()

trials = Trials(options.store, options.out)
rows = []
for variant in options.variants:
    results = [trials.score(variant, options.budget, seed) for seed in options.seeds]
    scores = [result["acceptance"] for result in results]
    steps = [result["steps"] for result in results]
    rows.append([variant or "defaults", sum(steps) // len(steps), statistics.mean(scores), max(scores) - min(scores)])
print_table(["Variant", "Steps", "Head alone", "Range over seeds"], rows)
