"""What adapting a head to a domain buys: LoRA and a full warm start, on questions that neither trains on."""

import argparse
from pathlib import Path

from common import evaluate, print_table

from draftsmith import Run
from draftsmith.files import read_json, write_text

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", type=Path, help="JSON Lines, such as GSM8K's training split")
parser.add_argument("head", type=Path)
parser.add_argument("--budget", default="3m")
parser.add_argument("--held-out", type=int, default=20)
parser.add_argument("--out", type=Path, default=Path("runs/adapt"))
options = parser.parse_args()

out = options.out
lines = options.questions.read_text().splitlines(keepends=True)
write_text(out / "train.jsonl", "".join(lines[: -options.held_out]))
write_text(out / "held-out.jsonl", "".join(lines[-options.held_out :]))

warm_start = {"data.path": out / "train.jsonl", "train.init_from": options.head}
lora = Run(out / "lora", budget=options.budget, settings=warm_start | {"train.lora_rank": 16}).train()
# All weights train on the same rows, for as long as the adapters did.
seconds = read_json(lora.head / "config.json")["training"]["seconds"]
full = Run(out / "full", budget=f"{seconds}s", settings=warm_start | {"data.store": out / "lora/data"}).train()

words = [f"eval.path={out / 'held-out.jsonl'}", "drafter.lookup=false", "tree.nodes=16", "eval.baselines=[]"]
rows = []
for name, head in (("before", options.head), ("lora", lora.head), ("full", full.head)):
    (entry,) = evaluate(out / name, f"drafter.head={head}", *words).results
    rows.append([name, entry.acceptance_length, "{:.2f}-{:.2f}".format(*entry.acceptance_length_interval)])
print_table(["Head", "Acceptance, alone, 16 nodes", "95% interval"], rows)
