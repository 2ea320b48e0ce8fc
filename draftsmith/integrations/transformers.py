"""transformers' own `generate`, with the head as its `assistant_model`."""

from pathlib import Path

from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.integrations.base import Integration
from draftsmith.integrations.target import ExportTarget


class TransformersAssistant(Integration):
    format = "transformers"
    engine = "transformers"
    checked_version = "transformers 5.27.1"

    def serve_command(self, adapter: Adapter[Head], target: ExportTarget, model: str, export: Path) -> str:
        return (
            f"head = transformers.AutoModel.from_pretrained({str(export)!r}).to(model.device, model.dtype)\n"
            f'model.generate(**inputs, assistant_model=head, speculation_type="{adapter.method}")'
        )

    def model_argument(self, model: str) -> tuple[str, str | None]:
        return model, f"model is loaded from {model}"
