"""Settings as the user gives them, in Python or to Hydra, as one flat mapping.

Hydra composes onto empty sections, and not onto the defaults, so what comes out is just what the user has set.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, get_origin

import yaml
from hydra import initialize_config_dir
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from draftsmith.conf import schema
from draftsmith.conf.reference import unknown_setting
from draftsmith.conf.schema import DEFAULT_HEAD, FOLDER, GROUPS, Config, choices_of, flatten, nested, without
from draftsmith.errors import UserError, explained, first_line, require_choice
from draftsmith.paths import absolute
from draftsmith.redaction import redact

#: Dotted keys with their values. Text is as OmegaConf reads it, so `${...}` is an interpolation unless escaped.
Values = dict[str, Any]
#: The names of two configs that are made here. The primary one is the user's file, with the base first in its defaults.
BASE, PRIMARY = "_draftsmith_base", "_draftsmith"
#: Hydra lets no override add a key at the root. So each is there, as an interpolation that only gives its default.
UNSET = "${oc.select:_unset,"
#: Settings that are taken as typed, with no interpolation.
PROSE = ("prompt", "data.system", ".regex", ".json_schema")
#: Hydra is to write no files of its own.
HYDRA_DEFAULTS = {"run.dir": "${output_dir}", "sweep.dir": "${output_dir}", "job.chdir": False}


def plain(value: Any, change_text: Callable[[str], str] = str) -> Any:
    """A Python value in the types that settings have: dicts, lists, and text in place of paths."""
    if isinstance(value, Mapping):
        return {key: plain(item, change_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, change_text) for item in value]
    if isinstance(value, str | os.PathLike):
        return change_text(os.fspath(value))
    return value


def literal(value: Any) -> Any:
    """A setting that means exactly `value`: `${` is escaped, and the backslashes before it are doubled."""
    return plain(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def from_python(settings: Mapping[str, Any]) -> Values:
    """Keys may be dotted or nested."""
    return dict(flatten(literal(settings)))


def to_yaml(settings: Mapping[str, Any]) -> str:
    """A file that `--config` reads back as these nested `settings`."""
    return OmegaConf.to_yaml(literal(settings))


def from_file(path: str | Path) -> Values:
    """One YAML file alone. Its `hydra` node stays whole, as a sweeper's parameters have dotted keys."""
    errors = (OSError, ValueError, AssertionError, yaml.YAMLError, OmegaConfBaseException)
    with explained(f"Could not read --config {path}", "Check the path and its YAML.", *errors):
        content = unresolved(OmegaConf.create(Path(path).expanduser().read_text(encoding="utf-8-sig")))
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold settings such as `budget: 10m`, not a list or text.")
    hydra = {"hydra": content.pop("hydra")} if "hydra" in content else {}
    # A section whose lines are all commented out reads as null.
    return {key: value for key, value in flatten(content) if value is not None or not _is_section(key)} | hydra


def _is_section(key: str) -> bool:
    declared = schema.declared_type(key)
    return is_dataclass(declared) or get_origin(declared) is dict


def from_command_line(words: list[str]) -> Values:
    return values_of(CommandLine(words).compose())


def values_of(composed: DictConfig) -> Values:
    """What the user has set. A built-in head is there by its name too."""
    hydra = HydraConfig.get()
    chosen = hydra.runtime.choices.get("head")
    with read_write(hydra), open_dict(hydra):  # type: ignore[arg-type]
        hydra.runtime.choices["head"] = chosen or DEFAULT_HEAD
    given = {
        key: value for key, value in unresolved(composed).items() if value != {} and not str(value).startswith(UNSET)
    }
    values: Values = {}
    for key, value in flatten(without(given, "hydra")):
        values.setdefault(key, value)  # The sections come first, so the command line wins over a file's dotted key.
    return values | ({"head": chosen} if chosen in choices_of("head") else {})


@dataclass
class CommandLine:
    """Hydra's overrides, the values of the user's primary config, and the folders with their other configs."""

    words: list[str]
    primary: Values = field(default_factory=dict)
    folders: list[Path] = field(default_factory=list)
    sweeps: bool = False

    @property
    def overrides(self) -> list[str]:
        return [_as_override(word, self.sweeps) for word in self.words]

    def compose(self) -> DictConfig:
        """It also becomes what `${hydra:...}` refers to. In a sweep, it lacks what is swept."""
        mode = RunMode.MULTIRUN if self.sweeps else RunMode.RUN
        # Hydra meets a value of the wrong kind with errors of every type.
        with explained("The settings cannot be composed", "Check their keys and values."), self.hydra() as hydra:
            composed = hydra.compose_config(PRIMARY, self.overrides, mode)
        node = dict(flatten(unresolved(composed.hydra)))
        for key, value in HYDRA_DEFAULTS.items():
            if node[key] != value:
                raise UserError(f"draftsmith takes its folder from output_dir. Set that, and leave out hydra.{key}.")
        HydraConfig.instance().set_config(composed)
        return composed

    @contextmanager
    def hydra(self) -> Iterator[Hydra]:
        """Its errors become ours. It is a singleton, and the program that calls us may be using it too."""
        self._store()
        theirs = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            with initialize_config_dir(str(absolute([*self.folders, FOLDER][0])), "draftsmith", version_base="1.3"):
                hydra = GlobalHydra.instance().hydra
                assert hydra
                yield hydra
        except (HydraException, OmegaConfBaseException) as error:
            raise _in_our_words(error) from error
        finally:
            GlobalHydra.instance().hydra = theirs

    def _store(self) -> None:
        primary = dict(self.primary)
        defaults = primary.pop("defaults", None) or []
        if not isinstance(defaults, list):
            raise UserError(f"`defaults` must be a list, as in `defaults: [{{head: medusa}}]`, not {defaults}.")
        listed = {str(group).strip("/") for entry in defaults if isinstance(entry, dict) for group in entry}
        # A file may also choose by `head: medusa`.
        groups = [{group: primary.pop(group, None) or None} for group in GROUPS if group not in listed]
        content = nested(primary)
        content["defaults"] = [BASE, *groups, *defaults, *([] if "_self_" in defaults else ["_self_"])]
        hydra = content["hydra"] = dict(content.get("hydra") or {})
        folders = [f"file://{absolute(folder)}" for folder in [*self.folders, FOLDER][1:]]
        hydra["searchpath"] = [*hydra.get("searchpath", []), *folders]

        base = OmegaConf.create({"hydra": nested(HYDRA_DEFAULTS) | {"output_subdir": None}})
        base.hydra.sweep.subdir = "${job_name:${hydra.overrides.task}}"
        base.defaults = ["_self_", *({f"override /hydra/{log}_logging": "none"} for log in ("hydra", "job"))]
        for key, default in asdict(Config()).items():
            if isinstance(default, dict):
                base[key] = DictConfig({}, ref_type=dict[str, Any])
                OmegaConf.set_struct(base[key], False)  # Keys are checked later, with a better message.
            elif key not in content:
                base[key] = UNSET + json.dumps(default) + "}"
        ConfigStore.instance().store(BASE, base)
        ConfigStore.instance().store(PRIMARY, content)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def unresolved(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=False)


def _as_override(word: str, sweeps: bool) -> str:
    """Paths and prose need no quotes beyond the shell's. Prose has no interpolations either."""
    key, equals, text = word.partition("=")
    if key.startswith("-") or not (equals or key.startswith("~")):
        raise UserError(f"Settings are written key=value, as in budget=10m, not {word!r}. See --help.")
    name = key.lstrip("+")
    if name == "head" and text.startswith("["):
        raise UserError(f"A run has one head. To sweep, write head={text.strip('[]')} and add --multirun.")
    if name in GROUPS and text == "null":
        return f"{key}=[]"  # Hydra's way to choose none
    is_column = ".columns." in name
    if schema.declared_type(name) not in (str, str | None) and not is_column:
        return word
    is_prose = name.endswith(PROSE) and not is_column
    with suppress(HydraException):
        parsed = OverridesParser.create().parse_override(word)
        is_quoted = text.startswith(("'", '"'))
        if parsed.is_sweep_override():
            is_as_meant = sweeps and (is_quoted or not is_prose)
        else:
            is_as_meant = is_quoted or text == "null" or (parsed.value() == text and not is_prose)
        if is_as_meant and name != "prompt":
            return word
    return f"{key}={quoted(literal(text) if is_prose else text)}"


def _in_our_words(error: Exception) -> UserError:
    message = str(error).partition("Config search path")[0].strip().replace(f"In '{PRIMARY}': ", "")
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        if choice.startswith(("optuna", "submitit")) and group.startswith("hydra/"):
            return UserError(f"{group}={choice} was not found. Check its name, and install draftsmith[sweeps].")
        require_choice(group or "The config", choice, error.options)
    if isinstance(error, OverrideParseException):
        return UserError(f"Could not read {redact(error.override)}. Write lists as [a,b] and mappings as {{a:1}}.")
    if unknown := re.match(r"Could not override '(.*)'.\nTo append to your config", message):
        return unknown_setting(unknown[1])
    if "full_key: head\n" in message:
        return UserError(f"{message.partition(':')[0]}: choose a head as in `defaults: [{{override /head: medusa}}]`.")
    cause = f": {first_line(error.__cause__)}" if isinstance(error.__cause__, OmegaConfBaseException) else ""
    fix = ". A section takes keys, as in target.name=<model>." if " to dict[str, Any]" in message + cause else ""
    return UserError(message + cause + fix)
