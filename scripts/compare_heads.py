"""Train each head on one store for the same time, and decode the standard slice's MT-Bench rows with it alone."""

import argparse
from pathlib import Path

from common import MT_BENCH_ROWS, evaluate, print_table, standard_slice

from draftsmith import Run
from draftsmith.conf.schema import choices_of

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
parser.add_argument("store", type=Path, help="a data folder, such as runs/headline/data")
parser.add_argument("--budget", default="2m")
parser.add_argument("--heads", nargs="+", default=choices_of("head"))
parser.add_argument("--out", type=Path, default=Path("runs/heads"))
options = parser.parse_args()

rows = []
for head in options.heads:
    folder = options.out / head
    Run(folder, head=head, budget=options.budget, settings={"data.store": options.store}).train()
    words = [f"eval.limit={MT_BENCH_ROWS}", "drafter.lookup=false", "eval.nodes=[16,auto]", "eval.baselines=[]"]
    fixed, auto = evaluate(folder, *standard_slice(options.spec_bench), *words).results
    sizes = [f"{fixed.parameters / 1e6:.1f} M", f"{fixed.added_memory_bytes / 1e6:.0f} MB"]
    rows.append([f"`{head}`", fixed.acceptance_length, fixed.speedup, auto.speedup, *sizes])
print_table(
    ["Head", "Acceptance, 16 nodes", "Speed-up, 16 nodes", "Speed-up, auto", "Parameters", "Added memory"], rows
)
