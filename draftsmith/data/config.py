"""The `data.*` settings."""

from dataclasses import dataclass, field, replace

from draftsmith.errors import UserError, require_at_least, require_choice

COLUMNS = ("messages", "turns", "system", "prompt", "input", "answer", "text", "tools", "category")


@dataclass
class Source:
    """A file, folder, glob or hub data set. With no path, the target invents the prompts."""

    path: str | None = None
    split: str | None = None
    subset: str | None = None
    streaming: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    weight: float = 1.0

    def __post_init__(self) -> None:
        for role in self.columns:
            require_choice("columns: the key", role, COLUMNS)
        if not self.weight > 0:
            raise UserError(f"The weight of a source must be above 0, not {self.weight}.")


@dataclass
class ServerConfig:
    url: str | None = None
    model: str | None = None
    api_key_env: str | None = None
    concurrency: int = 16
    retries: int = 4
    timeout: float = 300.0

    def __post_init__(self) -> None:
        require_at_least(1, {"data.server.concurrency": self.concurrency})
        require_at_least(0, {"data.server.retries": self.retries})
        require_at_least(0.001, {"data.server.timeout": self.timeout})
        if self.url and not self.url.startswith(("http://", "https://")):
            raise UserError(f"data.server.url must start with http:// or https://, not {self.url!r}.")


@dataclass
class DataConfig:
    path: str | None = None
    split: str | None = None
    subset: str | None = None
    streaming: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    mix: list[Source] = field(default_factory=list)
    regenerate: bool = True
    rows: int | None = None
    share: float = 0.7
    max_length: int | None = None
    max_new_tokens: int | None = None
    temperature: float = 0.0
    batch_size: int | None = None
    features: str = "stored"
    top_k: int = 32
    store: str | None = None
    preview: bool = False
    server: ServerConfig = field(default_factory=ServerConfig)

    def __post_init__(self) -> None:
        require_choice("data.features", self.features, ["stored", "online"])
        require_at_least(1, {"data.rows": self.rows, "data.batch_size": self.batch_size, "data.top_k": self.top_k})
        require_at_least(2, {"data.max_new_tokens": self.max_new_tokens})
        require_at_least(4, {"data.max_length": self.max_length})
        require_at_least(0, {"data.temperature": self.temperature})
        if not 0 < self.share < 1:
            raise UserError(f"data.share is the part of the budget spent on data, between 0 and 1, not {self.share}.")
        if self.mix and self.path:
            raise UserError("Give data.path or data.mix, not both. Add the path to the mix.")

    @property
    def sources(self) -> list[Source]:
        return self.mix or [Source(self.path, self.split, self.subset, self.streaming, self.columns)]

    @property
    def describes_content(self) -> bool:
        """Whether any setting that shapes the stored rows differs from its default."""
        blank = DataConfig()
        amounts = {name: getattr(blank, name) for name in ("rows", "share", "batch_size", "store", "preview")}
        return replace(self, **amounts) != blank

    def sized_for(self, device_type: str, context: int) -> "DataConfig":
        """Fill in the lengths. A CPU cannot afford long answers."""
        length, answer = (1024, 160) if device_type == "cpu" else (4096, 1024)
        return replace(
            self, max_length=min(self.max_length or length, context), max_new_tokens=self.max_new_tokens or answer
        )
