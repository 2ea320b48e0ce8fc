"""The `export.*` settings."""

from dataclasses import dataclass

from draftsmith.errors import require_choice

FORMATS = ("vllm", "sglang", "speculators", "gguf", "transformers")


@dataclass
class ExportConfig:
    """How a head is written for a serving engine."""

    format: str | None = None
    """What the export is for: `vllm`, `sglang`, `speculators`, `gguf` (llama.cpp) or `transformers`."""
    path: str | None = None
    """The folder to write. By default it is `output_dir` if that is empty, and else `output_dir/export/<format>`."""
    dtype: str = "float32"
    """The precision of the exported weights: `float32` or `bfloat16`."""
    push_to: str | None = None
    """A repository on the Hugging Face hub to upload the export to, such as `you/your-head`."""
    private: bool = True
    """Whether the repository is private, if `export.push_to` has to create it."""

    def __post_init__(self) -> None:
        if self.format is not None:
            require_choice("export.format", self.format, FORMATS)
        require_choice("export.dtype", self.dtype, ["float32", "bfloat16"])
