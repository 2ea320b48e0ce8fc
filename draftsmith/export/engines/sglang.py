"""SGLang, with a checkpoint in the flat layout."""

import shlex
from pathlib import Path

from draftsmith.export.engines.base import Engine, write_checkpoint
from draftsmith.export.job import Job
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head


class SGLang(Engine):
    name = "sglang"

    def write(self, job: Job, folder: Path) -> None:
        write_checkpoint(job.adapter.sglang(job.read_matrices), job.dtype, folder)

    def serve_command(self, adapter: Adapter[Head], model: str, export: Path) -> str:
        words = ["python", "-m", "sglang.launch_server", "--model-path", model]
        words += ["--speculative-algorithm", adapter.method.upper()]
        words += ["--speculative-draft-model-path", str(export)]
        if adapter.unrolls:
            # A chain: one branch at each step. SGLang counts the root among the draft tokens.
            words += ["--speculative-num-steps", str(adapter.draft_tokens)]
            words += ["--speculative-eagle-topk", "1"]
            words += ["--speculative-num-draft-tokens", str(adapter.draft_tokens + 1)]
        return shlex.join(words)
