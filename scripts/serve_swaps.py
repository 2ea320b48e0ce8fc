"""Swap two heads back and forth by SIGHUP while clients ask, and count failed requests and changed texts."""

import argparse
import itertools
import json
import os
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from common import VALIDATION_PROMPTS, print_table
from servers import chat, serve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("heads", type=Path, nargs=2)
parser.add_argument("--swaps", type=int, default=20)
parser.add_argument("--clients", type=int, default=8)
parser.add_argument("--max-tokens", type=int, default=24)
options = parser.parse_args()

rows = [json.loads(line) for line in VALIDATION_PROMPTS.read_text().splitlines()]
prompts = sorted((row["prompt"] for row in rows), key=len)[: options.clients]
link = Path(tempfile.mkdtemp()) / "current"
link.symlink_to(options.heads[0].resolve())
done = threading.Event()

# Trees of a fixed size, so that the heads draft under this load too.
with serve(f"drafter.head={link}", "tree.nodes=3") as served, ThreadPoolExecutor(options.clients) as clients:

    def ask(client: int) -> str:
        """Every other client samples, and every fourth asks for JSON."""
        fields = {"temperature": 0.8 * (client % 2), "seed": client}
        form = {"type": "text" if client % 4 else "json_object"}
        return chat(served.http, prompts[client], options.max_tokens, response_format=form, **fields).text

    def keep_asking(client: int, expected: str) -> Counter[str]:
        outcomes = Counter[str]()
        while not done.is_set():
            try:
                outcomes["same" if ask(client) == expected else "changed"] += 1
            except (httpx.HTTPError, LookupError):  # A stream that ends in an error has no usage.
                outcomes["failed"] += 1
        return outcomes

    def swaps() -> float:
        return served.metric("draftsmith_head_swaps_total", outcome="swapped")

    texts = list(clients.map(ask, range(options.clients)))
    results = clients.map(keep_asking, range(options.clients), texts)
    for count, head in zip(range(1, options.swaps + 1), itertools.cycle(options.heads[::-1])):
        # Each head gets to write some tokens, and each swap finds answers under way.
        written = served.metric("draftsmith_generated_tokens_total") + 4 * options.clients
        while served.metric("draftsmith_generated_tokens_total") < written:
            time.sleep(0.1)
        link.unlink()
        link.symlink_to(head.resolve())
        os.kill(served.pid, signal.SIGHUP)
        while served.metric("draftsmith_head_swaps_total") < count:
            time.sleep(0.1)
    done.set()
    outcomes = sum(results, Counter())
    print_table(
        ["Swaps", "Requests", "Failed", "Changed"],
        [[int(swaps()), outcomes.total(), outcomes["failed"], outcomes["changed"]]],
    )
