"""What the benchmarks share."""

import os
import subprocess
import sys
import time
from pathlib import Path

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VALIDATION_PROMPTS = Path(__file__).with_name("validation.jsonl")
MT_BENCH_ROWS = 20  # the first rows of the standard slice


def draftsmith(*words: object) -> tuple[float, float]:
    """Run a command in a process of its own. Returns its seconds and its peak memory in GB."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "draftsmith", *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.monotonic() - start, usage.ru_maxrss * unit / 1e9


def standard_slice(spec_bench: Path) -> list[str]:
    """Every fourth Spec-Bench question, first turn."""
    return [f"eval.path={spec_bench}", "eval.stride=4", "eval.turns=1", "eval.max_new_tokens=128"]


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        cells = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row]
        print(f"| {' | '.join(cells)} |")
