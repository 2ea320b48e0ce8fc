"""The default recipe against the published EAGLE-3 one, on one store, and a plot of acceptance against minutes.

Each point is a run of its own, with a whole schedule. The published recipe's learning rate is tuned first, on runs
that unroll one step and so take about as many optimizer steps as its longest run in a seventh of the time.
"""

import argparse
from pathlib import Path

from common import print_table
from matplotlib.figure import Figure
from trials import Trials

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store", type=Path, help="a data folder with stored features")
parser.add_argument("--ours", type=float, nargs="*", default=[1, 3, 10], help="minutes")
parser.add_argument("--published", type=float, nargs="*", default=[3, 30], help="minutes")
parser.add_argument("--rates", type=float, nargs="+", default=[5e-4, 1.5e-3, 4e-3])
parser.add_argument("--out", type=Path, default=Path("runs/race"))
options = parser.parse_args()

trials = Trials(options.store, options.out)
variants = {"Default recipe": ("", options.ours)}
if options.published:
    recipes = [f"recipe=eagle3-published train.lr={rate}" for rate in options.rates]
    probes = [trials.score(f"{recipe} head.steps=1", f"{max(options.published) * 60 // 7:g}s") for recipe in recipes]
    scores = [probe["acceptance"] for probe in probes]
    print_table(["Learning rate", "Head alone"], [[f"{r:g}", s] for r, s in zip(options.rates, scores, strict=True)])
    variants["Published EAGLE-3 recipe"] = recipes[scores.index(max(scores))], options.published

rows = []
figure = Figure(figsize=(6, 3.4), layout="constrained")
axes = figure.subplots()
for name, (variant, budgets) in variants.items():
    results = [trials.score(variant, f"{minutes:g}m") for minutes in budgets]
    axes.plot(budgets, [result["acceptance"] for result in results], "o-", label=name)
    for minutes, result in zip(budgets, results, strict=True):
        rows.append([name, f"{minutes:g}", result["steps"], result["acceptance"]])
        place = minutes, result["acceptance"]
        axes.annotate(f"{place[1]:.2f}", place, xytext=(0, 6), textcoords="offset points", ha="center")
ticks = sorted({*options.ours, *options.published})
axes.set(xscale="log", xlabel="Minutes of training", ylabel="Acceptance length, head alone")
axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
axes.minorticks_off()
axes.margins(y=0.12)
axes.set_ylim(bottom=1)
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, loc="lower right")
figure.savefig(options.out / "acceptance.png", dpi=120)
print_table(["Recipe", "Minutes", "Steps", "Head alone"], rows)
