"""The root of all settings. Each field's docstring is what `--help` and docs/settings.md say about it."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftsmith.data.config import DataConfig
from draftsmith.errors import UserError, require_at_least
from draftsmith.eval.config import EvalConfig
from draftsmith.export.config import ExportConfig
from draftsmith.serve.config import ServeConfig
from draftsmith.spec.config import DrafterConfig, TreeConfig
from draftsmith.target.config import TargetConfig
from draftsmith.train.config import TrackConfig, TrainConfig

DEFAULT_BUDGET = "10m"
#: Settings that choose one of the YAML files in the folder of that name, beside this file.
GROUPS = ("head", "recipe")
FOLDER = Path(__file__).parent
DEFAULT_HEAD = "eagle3"
# torch takes seeds of 64 bits, and evaluation adds the number of a question.
SEED_LIMIT = 2**63


def choices_of(group: str) -> list[str]:
    return sorted(path.stem for path in (FOLDER / group).glob("*.yaml"))


def flatten(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested settings, under their dotted keys."""
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`."""
    root: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        functools.reduce(lambda parent, section: parent.setdefault(section, {}), sections, root)[name] = value
    return root


def is_under(key: str, *sections: str) -> bool:
    """Whether `key` is one of `sections`, or lies within one, as `train.lr` does in `train`."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def within(values: Mapping[str, Any], *sections: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if is_under(key, *sections)}


def without(values: Mapping[str, Any], *sections: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not is_under(key, *sections)}


def declared_type(key: str) -> Any:
    """None for a key that the schema does not declare."""
    declared: Any = Config
    for name in key.split("."):
        declared = getattr(declared, "__annotations__", {}).get(name)
    return declared


def parse_duration(text: str) -> float:
    """The seconds in a text such as `90s`, `10m` or `1h30m`."""
    number = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s)?", text.lower().replace(" ", ""))
    hours, minutes, seconds = map(float, match.groups("0") if match else (0, 0, 0))
    if total := hours * 3600 + minutes * 60 + seconds:
        return total
    raise UserError(f"budget={text} is not a length of time. Write it with a unit, as in 90s, 10m or 1h30m.")


@dataclass
class GenerateConfig:
    """The `generate.*` settings."""

    max_new_tokens: int = 256
    """The most tokens in the answer."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int | None = None
    """Top-k sampling. Unset, the model's own."""
    top_p: float | None = None
    """Nucleus sampling. Unset, the model's own."""
    json_schema: str | None = None
    """A JSON schema that the answer keeps to, as a file or as JSON."""
    regex: str | None = None
    """A regular expression that the answer matches."""
    images: list[str] = field(default_factory=list)
    """Files of images that go before the prompt, as in `generate.images=[a.png]`."""

    def __post_init__(self) -> None:
        require_at_least(1, {"generate.max_new_tokens": self.max_new_tokens})


@dataclass
class Config:
    """Every setting of every command."""

    target: TargetConfig = field(default_factory=TargetConfig)
    head: dict[str, Any] = field(default_factory=dict)
    """The head to train. Its options are `head.*`, and `head._target_` names your own class."""
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    track: TrackConfig = field(default_factory=TrackConfig)
    drafter: DrafterConfig = field(default_factory=DrafterConfig)
    tree: TreeConfig = field(default_factory=TreeConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    generate: GenerateConfig = field(default_factory=GenerateConfig)
    serve: ServeConfig = field(default_factory=ServeConfig)
    prompt: str | None = None
    """What the user says. Unset, it is read from standard input."""
    budget: str | None = None
    """Wall time for data and training, as in `90s` or `1h30m`. Unset, `10m`, or no limit with `train.max_steps`."""
    seed: int = 0
    """For data, training and sampling."""
    output_dir: str = "runs/draft"
    """The run folder."""
    dry_run: bool | str = False
    """Only estimate memory, disk, tokens, steps and hours: `true` for this machine, or as in `h100` or `8xa100`."""

    def __post_init__(self) -> None:
        if self.budget is not None:
            parse_duration(self.budget)
        if self.dry_run in ("true", "false"):  # as an environment variable gives them
            self.dry_run = self.dry_run == "true"
        if self.dry_run == "":
            raise UserError("dry_run is empty. Set it to true, false, or a GPU such as h100.")
        if abs(self.seed) >= SEED_LIMIT:
            raise UserError(f"seed={self.seed} is too large. Choose one below 2**63.")

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def seconds(self) -> float | None:
        """The budget. With `train.max_steps`, time is limited only when asked."""
        if self.budget is None and self.train.max_steps:
            return None
        return parse_duration(self.budget or DEFAULT_BUDGET)
