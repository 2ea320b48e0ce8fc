"""SGLang's variant of the flat layout."""

import shlex
from pathlib import Path

import torch

from draftsmith.export.common import Job, write_checkpoint
from draftsmith.export.vllm import flat_layout


def write(job: Job, folder: Path) -> None:
    config, tensors = flat_layout(job)
    if job.method == "eagle":
        config["architectures"] = ["LlamaForCausalLMEagle"]
        # SGLang always has this bias, and would keep its random start.
        tensors.setdefault("fc.bias", torch.zeros(job.head.target.hidden_size))
    write_checkpoint(job, folder, config, tensors)


def serve_command(job: Job) -> str:
    words = ["python", "-m", "sglang.launch_server", "--model-path", job.model]
    words += ["--speculative-algorithm", job.method.upper(), "--speculative-draft-model-path", str(job.folder)]
    if job.method.startswith("eagle"):
        words += ["--speculative-num-steps", str(job.draft_tokens), "--speculative-eagle-topk", "1"]
        words += ["--speculative-num-draft-tokens", str(job.draft_tokens + 1)]
    return shlex.join(words)
