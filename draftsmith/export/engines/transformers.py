"""transformers' own `generate`, with the head as its `assistant_model`."""

from pathlib import Path

from draftsmith.export.engines.base import Engine, write_checkpoint
from draftsmith.export.job import Job
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head


class Transformers(Engine):
    name = "transformers"

    def write(self, job: Job, folder: Path) -> None:
        write_checkpoint(job.adapter.transformers(), job.dtype, folder)

    def serve_command(self, adapter: Adapter[Head], model: str, export: Path) -> str:
        return (
            f"head = transformers.AutoModel.from_pretrained({str(export)!r}).to(model.device, model.dtype)\n"
            f'model.generate(**inputs, assistant_model=head, speculation_type="{adapter.method}")'
        )
