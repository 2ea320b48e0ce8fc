"""What adapting a head to a domain buys: LoRA and a full warm start, on questions that neither trains on."""

import argparse
from pathlib import Path

from common import draftsmith, evaluate, print_table

from draftsmith.files import read_json, write_text

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", type=Path, help="JSON Lines, such as GSM8K's training split")
parser.add_argument("head", type=Path)
parser.add_argument("--budget", default="3m")
parser.add_argument("--held-out", type=int, default=20)
parser.add_argument("--out", type=Path, default=Path("runs/adapt"))
options = parser.parse_args()

lines, out = options.questions.read_text().splitlines(keepends=True), options.out
write_text(out / "train.jsonl", "".join(lines[: -options.held_out]))
write_text(out / "held-out.jsonl", "".join(lines[-options.held_out :]))
model = read_json(options.head / "config.json")["target"]["name"]
common = [f"target.name={model}", f"data.path={out / 'train.jsonl'}", f"train.init_from={options.head}"]
draftsmith("train", *common, "train.lora_rank=16", f"budget={options.budget}", f"output_dir={out / 'lora'}")
seconds = read_json(out / "lora/head/config.json")["training"]["seconds"]
draftsmith("train", *common, f"data.store={out / 'lora/data'}", f"budget={seconds}s", f"output_dir={out / 'full'}")
words, rows = [f"eval.path={out / 'held-out.jsonl'}", "drafter.lookup=false", "tree.nodes=16", "eval.baselines=[]"], []
for name, head in (("before", options.head), ("lora", out / "lora/head"), ("full", out / "full/head")):
    (entry,) = evaluate(out / name, f"drafter.head={head}", *words)["results"]
    rows.append([name, entry["acceptance_length"], "{:.2f}-{:.2f}".format(*entry["acceptance_length_interval"])])
print_table(["Head", "Acceptance, alone, 16 nodes", "95% interval"], rows)
