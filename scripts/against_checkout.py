"""Compare this code with another checkout: the speed of decoding and of making data, and the weights of training.

Each version runs in a process of its own, through the public interface alone, and the two take turns.

    git worktree add ../released 910e6d2
    python scripts/against_checkout.py ../released runs/demo/head
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DECODERS = {
    "Decoding, plain": {},
    "Decoding, head and lookup, 4 nodes": {"lookup": True, "nodes": 4},
    "Decoding, head and lookup, 16 nodes": {"lookup": True, "nodes": 16},
}


def serve(model: str, head: str) -> None:
    """The worker: answers each job on standard input with its seconds and what it made."""
    import draftsmith
    from draftsmith.cli.main import main

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # commands print too
    decoders = {
        name: draftsmith.load(model, head if options else None, **options) for name, options in DECODERS.items()
    }
    for job in map(json.loads, sys.stdin):
        if "words" in job:
            assert main([*job["words"], f"target.name={model}"]) == 0
            reply = {}
        else:
            decoder = decoders[job["decoder"]]
            decoder.reset()
            start = time.perf_counter()
            output = decoder.generate(job["prompt"], job["tokens"])
            reply = {"seconds": time.perf_counter() - start, "made": [output.tokens, output.rounds]}
        print(json.dumps(reply), file=replies, flush=True)


class Worker:
    """One checkout's process."""

    def __init__(self, checkout: Path, model: str, head: Path, scratch: Path) -> None:
        self.scratch = scratch
        command = [sys.executable, __file__, "--serve", str(checkout), str(head), "--model", model]
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

    def ask(self, **job: object) -> dict:
        print(json.dumps(job), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def make_data(self, seed: int, rows: int) -> dict:
        from draftsmith.data.store import Store

        folder = self.scratch / f"data-{seed}"
        self.ask(words=["data", f"seed={seed}", f"data.rows={rows}", "data.max_new_tokens=48", f"output_dir={folder}"])
        store = Store(folder / "data")
        return {"seconds": store.seconds, "made": [store.read(entry).tokens for entry in store.entries]}

    def train(self, store: Path, steps: int) -> bytes:
        folder = self.scratch / "trained"
        self.ask(words=["train", f"data.store={store}", f"train.max_steps={steps}", f"output_dir={folder}"])
        return (folder / f"checkpoints/step-{steps:09d}/tensors.safetensors").read_bytes()


def compare(title: str, workers: list[Worker], jobs: list, run) -> list[object]:
    """The first job warms up. Who goes first alternates."""
    from draftsmith.eval.metrics import interval

    replies = {worker: [] for worker in workers}
    for number, job in enumerate(jobs):
        for worker in workers if number % 2 else reversed(workers):
            replies[worker].append(run(worker, job))
    ours, theirs = ([reply["seconds"] for reply in replies[worker][1:]] for worker in workers)
    same = sum(a["made"] == b["made"] for a, b in zip(*replies.values(), strict=True))
    low, high = interval([theirs], [ours])
    return [title, f"{sum(theirs) / sum(ours):.3f}x ({low:.3f}-{high:.3f})", f"{same} of {len(jobs)}"]


def race(options: argparse.Namespace, scratch: Path) -> None:
    from common import VALIDATION_PROMPTS, print_table

    checkouts = {"ours": Path(__file__).parents[1], "theirs": options.checkout}
    workers = [Worker(path, options.model, options.head, scratch / name) for name, path in checkouts.items()]
    prompts = [json.loads(line)["prompt"] for line in VALIDATION_PROMPTS.read_text().splitlines()][: options.prompts]
    for worker in workers:
        worker.ask(decoder="Decoding, plain", prompt="Hello", tokens=1)  # it has loaded
    rows = []
    for name in DECODERS:
        jobs = [{"decoder": name, "prompt": prompt, "tokens": 48} for prompt in prompts]
        rows.append(compare(name, workers, jobs, lambda worker, job: worker.ask(**job)))
    seeds = list(range(options.stores))
    rows.append(compare("Making data", workers, seeds, lambda worker, seed: worker.make_data(seed, rows=24)))
    store = options.head.parent / "data"
    ours, theirs = (worker.train(store, options.steps) for worker in workers)
    for worker in workers:
        worker.process.communicate()
    print_table(["Work", "Our speed over theirs", "The same tokens and rounds"], rows)
    print(f"After {options.steps} steps, weights and optimizer state are {'equal' if ours == theirs else 'NOT equal'}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="the other version")
    parser.add_argument("head", type=Path, help="a head that both can open, with its run's data beside it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--stores", type=int, default=9)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.prompts, arguments.stores) < 3:
        parser.error("--prompts and --stores must be at least 3: one warms up, and an interval needs two")
    if arguments.serve:
        serve(arguments.model, str(arguments.head))
    else:
        with tempfile.TemporaryDirectory() as folder:
            race(arguments, Path(folder))
