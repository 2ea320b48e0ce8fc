"""The `target.*` settings."""

from dataclasses import dataclass, field
from typing import Any

from draftsmith.errors import require_choice


@dataclass
class TargetConfig:
    name: str | None = None
    adapter: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    device_map: str | None = None
    runtime: str = "auto"
    trust_remote_code: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("target.dtype", self.dtype, ["auto", "float32", "bfloat16", "float16"])
        require_choice("target.runtime", self.runtime, ["auto", "compiled", "eager", "generic"])
