"""`data.features=stream` against `stored` and `online`, its memory at ten times the budget, and what a kill loses.

A finished run in `--out` is not made again, so the parts can be measured one at a time.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from common import SMALL, draftsmith, print_table
from trials import Answers, long_prompts, short_prompts

from draftsmith.data.store import Store
from draftsmith.files import read_json, read_lines, write_json
from draftsmith.heads.folder import load_head
from draftsmith.train.best_head import CHAIN
from draftsmith.train.checkpoints import Checkpoints

PARTS = ("memory", "online", "stored", "acceptance", "kill")
#: The length of the run that is killed, and how long after its first checkpoint.
KILLED_STEPS, KILL_SECONDS = 120, 25

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default=SMALL)
parser.add_argument("--seconds", type=int, default=150, help="the budget")
parser.add_argument("--buffer-tokens", type=int, default=32_768, help="small, so that the budget has several turns")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--out", type=Path, default=Path("runs/streaming"))
options = parser.parse_args()
STREAM = ["data.features=stream", f"data.buffer_tokens={options.buffer_tokens}"]
BUDGET = f"budget={options.seconds}s"


def command(name: str, *words: str) -> list[str]:
    usual = [f"target.name={options.model}", "train.evaluations=1", "train.proxy=null"]
    return ["train", *usual, f"output_dir={options.out / name}", *words]


def measured(name: str, *words: str) -> dict:
    folder, result = options.out / name, options.out / f"{name}.json"
    if not result.exists():
        _, peak = draftsmith(*command(name, *words))
        size = sum(shard.stat().st_size for shard in folder.glob("data/shard-*"))
        steps = read_lines(folder / "metrics.jsonl")[-1]["step"]
        write_json(result, Store(folder / "data").counts() | {"steps": steps, "megabytes": size / 1e6, "peak": peak})
    return read_json(result)


def stream() -> dict:
    return measured("stream", *STREAM, BUDGET)


def stored() -> dict:
    rows, steps = stream()["rows_read"], stream()["steps"]
    return measured("stored", "data.features=stored", f"data.rows={rows}", f"train.max_steps={steps}")


def kill() -> None:
    """The work that is lost is that since the last shard or checkpoint."""
    folder, words = options.out / "killed", command("killed", *STREAM, f"train.max_steps={KILLED_STEPS}")
    with subprocess.Popen([sys.executable, "-m", "draftsmith", *words]) as process:
        while not Checkpoints(folder / "checkpoints").exist() and process.poll() is None:
            time.sleep(1)
        time.sleep(KILL_SECONDS)
        if process.poll() is not None:
            sys.exit("The run ended before it was killed. Lower --buffer-tokens, or choose a larger --model.")
        process.kill()
    lost = time.time() - max(path.stat().st_mtime for path in [*folder.glob("data/shard-*"), *folder.glob("*/step-*")])
    step = read_lines(folder / "metrics.jsonl")[-1]["step"]
    draftsmith(*words)
    last = read_lines(folder / "metrics.jsonl")[-1]["step"]
    print(f"Killed after step {step}, {lost:.0f} seconds after it last saved. The same command went on to step {last}.")


runs = {}
if set(options.parts) != {"kill"}:
    runs["stream"] = stream()
if "memory" in options.parts:
    runs["stream, a tenth of the budget"] = measured("short", *STREAM, f"budget={options.seconds / 10}s")
if "online" in options.parts:
    runs["online, equal time"] = measured("online", "data.features=online", BUDGET)
if "stored" in options.parts:
    runs["stored, equal rows and steps"] = stored()
columns = {"supervised_tokens": "Supervised tokens", "steps": "Steps", "megabytes": "Shards, MB", "peak": "Peak GB"}
print_table(["Run", *columns.values()], [[name, *map(run.get, columns)] for name, run in runs.items()])
if "acceptance" in options.parts:
    stored()
    heads = [options.out / name / "head" for name in ("stream", "stored")]
    taps = set(load_head(heads[0]).taps)
    sets = [Answers(options.out, options.model, prompts, taps) for prompts in (short_prompts(), long_prompts())]
    rows = [[head.parent.name, *(f"{answers.acceptance(head, CHAIN):.3f}" for answers in sets)] for head in heads]
    print_table(["Run", "Chain of 3", "On long documents"], rows)
if "kill" in options.parts:
    kill()
