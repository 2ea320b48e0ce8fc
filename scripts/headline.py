"""Train with no data set for a budget, then measure acceptance at 16 nodes on the standard slice, by real decoding.

`speed.py` measures speed and sameness.
"""

import argparse
from pathlib import Path

from common import MT_BENCH_ROWS, SMALL, print_table, standard_slice

from draftsmith import Run
from draftsmith.conf.values import from_command_line

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
parser.add_argument("--model", default=SMALL)
parser.add_argument("--budget", default="15m")
parser.add_argument("--head", type=Path, help="measure this head, and train none")
parser.add_argument("--out", type=Path, default=Path("runs/headline"))
options = parser.parse_args()

head = options.head or Run(options.out, options.model, budget=options.budget).train().head
decoding = {"drafter.head": head, "tree.nodes": 16, "target.dtype": "float32", "eval.baselines": []}
decoding |= from_command_line(standard_slice(options.spec_bench))
measurements = {
    "Head alone, MT-Bench rows": ("alone", {"drafter.lookup": False, "eval.limit": MT_BENCH_ROWS}),
    "With lookup, whole slice": ("with-lookup", {}),
}
rows = []
for title, (folder, settings) in measurements.items():
    (entry,) = Run(options.out / folder, options.model, settings=decoding | settings).evaluate().results
    assert entry.identical_outputs == entry.prompts
    low, high = entry.acceptance_length_interval
    acceptance = f"{entry.acceptance_length:.2f} ({low:.2f}-{high:.2f})"
    looping = round(entry.looping_share * entry.prompts)
    rows.append([title, entry.prompts, acceptance, looping, entry.without_loops.acceptance_length])
print_table(["Drafter", "Questions", "Acceptance length", "Outputs that loop", "Without those"], rows)
