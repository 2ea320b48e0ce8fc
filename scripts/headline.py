"""Train with no data set for a budget, then measure acceptance at 16 nodes on the standard slice, by real decoding.

`speed.py` measures speed and sameness.
"""

import argparse
from pathlib import Path

from common import SMALL, draftsmith, print_table

from draftsmith import load
from draftsmith.eval.config import EvalConfig
from draftsmith.eval.metrics import interval, loops
from draftsmith.eval.questions import prompt_tokens, read_questions
from draftsmith.files import append_line, read_lines
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource

MT_BENCH_ROWS = 20
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("spec_bench", type=Path, help="Spec-Bench's question.jsonl")
parser.add_argument("--model", default=SMALL)
parser.add_argument("--budget", default="15m")
parser.add_argument("--head", type=Path, help="measure this head, and train none")
parser.add_argument("--out", type=Path, default=Path("runs/headline"))
options = parser.parse_args()
checkpoint = ModelSource.find(TargetConfig(name=options.model))
options.out.mkdir(parents=True, exist_ok=True)


def decode(lookup: bool, limit: int | None) -> list[dict]:
    journal = options.out / f"slice-{'with-lookup' if lookup else 'alone'}.jsonl"
    decoder = load(options.model, options.head or options.out, lookup=lookup, nodes=16, dtype="float32")
    config = EvalConfig(path=str(options.spec_bench), stride=4, turns=1, limit=limit)
    for question in read_questions(config, checkpoint.chat, checkpoint.spec)[len(read_lines(journal)) :]:
        output = decoder.generate(prompt_tokens(checkpoint.chat, question, question.messages), config.max_new_tokens)
        append_line(journal, {"category": question.category, "tokens": output.tokens, "rounds": output.rounds})
    return read_lines(journal)


def acceptance(answers: list[dict]) -> str:
    decoded, rounds = [len(answer["tokens"]) - 1 for answer in answers], [answer["rounds"] for answer in answers]
    low, high = interval([decoded], [rounds])
    return f"{sum(decoded) / sum(rounds):.2f} ({low:.2f}-{high:.2f})"


if not options.head:
    words = [f"target.name={options.model}", f"budget={options.budget}", f"output_dir={options.out}"]
    print("train took {:.0f} s, with a peak memory of {:.2f} GB".format(*draftsmith("train", *words)), flush=True)
alone, whole, rows = decode(False, MT_BENCH_ROWS), decode(True, None), []
assert [answer["tokens"] for answer in alone] == [answer["tokens"] for answer in whole[:MT_BENCH_ROWS]]
for name, answers in (("Head alone, MT-Bench rows", alone), ("With lookup, whole slice", whole)):
    straight = [answer for answer in answers if not loops(answer["tokens"])]
    rows.append([name, len(answers), acceptance(answers), len(answers) - len(straight), acceptance(straight)])
print_table(["Drafter", "Questions", "Acceptance length", "Outputs that loop", "Without those"], rows)
