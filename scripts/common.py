"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def draftsmith(*words: object) -> tuple[float, float]:
    """Run a command. Returns its seconds and its peak memory in GB."""
    start, process = time.monotonic(), subprocess.Popen([sys.executable, "-m", "draftsmith", *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    return time.monotonic() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def evaluate(folder: Path, *words: object) -> dict:
    """Evaluate into `folder`, unless that has been done."""
    if not (folder / "results.json").exists():
        draftsmith("eval", f"output_dir={folder}", *words)
    return json.loads((folder / "results.json").read_text())


def standard_slice(spec_bench: Path) -> list[str]:
    """Every fourth Spec-Bench question, first turn. Its first 20 are from MT-Bench."""
    return [f"eval.path={spec_bench}", "eval.stride=4", "eval.turns=1", "eval.max_new_tokens=128"]


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
