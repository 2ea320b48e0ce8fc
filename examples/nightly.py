"""A job for each night or week: adapt the live head to recent prompts, and deploy it only if it is faster.

python examples/nightly.py lora-w2 traffic held-out.jsonl runs/w2 --live live --server 1234
"""

import argparse
import os
import signal
from pathlib import Path
from typing import Any

import draftsmith

LEAST_GAIN = 1.02


def nightly(model: str, prompts: Path, held_out: Path, folder: Path, live: Path, settings: dict[str, Any]) -> bool:
    """Returns whether the link `live` now points to the new run. If there is no such link yet, it is made."""
    settings = {"data.path": prompts, "eval.path": held_out, "eval.baselines": []} | settings
    if live.exists():
        deployed = live.resolve()
        settings |= {"train.init_from": deployed, "eval.compare": [deployed], "eval.min_gain": LEAST_GAIN}
    run = draftsmith.Run(folder, target=model, settings=settings)
    run.train()
    run.tune()
    results = run.evaluate()
    print(results.verdict, *results.shortfalls, sep="\n")
    if results.shortfalls:
        return False

    # A rename, so that the server never finds the link missing.
    link = live.with_name(f"{live.name}.new")
    link.unlink(missing_ok=True)
    link.symlink_to(run.folder)
    link.replace(live)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder, of a model or of an adapter")
    parser.add_argument("prompts", type=Path, help="a server's recording, or any other data.path")
    parser.add_argument("held_out", type=Path, help="other prompts, on which the two heads are compared")
    parser.add_argument("folder", type=Path, help="a new folder for this run")
    parser.add_argument("--live", type=Path, default=Path("live"), help="the link that the server has as drafter.head")
    parser.add_argument("--server", type=int, help="its process id, to have it swap the new head in")
    parser.add_argument("--export", help="also export the new head, such as for vllm")
    parser.add_argument("--budget", default="10m")
    options = parser.parse_args()

    places = (options.prompts, options.held_out, options.folder, options.live)
    if not nightly(options.model, *places, {"budget": options.budget}):
        parser.exit(message="The live head stays.\n")
    if options.server:
        os.kill(options.server, signal.SIGHUP)
    if options.export:
        print(draftsmith.Run(options.folder).export(options.export))
