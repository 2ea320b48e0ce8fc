"""Many mixed requests at once, a tenth of them wrong or abandoned. No good one may fail, and memory must stay flat."""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from common import VALIDATION_PROMPTS, print_table
from servers import serve

PROMPTS = [json.loads(line)["prompt"] for line in VALIDATION_PROMPTS.read_text().splitlines()]
SYSTEM = "You answer questions for the customers of a small shop. Be brief, be polite, and never guess. " * 4
SAMPLING = [
    {"temperature": 0},
    {"temperature": 0, "stop": [".", "\n"]},
    {"temperature": 0, "frequency_penalty": 1.0, "logit_bias": {"100": 5}},
    {"temperature": 0.8, "top_p": 0.9, "seed": 1},
    {"temperature": 1.0, "top_k": 20, "seed": 2, "n": 2},
]
MISTAKES = [
    {"max_tokens": 10**6},
    {"temperature": -1},
    {"logprobs": 500},
    {"logit_bias": {"99999999": 1}},
    {"messages": "text", "prompt": None},
    {"messages": [{"role": "user", "content": "word " * 20_000}], "prompt": None},
    {"messages": None, "prompt": "word " * 20_000},
    {"prompt": "word " * 400_000},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="a run folder with a head")
parser.add_argument("--requests", type=int, default=2000)
parser.add_argument("--concurrency", type=int, default=16)
parser.add_argument("--max-tokens", type=int, default=12)
parser.add_argument("--record-gb", type=float, default=0.2, help="small, so that old shards are removed on the way")
options = parser.parse_args()


def good_request(rng: random.Random) -> tuple[str, dict]:
    prompt = f"{rng.randrange(1000)}. {rng.choice(PROMPTS)}"[: rng.randrange(20, 80)]
    request = {"max_tokens": rng.randint(1, options.max_tokens), "stream": rng.random() < 0.5, **rng.choice(SAMPLING)}
    if rng.random() < 0.25:
        return "/v1/completions", request | {"prompt": prompt}
    system = [{"role": "system", "content": SYSTEM}] if rng.random() < 0.3 else []
    return "/v1/chat/completions", request | {"messages": [*system, {"role": "user", "content": prompt}]}


def answer(http: httpx.Client, route: str, request: dict) -> list[str]:
    """The text of each choice. Raises unless all came to their end."""
    response = http.post(route, json=request).raise_for_status()
    if request["stream"]:
        *events, last = [line.removeprefix("data: ") for line in response.iter_lines() if line]
        assert last == "[DONE]", last
    else:
        events = [response.text]
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    texts = [""] * request.get("n", 1)
    assert sum(choice["finish_reason"] in ("stop", "length") for choice in choices) == len(texts)
    for choice in choices:
        message = choice.get("message") or choice.get("delta") or {}
        texts[choice["index"]] += choice.get("text") or message.get("content") or ""
    return texts


def send(http: httpx.Client, number: int) -> str:
    """Returns what came of it."""
    rng = random.Random(number)
    route, request = good_request(rng)
    if number % 20 == 0:
        status = http.post(route, json=request | rng.choice(MISTAKES)).status_code
        return "wrong, refused" if status in (400, 413) else f"FAILED: wrong, status {status}"
    if number % 20 == 10:
        request |= {"max_tokens": 2000, "ignore_eos": True, "stop": None}
        patience = rng.uniform(0.01, 2)
        with (
            contextlib.suppress(httpx.TimeoutException),
            http.stream("POST", route, json=request, timeout=patience) as response,
        ):
            next(response.iter_bytes())
        return "abandoned"
    try:
        answers[number] = answer(http, route, request)
    except (httpx.HTTPError, AssertionError, LookupError) as error:
        return f"FAILED: {error!r}"
    return "good, answered"


answers: dict[int, list[str]] = {}
outcomes: Counter[str] = Counter()
rows = []
with tempfile.TemporaryDirectory() as recording:
    record = [f"serve.record={recording}", f"serve.record_gb={options.record_gb}"]
    with serve(f"output_dir={options.run}", *record) as served, ThreadPoolExecutor(options.concurrency) as clients:
        process = psutil.Process(served.pid)
        memory = []
        for done, outcome in enumerate(
            clients.map(lambda number: send(served.http, number), range(options.requests)), 1
        ):
            outcomes[outcome] += 1
            memory.append(process.memory_info().rss / 1e6)
            if done % (options.requests // 8) == 0:
                disk = sum(path.stat().st_size for path in Path(recording).glob("[!.]*")) / 1e6
                rows.append([done, round(sum(memory) / len(memory)), round(max(memory)), round(disk)])
                memory = []
        time.sleep(1)
        left = served.metric("draftsmith_running") + served.metric("draftsmith_waiting")
        again = random.Random(0).sample(sorted(answers), min(100, len(answers)))
        same = sum(answer(served.http, *good_request(random.Random(number))) == answers[number] for number in again)

print_table(["Requests", "Mean memory, MB", "Most memory, MB", "Recording, MB"], rows)
print(f"\n{dict(outcomes)}\n{left:.0f} sequences were left in the engine.")
print(f"Of {len(again)} good requests that were sent again alone, {same} got the same text.")
sys.exit(bool(left) or same < len(again) or any(outcome.startswith("FAILED") for outcome in outcomes))
