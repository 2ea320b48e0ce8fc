"""Drive llama.cpp's `llama-speculative-simple`, and read its log."""

import re
import subprocess
import tempfile
from pathlib import Path

import torch


def head_options(file: Path, method: str, count: int) -> list[str]:
    return [
        "-md",
        str(file),
        "--spec-type",
        f"draft-{method}",
        "--spec-draft-n-max",
        str(count),
        "--spec-draft-p-min",
        "0",
    ]


def run(program: Path, target: Path, text: str, new_tokens: int, options: list[str]) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as prompt:
        prompt.write(text.replace("\\", "\\\\") + "\n")  # llama.cpp reads escapes, and drops a last newline
        prompt.flush()
        command = [program, "-m", target, "-f", prompt.name, "-n", new_tokens, "--temp", 0, "-c", 2048]
        command += ["-t", torch.get_num_threads(), *options]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise SystemExit(f"llama.cpp failed:\n{done.stderr[-2000:]}")
    return done.stderr


def trace(log: str, prompt: list[int]) -> dict:
    """The tokens and drafts of a run with `-v`."""
    if int(re.search(r"encoded +(\d+) tokens", log)[1]) != len(prompt):
        raise SystemExit("llama.cpp tokenised the prompt differently. Check that TARGET.gguf is of the head's target.")
    tokens, drafts, draft = list(prompt), [], []
    pattern = (
        r"draft candidate +0, pos +\d+: +(\d+)|accepted (\d+)/\d+ draft tokens, the last target token is: \((\d+)\)"
    )
    for drafted, accepted, last in re.findall(pattern, log):
        if drafted:
            draft.append(int(drafted))
        else:
            drafts.append((len(tokens), draft))
            tokens, draft = [*tokens, *draft[: int(accepted)], int(last)], []
    return {"tokens": tokens, "drafts": drafts}


def speed(log: str) -> tuple[int, float]:
    """Tokens decoded, and seconds."""
    tokens, seconds = re.search(r"decoded +(\d+) tokens in +([\d.]+) seconds", log).groups()
    return int(tokens), float(seconds)
