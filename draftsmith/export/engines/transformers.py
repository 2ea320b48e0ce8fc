"""transformers' own `generate`, with the head as its `assistant_model`."""

from pathlib import Path

from draftsmith.export.engines.base import Engine, write_checkpoint
from draftsmith.export.job import Job


class Transformers(Engine):
    """A folder that transformers drafts with."""

    name = "transformers"

    def write(self, job: Job, dtype: str, folder: Path) -> None:
        write_checkpoint(job.adapter.transformers(), dtype, folder)

    def serve_command(self, job: Job, model: str, export: Path) -> str:
        return (
            f"head = transformers.AutoModel.from_pretrained({str(export)!r}).to(model.device, model.dtype)\n"
            f'model.generate(**inputs, assistant_model=head, speculation_type="{job.adapter.method}")'
        )

    def model_note(self, model: str) -> str:
        return f"model is loaded from {model}"
