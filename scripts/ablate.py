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
    means = [statistics.mean(result[name] for result in results) for name in ("steps", "chain", "long_chain", "tree")]
    chains = [result["chain"] for result in results]
    rows.append([variant or "defaults", round(means[0]), *means[1:], max(chains) - min(chains)])
print_table(["Variant", "Steps", "Chain of 3", "On long documents", "16 nodes", "The chain's range over seeds"], rows)
