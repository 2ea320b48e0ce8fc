"""Train variants on one store for equal time or epochs, and score each head alone on the validation prompts.

Each variant is a quoted list of settings, as in: ablate.py runs/a/data "" "train.optimizer=adamw train.lr=1e-3"
"""

import argparse
import statistics
from pathlib import Path

from common import print_table
from trials import Trials, first_shards

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store", type=Path, help="a data folder with stored features")
parser.add_argument("variants", nargs="+")
parser.add_argument("--budget", default="2m")
parser.add_argument("--epochs", type=float, help="in place of the budget")
parser.add_argument("--tokens", type=int, help="use only about so many of the store's supervised tokens")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
parser.add_argument("--out", type=Path, default=Path("runs/ablate"))
options = parser.parse_args()

store = options.store
if options.tokens:
    store = first_shards(store, options.tokens, options.out / f"first-{options.tokens}")
trials = Trials(store, options.out)
length = f"budget=1000h train.max_epochs={options.epochs:g}" if options.epochs else f"budget={options.budget}"
rows = []
for variant in options.variants:
    results = [trials.score(f"{length} {variant}", seed) for seed in options.seeds]
    steps, seconds, *means = (statistics.mean(result[name] for result in results) for name in results[0])
    chains = [result["chain"] for result in results]
    rows.append([variant or "defaults", round(steps), round(seconds), *means, max(chains) - min(chains)])
print_table(["Variant", "Steps", "Seconds", "Chain of 3", "On long documents", "The chain's range over seeds"], rows)
