"""Tokens a second of writing data and of training, on a random model. It downloads nothing.

Each function takes the name of a shape and a device.
"""

import argparse
import functools
import itertools
import random
import statistics
import string
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from common import print_table

from draftsmith import Run
from draftsmith.data.store import Store
from draftsmith.doctor.models import SHAPES, byte_tokenizer, random_model, usual_dtype
from draftsmith.spec.tuning import hardware
from draftsmith.target.devices import choose_device

PROMPTS = 20_000
PROMPT_LETTERS = (40, 200)
#: By device: the tokens of an answer, and the rows and steps that training is timed on.
SIZES = {"cuda": (512, 256, 160), "cpu": (64, 48, 8)}


@functools.cache
def model_of(shape: str, device: torch.device) -> Any:
    return random_model(SHAPES[shape], device, usual_dtype(device))


@contextmanager
def scratch_run(shape: str, device: torch.device, settings: dict[str, Any]) -> Iterator[Run]:
    answer_tokens, _, _ = SIZES.get(device.type, SIZES["cpu"])
    usual = {"data.max_new_tokens": answer_tokens, "train.evaluations": 1, "train.proxy": None}
    with tempfile.TemporaryDirectory() as scratch:
        rng = random.Random(0)
        prompts = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(*PROMPT_LETTERS))) for _ in range(PROMPTS))
        path = Path(scratch, "prompts.jsonl")
        path.write_text("".join(f'{{"prompt": "{prompt}"}}\n' for prompt in prompts))
        settings = usual | {"data.path": path} | settings
        yield Run(Path(scratch, "run"), model_of(shape, device), settings=settings, tokenizer=byte_tokenizer())


def writing_rate(shape: str, device: torch.device, seconds: float = 25) -> float:
    """Supervised tokens a second, with their features."""
    with scratch_run(shape, device, {"data.features": "stored", "data.share": 0.5, "budget": f"{2 * seconds}s"}) as run:
        data = run.make_data()
    return data.supervised_tokens / data.seconds


def training_rate(shape: str, device: torch.device, compiled: bool = True) -> float:
    """Supervised tokens a second from a replay buffer, with three unrolled steps and the head for plenty of data."""
    answer_tokens, rows, steps = SIZES.get(device.type, SIZES["cpu"])
    settings = {
        "data": {"features": "stream", "rows": rows, "buffer_tokens": 2 * rows * (answer_tokens + PROMPT_LETTERS[1])},
        "train": {"max_steps": steps, "compile": compiled, "freeze_output": False, "fitted_start": False},
        "head": {"vocab_size": 32_000, "shape": None},
    }
    lines: list[dict[str, Any]] = []
    with scratch_run(shape, device, settings) as run:
        run.train(on_step=lambda line: lines.append(line | {"read": time.monotonic()}))
        tokens = sum(entry.supervised_tokens for entry in Store(run.folder / "data").split()[0])
    # An accelerator's lines come several at once, and the last of them has only just been computed.
    # The first steps compile, and the last one is followed by an evaluation.
    timely = [
        line
        for line, following in itertools.pairwise(lines)
        if following["read"] - line["read"] > (following["seconds"] - line["seconds"]) / 2 > 0
    ]
    first, last = timely[len(timely) // 4], timely[-1]
    return (last["epoch"] - first["epoch"]) * tokens / (last["read"] - first["read"])


def busy_share(shape: str, device: torch.device, seconds: float = 600) -> float:
    """The part of a streaming run of this budget in which the GPU runs a kernel, as nvidia-smi samples it."""
    card = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    command = ["nvidia-smi", card, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=250"]
    settings = {"data.features": "stream", "budget": f"{seconds}s"}
    with scratch_run(shape, device, settings) as run, tempfile.TemporaryFile("w+") as samples:
        with subprocess.Popen(command, stdout=samples) as sampler:
            try:
                run.train()
            finally:
                sampler.terminate()
        samples.seek(0)
        return statistics.mean(map(float, samples.read().split())) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--seconds", type=int, default=25, help="of generation")
    parser.add_argument("--uncompiled", action="store_true", help="train without the minute of compiling")
    parser.add_argument("--busy", type=int, metavar="SECONDS", help="also watch the GPU through a run this long")
    options = parser.parse_args()
    device = choose_device("auto")
    if options.busy and device.type != "cuda":
        parser.error("--busy needs a CUDA device.")
    rows: list[list[object]] = [["Generated tokens/s", round(writing_rate(options.shape, device, options.seconds))]]
    print(*rows[0], flush=True)
    rows.append(["Trained tokens/s", round(training_rate(options.shape, device, not options.uncompiled))])
    if options.busy:
        rows.append(["Share of a run with the GPU busy", f"{busy_share(options.shape, device, options.busy):.0%}"])
    print(f"{hardware(device)}, a random {options.shape} shape in {usual_dtype(device)}.")
    print_table(["Measure", "Figure"], rows)


if __name__ == "__main__":
    main()
