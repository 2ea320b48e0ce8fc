"""All that a GPU machine can prove, in under eight minutes and with no network.

The most informative part comes first. Each runs in a process of its own and has its own time, so one that fails or
hangs costs only itself.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from common import print_table

ROOT = Path(__file__).resolve().parent.parent
GPU_TESTS = ("tests/ops/test_triton.py", "tests/ops/test_cuda.py")


def parts(shape: str) -> dict[str, tuple[int, list[str]]]:
    """For each part, the seconds that it may take, and the arguments of Python. The seconds add up to 470."""
    if shape == "tiny":
        decoding = "--contexts 40 --nodes 1 8 --answers 1 --answer-tokens 12"
        throughput = "--seconds 1"
    else:
        decoding = "--contexts 256 2048 16000 --nodes 1 32 --answers 8 --quantizations fp8 int8 int4"
        throughput = "--seconds 25"
    return {
        "decoding": (150, ["scripts/pass_cost.py", "--shape", shape, *decoding.split()]),
        "throughput": (130, ["scripts/throughput.py", "--shape", shape, *throughput.split()]),
        "doctor": (60, ["-m", "draftsmith", "doctor"]),
        "pipeline": (50, ["scripts/toy_pipeline.py"]),
        "tests": (80, ["-m", "pytest", "-q", "-k", "not compile_for", *GPU_TESTS]),
    }


def run_part(name: str, limit: int, arguments: list[str], logs: Path) -> str:
    log = logs / f"{name}.log"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        try:
            command = [sys.executable, *arguments]
            ran = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=limit)
            outcome = "FAILED" if ran.returncode else "ran"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
    print(f"## {name}\n{log.read_text()}", flush=True)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="8b", help="of the random model; a card under 80 GB takes 1b")
    parser.add_argument("--only", nargs="+", choices=parts(""), help="these parts, each with four times its time")
    parser.add_argument("--logs", type=Path, default=Path("runs/gpu-check"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        if options.shape == "8b":
            parser.error("There is no CUDA device. To try the script on a CPU, add --shape tiny.")
        print("There is no CUDA device: its tests are skipped, and all figures are the CPU's.")
    options.logs.mkdir(parents=True, exist_ok=True)

    rows = []
    for name, (limit, arguments) in parts(options.shape).items():
        if not options.only or name in options.only:
            start = time.monotonic()
            outcome = run_part(name, 4 * limit if options.only else limit, arguments, options.logs)
            rows.append([name, outcome, round(time.monotonic() - start)])
    print_table(["Part", "Outcome", "Seconds"], rows)
    sys.exit(any(outcome != "ran" for _, outcome, _ in rows))


if __name__ == "__main__":
    main()
