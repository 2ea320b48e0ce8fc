"""The `export.*` settings."""

from dataclasses import dataclass

from draftsmith.errors import require_choice

FORMATS = ("vllm", "sglang", "speculators", "gguf", "transformers")


@dataclass
class ExportConfig:
    format: str | None = None
    path: str | None = None
    dtype: str = "float32"
    push_to: str | None = None
    private: bool = True

    def __post_init__(self) -> None:
        if self.format is not None:
            require_choice("export.format", self.format, FORMATS)
        require_choice("export.dtype", self.dtype, ["float32", "bfloat16"])
