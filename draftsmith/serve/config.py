"""The `serve.*` settings."""

from dataclasses import dataclass

from draftsmith.errors import UserError, require_at_least

HIGHEST_PORT = 65535


@dataclass
class ServeConfig:
    """Where the server listens, how much it takes on, and what it keeps."""

    host: str = "127.0.0.1"
    """The address to listen on. `0.0.0.0` needs a key or `serve.allow_open`."""
    port: int = 8000
    """0 takes a free port."""
    api_key_env: str | None = None
    """The environment variable with the key that clients must send."""
    allow_open: bool = False
    """Serve other machines and domain names without a key."""
    share_cache: bool = False
    """Share the prefix cache among requests without a `cache_salt`. Hits reveal others' prompts."""
    model_name: str | None = None
    """The model's id in the API. Unset, its hub id or folder name, with any `+<adapter>`."""
    max_sequences: int | None = None
    """Answers generated at once. Unset, 32 on a CPU and 128 elsewhere."""
    max_queue: int = 256
    """How many more may wait before status 429."""
    max_images: int = 8
    """The most images in a request. With 0, the vision tower is not loaded."""
    cache_tokens: int | None = None
    """The KV cache's size in tokens. Unset, what memory allows."""
    response_template: str | None = None
    """A JSON response template for tool calls and reasoning. Unset, the tokenizer's or a built-in one."""
    record: str | None = None
    """A folder that keeps users' conversations as a data store to train on."""
    record_gb: float = 10.0
    """The recording's size limit. The oldest conversations go first."""
    learn: bool = False
    """Train on `serve.record` while idle, and swap in each head that is clearly better."""

    def __post_init__(self) -> None:
        if not 0 <= self.port <= HIGHEST_PORT:
            raise UserError(f"serve.port must be from 0 to {HIGHEST_PORT}, not {self.port}.")
        if self.learn and not self.record:
            raise UserError("serve.learn trains on users' conversations. Name a folder for them with serve.record.")
        require_at_least(1, {"serve.max_sequences": self.max_sequences})
        require_at_least(2, {"serve.cache_tokens": self.cache_tokens})
        require_at_least(
            0,
            {"serve.max_queue": self.max_queue, "serve.max_images": self.max_images, "serve.record_gb": self.record_gb},
        )
