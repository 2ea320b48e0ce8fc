"""SGLang, with a checkpoint in the flat layout."""

import shlex
from pathlib import Path

from draftsmith.export.engines import families
from draftsmith.export.engines.base import Engine, write_checkpoint
from draftsmith.export.job import Job
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head


class SGLang(Engine):
    """A folder in SGLang's layout."""

    name = "sglang"

    def families(self, adapter: Adapter[Head]) -> families.Families:
        return families.SGLANG_UNROLLED if adapter.unrolls else families.SGLANG_BLOCKS

    def write(self, job: Job, dtype: str, folder: Path) -> None:
        write_checkpoint(job.adapter.sglang(job.read_matrices), dtype, folder)

    def serve_command(self, job: Job, model: str, export: Path) -> str:
        adapter = job.adapter
        words = ["python", "-m", "sglang.launch_server", "--model-path", model]
        # Left to itself, SGLang picks a precision for each of the two models, and casts nothing between them.
        # Its attention kernels want half precision.
        words += ["--dtype", "float16" if job.target.stored_dtype == "float16" else "bfloat16"]
        words += ["--speculative-algorithm", adapter.method_in(self.name).upper()]
        if not job.head.ships_with_target:
            words += ["--speculative-draft-model-path", str(export)]
        if adapter.unrolls:
            # A chain: one branch at each step. SGLang counts the root among the draft tokens.
            words += ["--speculative-num-steps", str(adapter.draft_tokens)]
            words += ["--speculative-eagle-topk", "1"]
            words += ["--speculative-num-draft-tokens", str(adapter.draft_tokens + 1)]
        return shlex.join(words)
