"""Damage small data files at random. Reading and rendering each must give rows or a `UserError`, and quickly."""

import argparse
import csv
import gzip
import io
import json
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

from common import SMALL

from draftsmith import UserError
from draftsmith.data.config import DataConfig, Source
from draftsmith.data.prepare import Preparer
from draftsmith.data.readers.formats import Conversation, Dropped, to_conversation
from draftsmith.data.readers.records import read_records
from draftsmith.data.report import DataReport
from draftsmith.target.config import TargetConfig
from draftsmith.target.info import TargetInfo
from draftsmith.target.source import ModelSource

HANG_SECONDS = 5
ASK = {"role": "user", "content": "When is the last ferry?"}
SAY = {"role": "assistant", "content": "At nine.", "reasoning_content": "Look it up."}
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
ROWS = [
    {"messages": [{"role": "system", "content": "Be brief."}, ASK, SAY], "documents": ["A timetable."]},
    {"messages": [ASK, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "9"}], "tools": [TOOL]},
    {"body": {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "chat_template_kwargs": {}}},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "function_call", "value": json.dumps(CALL)}]},
    {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Hello"]], "system": "Be brief."},
    {"prompt": [ASK], "chosen": [SAY], "functions": [TOOL["function"]]},
    {"turns": ["One", "Two"], "category": "talk", "question_id": 1},
    {"text": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>"},
]
ODD_VALUES = [
    None,
    True,
    0,
    -1.5,
    float("nan"),
    "",
    " ",
    "[",
    "{}",
    '[{"role":',
    "\ud800",
    "<think>",
    [],
    {},
    [[]],
    [1],
]
ODD_BYTES = [b"\0", b"\xff\xfe", b"\xef\xbb\xbf", b"\r", b"\n", b'"', b"\\", b",", b";", b"[" * 2000, b"9" * 5000, b"}"]


def parts_of(value: Any) -> list[Any]:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [value, *(part for child in children for part in parts_of(child))]


ALL_PARTS = parts_of(ROWS)[1:]
ALL_KEYS = [key for part in ALL_PARTS if isinstance(part, dict) for key in part]


def mutated(value: Any, rng: random.Random) -> Any:
    if rng.random() < 0.06:
        return rng.choice(rng.choice([ODD_VALUES, ALL_PARTS, [json.dumps(value), [value]]]))
    if isinstance(value, dict):
        return {rng.choice(ALL_KEYS) if rng.random() < 0.05 else key: mutated(value[key], rng) for key in value}
    if isinstance(value, list):
        return [mutated(item, rng) for item in value for _ in range(rng.choice([1] * 8 + [0, 2]))]
    return value


def as_table(rows: list[Any], delimiter: str) -> str:
    records = [row for row in rows if isinstance(row, dict)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in records for key in row)), delimiter=delimiter)
    writer.writeheader()
    for row in records:
        writer.writerow({key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()})
    return text.getvalue()


def damaged(content: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.choice([0, 0, 1, 4])):
        start = rng.randint(0, len(content))
        end = start + rng.choice([0, 1, 20, len(content)])
        content = content[:start] + rng.choice([b"", rng.randbytes(2), rng.choice(ODD_BYTES)]) + content[end:]
    return content


def write_case(folder: Path, rng: random.Random) -> Path:
    rows = [mutated(row, rng) for row in rng.choices(ROWS, k=rng.randint(1, 3))]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    texts = {"jsonl": lines, "txt": lines, "json": json.dumps(rows, indent=rng.choice([None, 1]))}
    ending, text = rng.choice([*texts.items(), ("csv", as_table(rows, ",")), ("tsv", as_table(rows, "\t"))])
    content = damaged(text.encode(rng.choice(["utf-8"] * 4 + ["utf-16"]), "surrogatepass"), rng)
    if rng.random() < 0.1:
        ending, content = f"{ending}.gz", damaged(gzip.compress(content, mtime=0), rng)
    path = folder / f"rows.{ending}"
    path.write_bytes(content)
    return path


def read(path: Path, preparer: Preparer) -> str:
    try:
        for where, record, _ in read_records(Source(str(path))):
            row = to_conversation(where, record, {})
            if isinstance(row, Conversation):
                list(preparer.prompts(row, DataReport()))
                preparer.documents(row, 0, DataReport())
    except UserError:
        return "refused"
    except Dropped:
        return "dropped a row"
    return "read"


def hang(*_: object) -> None:
    raise KeyboardInterrupt(f"no end after {HANG_SECONDS} seconds")  # which no reader catches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    target = TargetInfo.read(ModelSource.find(TargetConfig(SMALL, device="cpu", dtype="float32")))
    preparer = Preparer(target, DataConfig().sized_for("cpu", 512))
    signal.signal(signal.SIGALRM, hang)
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as scratch:
        while time.monotonic() < deadline:
            seed = options.first_seed + outcomes.total()
            signal.alarm(HANG_SECONDS)
            try:
                outcome = read(write_case(Path(scratch), random.Random(seed)), preparer)
            except (Exception, KeyboardInterrupt) as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                outcome = f"FAILED with {type(error).__name__} in {place.name}"
                if outcome not in outcomes:
                    print(f"Seed {seed}:\n{traceback.format_exc(limit=-5)}")
            outcomes[outcome] += 1
    signal.alarm(0)
    print(f"{outcomes.total():,} files: {dict(outcomes)}")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes))
