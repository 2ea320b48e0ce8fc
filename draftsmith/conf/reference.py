"""Each setting's default and meaning, read from where it is declared. `--help` and docs/settings.md both show this."""

import ast
import functools
import inspect
import itertools
import json
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from draftsmith.conf.schema import DEFAULT_HEAD, Config, choices_of
from draftsmith.errors import UserError, suggest


class Setting(NamedTuple):
    """One key, with its default as it would be typed."""

    key: str
    default: str
    meaning: str


@functools.cache
def all_settings() -> list[Setting]:
    """Those of no section first, then each section in the order of the schema."""
    head, *others = sorted(_settings_of(Config()), key=lambda setting: "." in setting.key)
    return [
        Setting("head", DEFAULT_HEAD, f"{head.meaning} {_one_of('head')}"),
        Setting("recipe", "null", f"Ready-made settings. {_one_of('recipe')}"),
        *others,
    ]


def unknown_setting(key: str) -> UserError:
    """The commonest slips are a right name in the wrong section, and another tool's name for a setting."""
    section, _, name = key.rpartition(".")
    known = [setting.key for setting in all_settings()]
    near = sorted(other for other in known if other.endswith(f".{name}")) or [
        setting.key
        for setting in all_settings()
        if "_" in name and setting.key.startswith(section) and name.replace("_", " ") in setting.meaning.split(". ")[0]
    ]
    hint = suggest(key, near or known) or (f" Did you mean {near[0]}?" if near else " See --help for all of them.")
    return UserError(f"There is no setting {key}.{hint}")


def _one_of(group: str) -> str:
    return "One of " + ", ".join(f"`{choice}`" for choice in choices_of(group)) + "."


def _settings_of(section: Any, prefix: str = "") -> Iterator[Setting]:
    meanings = _field_docstrings(type(section))
    for field in fields(section):
        default = getattr(section, field.name)
        if is_dataclass(default):
            yield from _settings_of(default, f"{prefix}{field.name}.")
        else:
            as_typed = json.dumps(default, separators=(",", ":")).replace('"', "")
            yield Setting(prefix + field.name, as_typed, meanings.get(field.name, ""))


def _field_docstrings(section: type) -> dict[str, str]:
    """Python keeps no docstring that follows a field, so they are read from the source."""
    declaration = ast.parse(inspect.getsource(section)).body[0]
    assert isinstance(declaration, ast.ClassDef)
    docstrings = {}
    for pair in itertools.pairwise(declaration.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings
