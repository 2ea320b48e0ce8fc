"""The `data.*` settings."""

import math
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from draftsmith.engine.params import SamplingParams
from draftsmith.errors import UserError, require_at_least, require_at_most, require_choice
from draftsmith.target.config import SLOW_DEVICES, THINKING_FACTOR

COLUMNS = (
    "messages", "turns", "system", "history", "prompt", "input", "answer", "text", "tools", "documents",
    "template_args", "category", "images",
)  # fmt: skip
#: Settings that say how much is made, how fast and where, and not what a row holds.
AMOUNTS = ("rows", "share", "batch_size", "buffer_tokens", "store", "preview", "on_error", "validation_path")
# Far beyond any use.
MOST_BATCH_SIZE = 4096
MOST_CONCURRENCY = 4096
MOST_TEMPERATURE = 100


@dataclass
class Source:
    """A file, folder, glob or hub data set. With no path, the target writes synthetic prompts."""

    path: str | None = None
    split: str | None = None
    subset: str | None = None
    streaming: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    weight: float = 1.0

    def __post_init__(self) -> None:
        for role in self.columns:
            require_choice("columns: the key", role, COLUMNS)
        if not 0 < self.weight < math.inf:
            raise UserError(f"The weight of a source must be a number above 0, not {self.weight}.")


@dataclass
class ServerConfig:
    """The `data.server.*` settings."""

    url: str | None = None
    """An OpenAI-compatible server of the same model, to write the answers."""
    model: str | None = None
    """The server's name for the model, if not `target.name`."""
    api_key_env: str | None = None
    """The environment variable with the server's key."""
    concurrency: int = 16
    """Concurrent requests. Use 128 or more for a GPU server."""
    retries: int = 4
    """Retries for a failed request."""
    timeout: float = 300.0
    """Seconds to wait for a whole reply."""

    def __post_init__(self) -> None:
        require_at_least(1, {"data.server.concurrency": self.concurrency})
        require_at_least(0, {"data.server.retries": self.retries})
        require_at_least(0.001, {"data.server.timeout": self.timeout})
        require_at_most(MOST_CONCURRENCY, {"data.server.concurrency": self.concurrency})
        if self.url and not _is_address(self.url):
            raise UserError(
                "data.server.url must start with http:// or https:// and a host, as in http://host:8000/v1."
            )


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # such as a port that is no number
        return False


@dataclass
class DataConfig:
    """The `data.*` settings."""

    path: str | None = None
    """Your prompts: a file, folder, glob or hub data set. Unset, they are synthetic."""
    validation_path: str | None = None
    """Prompts to score heads on, laid out as those of `data.path`. Unset, the last rows of the store."""
    split: str | None = None
    """A hub data set's split (`train` if unset), or a word that picks a folder's files."""
    subset: str | None = None
    """A hub data set's subset."""
    streaming: bool = False
    """Stream a hub data set."""
    columns: dict[str, str] = field(default_factory=dict)
    """Your column names, as in `data.columns.prompt=ticket.text`."""
    system: str | None = None
    """A system prompt for rows without one."""
    on_error: str = "stop"
    """At a broken row, `stop`, or `skip` and count it."""
    mix: list[Source] = field(default_factory=list)
    """Several sources, each with `path`, `split`, `subset`, `streaming`, `columns` and `weight`."""
    regenerate: bool = True
    """Have the target write the answers, or else use the file's."""
    rows: int | None = None
    """The most rows to read."""
    share: float | None = None
    """The fraction of `budget` spent on data. Unset, it leaves time for about two epochs."""
    max_length: int | None = None
    """The most tokens in a row. Unset, 1,024 on a CPU or Mac and 4,096 elsewhere, plus room for thinking."""
    max_new_tokens: int | None = None
    """The most tokens in an answer. Unset, 160 on a CPU or Mac and 1,024 elsewhere; 4x for a thinking model."""
    temperature: float = 0.0
    """The answers' temperature."""
    json_schema: str | None = None
    """A JSON schema that answers keep to, as a file or as JSON."""
    regex: str | None = None
    """A regular expression that answers match."""
    batch_size: int | None = None
    """Sequences generated at once. Unset, what memory allows."""
    features: str = "auto"
    """Where hidden states come from: `stored`, `stream`, `online` or `vllm`. `auto` picks one of the first two."""
    buffer_tokens: int | None = None
    """The tokens in each process's replay buffer, for `stream`. Unset, 131,072 on a CPU or Mac and 1,048,576
    elsewhere, within a quarter of the free memory."""
    top_k: int = 32
    """The target's top tokens kept per position, for distillation."""
    store: str | None = None
    """The store's folder, if not `output_dir/data`. Runs can share one."""
    preview: bool = False
    """Show one row as training sees it, and stop."""
    server: ServerConfig = field(default_factory=ServerConfig)

    def __post_init__(self) -> None:
        require_choice("data.features", self.features, ["auto", "stored", "stream", "online", "vllm"])
        if self.features == "vllm" and not self.server.url:
            raise UserError("data.features=vllm needs the server's address. Add data.server.url=http://host:8000/v1.")
        require_choice("data.on_error", self.on_error, ["stop", "skip"])
        require_at_least(1, {"data.rows": self.rows, "data.batch_size": self.batch_size, "data.top_k": self.top_k})
        require_at_least(1, {"data.buffer_tokens": self.buffer_tokens})
        require_at_least(2, {"data.max_new_tokens": self.max_new_tokens})
        require_at_least(4, {"data.max_length": self.max_length})
        require_at_least(0, {"data.temperature": self.temperature})
        require_at_most(MOST_BATCH_SIZE, {"data.batch_size": self.batch_size})
        require_at_most(MOST_TEMPERATURE, {"data.temperature": self.temperature})
        if self.share is not None and not 0 < self.share < 1:
            raise UserError(f"data.share is the part of the budget spent on data, between 0 and 1, not {self.share}.")
        if (self.json_schema or self.regex) and not self.may_constrain:
            raise UserError(
                "data.json_schema and data.regex are for answers that the target writes here. "
                "Leave out data.server.url and data.regenerate=false."
            )
        if self.mix and self.path:
            raise UserError("Give data.path or data.mix, not both. Add the path to the mix.")
        if self.store and self.store.startswith("[") and self.store.endswith("]"):
            raise UserError(f"data.store is one folder, not a list like {self.store}. To join sources, use data.mix.")

    @property
    def sources(self) -> list[Source]:
        return self.mix or [Source(self.path, self.split, self.subset, self.streaming, self.columns)]

    @property
    def has_synthetic_prompts(self) -> bool:
        return not all(source.path for source in self.sources)

    @property
    def generates(self) -> bool:
        """Whether the target, or its server, writes any answers."""
        return self.regenerate or self.has_synthetic_prompts

    @property
    def may_constrain(self) -> bool:
        return self.regenerate and not self.server.url

    @property
    def constraint(self) -> SamplingParams:
        return SamplingParams(json_schema=self.json_schema, regex=self.regex)

    @property
    def skips_broken_rows(self) -> bool:
        return self.on_error == "skip"

    @property
    def describes_content(self) -> bool:
        """Whether any setting that shapes the stored rows differs from its default."""
        defaults = DataConfig()
        return replace(self, **{name: getattr(defaults, name) for name in AMOUNTS}) != defaults

    def sized_for(self, device_type: str, context: int, thinks: bool = False) -> "ResolvedDataConfig":
        """Fill in the lengths. A CPU or a laptop's GPU cannot afford long answers."""
        is_slow = device_type in SLOW_DEVICES
        usual_answer = 160 if is_slow else 1024
        thought = usual_answer * (THINKING_FACTOR - 1) if thinks else 0
        max_length = self.max_length or (1024 if is_slow else 4096) + thought
        max_new_tokens = self.max_new_tokens or usual_answer + thought
        lengths: dict[str, Any] = {"max_length": min(max_length, context), "max_new_tokens": max_new_tokens}
        return ResolvedDataConfig(**vars(self) | lengths)


@dataclass(kw_only=True)
class ResolvedDataConfig(DataConfig):
    """The `data.*` settings with the lengths filled in."""

    max_length: int
    max_new_tokens: int
    #: Whether a CPU may write answers in int8, as `target.dtype=auto` allows. Not in a store that began without.
    may_use_int8: bool = True
