"""All settings, composed by Hydra from groups, a user's file and the command line."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from draftsmith.data.config import DataConfig
from draftsmith.decode.config import DrafterConfig, TreeConfig
from draftsmith.errors import UserError, first_line, require_at_least, require_choice, suggest
from draftsmith.eval.config import EvalConfig
from draftsmith.export.config import ExportConfig
from draftsmith.target.config import TargetConfig
from draftsmith.train.config import TrackConfig, TrainConfig

CONF = Path(__file__).parents[1] / "conf"
GROUPS = ("head", "recipe")
# Mappings whose keys are the user's to choose.
OPEN = ("head.", "target.template_args.", "data.columns.", "eval.columns.")
DEFAULT_BUDGET = "10m"


def parse_duration(text: str) -> float:
    number = r"(\d+(?:\.\d+)?)"
    if match := re.fullmatch(rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s)?", text.lower().replace(" ", "")):
        seconds = sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))
        if seconds > 0:
            return seconds
    raise UserError(f"budget={text} is not a length of time. Write it with a unit, as in 90s, 10m or 1h30m.")


@dataclass
class GenerateConfig:
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        require_at_least(1, {"generate.max_new_tokens": self.max_new_tokens})


@dataclass
class Config:
    target: TargetConfig = field(default_factory=TargetConfig)
    head: dict[str, Any] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    track: TrackConfig = field(default_factory=TrackConfig)
    drafter: DrafterConfig = field(default_factory=DrafterConfig)
    tree: TreeConfig = field(default_factory=TreeConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    generate: GenerateConfig = field(default_factory=GenerateConfig)
    prompt: str | None = None
    budget: str | None = None
    seed: int = 0
    output_dir: str = "runs/draft"
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.budget is not None:
            parse_duration(self.budget)

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def seconds(self) -> float | None:
        """With `train.max_steps`, time is limited only when asked."""
        return None if self.budget is None and self.train.max_steps else parse_duration(self.budget or DEFAULT_BUDGET)


@dataclass
class Request:
    """The settings, and the keys that the user gave."""

    config: Config
    given: set[str]


def _leaves(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _literal(value: Any) -> Any:
    """Escape what OmegaConf would take for an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(_literal(asdict(config)), sort_keys=False, allow_unicode=True)


def _is_text(key: str) -> bool:
    owner: Any = Config
    for name in key.split("."):
        owner = getattr(owner, "__annotations__", {}).get(name)
    return owner in (str, str | None) or ".columns." in key


def _parse_value(key: str, text: str) -> Any:
    """Paths and prompts arrive as typed. All else follows Hydra's grammar."""
    if key == "prompt":
        return _literal(text)
    if _is_text(key):
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
        return None if text == "null" else _literal(text[1:-1] if quoted else text)
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        raise UserError(
            f"Could not read the value of {key}={text}. Write lists as [a,b] and mappings as {{a:1}}."
        ) from None
    if parsed.is_sweep_override():
        raise UserError(f"{key}={text} has several values. Write a list as {key}=[{text}].")
    return parsed.value()


def _read_file(path: str) -> dict[str, Any]:
    try:
        content = yaml.safe_load(Path(path).expanduser().read_text(encoding="utf-8-sig")) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(
            f"Could not read --config {path}: {' '.join(str(error).split())}. Check the path and its YAML."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold settings such as `budget: 10m`, not a list or text.")
    for default in content.pop("defaults", None) or []:
        for group, choice in default.items() if isinstance(default, dict) else []:
            group = group.removeprefix("override ").strip("/")
            content = (
                {f"{group}.{key}": value for key, value in (content.pop(group, None) or {}).items()}
                | content
                | {group: choice}
            )
    return dict(_leaves(content))


def _compose(choices: dict[str, str]) -> DictConfig:
    for group, choice in choices.items():
        require_choice(group, choice, sorted(path.stem for path in (CONF / group).glob("*.yaml")))
    with initialize_config_module("draftsmith.conf", version_base="1.3"):
        groups = compose("config", [f"{group}={choice}" for group, choice in choices.items()])
    OmegaConf.set_struct(groups, False)
    return OmegaConf.merge(OmegaConf.structured(Config), groups)  # type: ignore[return-value]


def load_config(overrides: list[str], file: str | None = None) -> Request:
    values = _read_file(file) if file else {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or key.startswith("-"):
            raise UserError(f"Settings are written key=value, as in budget=10m, not {override!r}. See --help.")
        key = key.lstrip("+")
        values[key] = _parse_value(key, text)
    choices = {group: values.pop(group) for group in GROUPS if isinstance(values.get(group), str)}
    known = {key for key, _ in _leaves(asdict(Config()))} | set(GROUPS)
    for key in values:
        if not (key in known or key.startswith(OPEN) or any(other.startswith(f"{key}.") for other in known)):
            endings = sorted(other for other in known if other.endswith(f".{key.rpartition('.')[2]}"))
            hint = suggest(key, endings) or (f" Did you mean {endings[0]}?" if endings else suggest(key, known))
            raise UserError(f"There is no setting {key}.{hint or ' See --help for all of them.'}")
    merged, key = _compose(choices), ""
    if values.get("head._target_", merged.head["_target_"]) != merged.head["_target_"]:
        merged.head = {}  # another class has other options
    try:
        for key, value in values.items():
            OmegaConf.update(merged, key, value)
        key = "the settings"
        config: Any = OmegaConf.to_object(merged)
    except (OmegaConfBaseException, AssertionError, TypeError) as error:
        raise UserError(f"Bad value for {key}: {first_line(error)}. See --help for the defaults.") from error
    return Request(config, values.keys() | choices.keys())
