"""Train with no data set, then measure acceptance, speed, sameness and memory on the standard slice."""

import argparse
from pathlib import Path

from common import SMALL, draftsmith, evaluate, print_table, standard_slice

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
parser.add_argument("--model", default=SMALL)
parser.add_argument("--budget", default="15m")
parser.add_argument("--out", type=Path, default=Path("runs/headline"))
options = parser.parse_args()

if not (options.out / "results.json").exists():
    words = [f"target.name={options.model}", f"budget={options.budget}", f"output_dir={options.out}"]
    print("run took {:.0f} s, with a peak memory of {:.2f} GB".format(*draftsmith("run", *words)), flush=True)
words = [f"drafter.head={options.out / 'head'}", "target.dtype=float32", *standard_slice(options.spec_bench)]
alone = evaluate(
    options.out / "alone", *words, "eval.limit=20", "drafter.lookup=false", "tree.nodes=16", "eval.baselines=[]"
)
whole = evaluate(options.out / "slice", *words, "eval.nodes=[16,auto]")
print_table(
    [
        "Decoder",
        "Prompts",
        "Acceptance",
        "Without loops",
        "Tokens/s",
        "Over plain",
        "Over generate",
        "Equal to generate",
    ],
    [
        [entry["name"], entry["prompts"], entry["acceptance_length"], entry["without_loops"]["acceptance_length"]]
        + [
            entry.get(key, "-")
            for key in ("tokens_per_second", "speedup", "speedup_over_generate", "identical_to_generate")
        ]
        for entry in alone["results"] + whole["results"] + whole["baselines"]
    ],
)
