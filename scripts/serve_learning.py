"""What a head gains from recorded traffic of one kind, on later traffic of that kind.

Name some of the stages `record`, `train`, `acceptance` and `speed` to run only those.
"""

import argparse
import json
from pathlib import Path

from common import print_table
from servers import Load, chat, serve

from draftsmith import Run

RECORDING_CLIENTS = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", type=Path, help="JSON Lines with `question`, such as GSM8K's training split")
parser.add_argument("head", type=Path)
parser.add_argument("stages", nargs="*", default=["record", "train", "acceptance", "speed"])
parser.add_argument("--recorded", type=int, default=400, help="the first questions are the recorded traffic")
parser.add_argument("--later", type=int, default=48, help="the last questions are the later traffic")
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--max-tokens", type=int, default=128)
parser.add_argument("--out", type=Path, default=Path("runs/learning"))
options = parser.parse_args()

questions = [json.loads(line)["question"] for line in options.questions.read_text().splitlines()]
later = questions[options.recorded :][-options.later :]
recording = options.out / "traffic"
heads = {"Before": options.head, "After": options.out / "tuned/head"}

if "record" in options.stages and not recording.exists():
    with serve(f"drafter.head={options.head}", f"serve.record={recording}") as served:
        Load().take_turn(served.http, questions[: options.recorded], RECORDING_CLIENTS, options.max_tokens)

if "train" in options.stages:
    settings = {"data.store": recording, "train.init_from": options.head, "train.max_steps": options.steps}
    Run(options.out / "tuned", settings=settings).train()

if "acceptance" in options.stages:
    rows = []
    for name, head in heads.items():
        with serve(f"drafter.head={head}", "drafter.lookup=false", "tree.nodes=16") as served:
            Load().take_turn(served.http, later, 4, options.max_tokens)
            rows.append([name, served.metric("draftsmith_acceptance_length")])
    print_table(["Head", "Acceptance, alone, 16 nodes"], rows)

if "speed" in options.stages:
    with serve(f"drafter.head={heads['Before']}") as before, serve(f"drafter.head={heads['After']}") as after:
        servers = {"Before": before, "After": after}
        loads = {name: Load() for name in servers}
        for served in servers.values():
            chat(served.http, "Count to ten.", 16)
        for turn, question in enumerate(later):
            for name in reversed(servers) if turn % 2 else servers:
                loads[name].take_turn(servers[name].http, [question], 1, options.max_tokens)
        rows = [
            [name, servers[name].metric("draftsmith_acceptance_length"), load.speed, load.speed / loads["Before"].speed]
            for name, load in loads.items()
        ]
    print_table(["Head", "Acceptance, as served", "Tokens/s", "Gain"], rows)
