"""vLLM, with a checkpoint in the flat layout."""

import json
import shlex
from pathlib import Path

from draftsmith.export.engines import families
from draftsmith.export.engines.base import Engine, write_checkpoint
from draftsmith.export.job import Job
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head


class Vllm(Engine):
    """A folder in vLLM's own layout."""

    name = "vllm"

    def families(self, adapter: Adapter[Head]) -> families.Families:
        return families.VLLM

    def write(self, job: Job, dtype: str, folder: Path) -> None:
        write_checkpoint(job.adapter.vllm(job.read_matrices), dtype, folder)

    def serve_command(self, job: Job, model: str, export: Path) -> str:
        adapter = job.adapter
        # Without `method`, vLLM would guess it, partly from the path.
        method = adapter.method_in(self.name)
        speculation = {"method": method, "model": str(export), "num_speculative_tokens": adapter.draft_tokens}
        if job.head.ships_with_target:
            del speculation["model"]
        return shlex.join(["vllm", "serve", model, "--speculative-config", json.dumps(speculation)])
