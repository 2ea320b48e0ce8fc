"""`serve.learn` from no head, on questions that come in bursts: its acceptance, its speed and its first tokens.

Each burst opens with one and the same request, whose first token is timed. Further words are the server's settings.
"""

import argparse
import itertools
import json
import statistics
import time
import uuid
from pathlib import Path

from common import SMALL, print_table
from matplotlib.figure import Figure
from servers import Load, Served, chat, serve

PROBE = "A shelf holds 24 books, and Ann takes a third of them. How many books are left on the shelf?"
#: The first and the last such share of the time are compared: five minutes of thirty.
ENDS = 1 / 6


def run_burst(served: Served, questions: list[str], max_tokens: int) -> dict:
    was_training = served.metric("draftsmith_training")
    probe = chat(served.http, PROBE, 1, store=False, cache_salt=uuid.uuid4().hex)
    is_training = served.metric("draftsmith_training")
    heads = served.metric("draftsmith_head_swaps_total")
    rounds = served.metric("vllm:spec_decode_num_drafts_total")
    load = Load()
    load.take_turn(served.http, questions, 1, max_tokens)
    return {
        "heads": heads,
        "training": is_training if was_training == is_training else None,
        "first_token": probe.first_token_seconds,
        "tokens": sum(answer.tokens for answer in load.answers),
        "decoded": sum(answer.tokens - 1 for answer in load.answers),
        "rounds": served.metric("vllm:spec_decode_num_drafts_total") - rounds,
        "seconds": load.seconds,
    }


def ratio(bursts: list[dict], above: str, below: str) -> float:
    return sum(burst[above] for burst in bursts) / sum(burst[below] for burst in bursts)


def report(bursts: list[dict], minutes: float) -> None:
    first = [burst for burst in bursts if burst["minute"] < ENDS * minutes]
    last = [burst for burst in bursts if burst["minute"] >= (1 - ENDS) * minutes]
    rows = []
    for name, part in (("first", first), ("last", last)):
        speed = ratio(part, "tokens", "seconds")
        gain = speed / ratio(first, "tokens", "seconds")
        rows.append([f"The {name} {ENDS * minutes:g} minutes", ratio(part, "decoded", "rounds"), speed, gain])
    print_table(["", "Acceptance length", "Tokens/s", "Gain"], rows)
    tokens = sum(burst["tokens"] for burst in bursts)
    print(f"{bursts[-1]['heads']:.0f} heads were swapped in, and {tokens:,} tokens served.")

    # A head reads the prompt too, so only requests that had one are compared.
    rows = []
    for name, training in (("Idle", 0), ("Training", 1)):
        if waits := [1000 * one["first_token"] for one in bursts if one["heads"] and one["training"] == training]:
            rows.append([name, len(waits), statistics.median(waits), max(waits)])
    print_table(["The server", "Requests", "First token, median ms", "Longest"], rows)


def plot(bursts: list[dict], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    swaps = [now["minute"] for before, now in itertools.pairwise(bursts) if now["heads"] > before["heads"]]
    for axes, title, keys in (
        (upper, "Acceptance length", ("decoded", "rounds")),
        (lower, "Tokens/s", ("tokens", "seconds")),
    ):
        values = [ratio([burst], *keys) for burst in bursts]
        axes.plot([burst["minute"] for burst in bursts], values, ".", label="A burst of requests")
        axes.vlines(swaps, 0, 1.1 * max(values), colors="grey", linestyles="dotted", label="A new head")
        axes.set(ylabel=title, ylim=(0, 1.1 * max(values)))
    lower.set_xlabel("Minutes")
    upper.legend(loc="lower right", ncols=2)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON Lines with `question`, such as GSM8K's training split")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--burst", type=int, default=8, help="questions, asked one after another")
    parser.add_argument("--pause", type=float, default=10, help="seconds between two bursts")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"), help="a new folder")
    options, words = parser.parse_known_args()

    options.out.mkdir(parents=True)
    questions = (json.loads(line)["question"] for line in options.questions.read_text().splitlines())
    learning = [f"serve.record={options.out / 'traffic'}", "serve.learn=true", f"output_dir={options.out}"]
    bursts = []
    with serve(f"target.name={options.model}", *learning, *words) as served:
        chat(served.http, "Count to ten.", 16, store=False)
        start = time.monotonic()
        while (minute := (time.monotonic() - start) / 60) < options.minutes:
            burst = run_burst(served, list(itertools.islice(questions, options.burst)), options.max_tokens)
            bursts.append({"minute": minute} | burst)
            (options.out / "bursts.json").write_text(json.dumps(bursts))
            time.sleep(options.pause)
    plot(bursts, options.out / "learning.png")
    report(bursts, options.minutes)
