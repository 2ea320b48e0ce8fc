"""The `eval.*` settings."""

from dataclasses import dataclass, field
from typing import Any

from draftsmith.decode.config import check_nodes
from draftsmith.errors import UserError, require_at_least, require_choice


@dataclass
class EvalConfig:
    path: str | None = None
    split: str | None = None
    subset: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    limit: int | None = None
    stride: int = 1
    turns: int | None = None
    max_new_tokens: int = 128
    temperature: Any = 0.0  # a number, or a list of them
    top_k: int | None = None
    top_p: float | None = None
    drafters: list[str] = field(default_factory=list)
    nodes: list[Any] = field(default_factory=list)
    baselines: list[str] = field(default_factory=lambda: ["generate"])
    answers: bool = False
    min_speedup: float | None = None
    min_acceptance: float | None = None

    def __post_init__(self) -> None:
        require_at_least(1, {f"eval.{name}": getattr(self, name) for name in ("limit", "stride", "turns")})
        require_at_least(1, {"eval.max_new_tokens": self.max_new_tokens})
        if not self.temperatures or not all(isinstance(t, int | float) and t >= 0 for t in self.temperatures):
            raise UserError(f"eval.temperature must be a number from 0 up, or a list of them, not {self.temperature}.")
        for nodes in self.nodes:
            check_nodes("eval.nodes", nodes)
        for baseline in self.baselines:
            require_choice("eval.baselines", baseline, ["generate", "prompt_lookup", "assistant"])
        for name in (name for mix in self.drafters for name in mix.split("+")):
            require_choice("eval.drafters", name, ["head", "model", "lookup"])

    @property
    def temperatures(self) -> list[float]:
        return self.temperature if isinstance(self.temperature, list) else [self.temperature]
