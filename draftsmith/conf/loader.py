"""Compose the settings. Later layers win: the schema's defaults, the head's own, the recipe, and the overrides."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from draftsmith.conf.reference import all_settings
from draftsmith.conf.schema import GROUPS, Config, choices_of, flatten, is_under, within, without
from draftsmith.conf.values import Values
from draftsmith.errors import UserError, first_line, require_choice, suggest

#: Mappings whose keys are the user's to choose.
OPEN_MAPPINGS = ("head", "target.template_args", "target.processor_args", "data.columns", "eval.columns")
HEAD_CLASS = "head._target_"


@dataclass(frozen=True)
class Settings:
    """What a run was told. Nothing changes it: each stage resolves what is `auto` into objects of its own."""

    config: Config
    #: All that is not a default, by dotted key, as plain values. A head and a recipe are there by their names.
    overrides: Values

    def is_set(self, *keys: str) -> bool:
        """Whether any of `keys` is overridden, by itself, in part, or as part of a mapping."""
        others = with_recipe(self.overrides).keys() - {"head"}  # To choose a head is not to set its options.
        return any(is_under(key, other) or is_under(other, key) for key in keys for other in others)


def with_recipe(values: Values) -> Values:
    """With the recipe's values in place of its name. All others win over them."""
    recipe = values.get("recipe")
    from_recipe = without(_compose("recipe", str(recipe)), HEAD_CLASS) if recipe else {}
    if HEAD_CLASS in values and "head" not in values:  # Its options for the head are not for a class of the user's.
        from_recipe = without(from_recipe, "head")
    return from_recipe | without(values, "recipe")


def load_settings(given: Values) -> Settings:
    values = with_recipe(given)
    choice = values.pop("head") if isinstance(values.get("head"), str) else None
    _refuse_unknown_keys(values)
    chosen_class = _compose("head", choice)[HEAD_CLASS]
    head_class = values.get(HEAD_CLASS, chosen_class)
    defaults = _head_defaults(chosen_class)
    if head_class != chosen_class:
        # Another class has other options. It keeps the training settings of the `head=` that it replaces.
        defaults = without(defaults, "head") | _head_defaults(head_class)
    config = _merge([{HEAD_CLASS: head_class}, defaults, values])

    names = {group: given[group] for group in GROUPS if isinstance(given.get(group), str)}
    overrides = within(dict(flatten(asdict(config))), *(key for key in given if key in values))
    return Settings(config, names | ({HEAD_CLASS: head_class} if choice else {}) | overrides)


def _refuse_unknown_keys(values: Values) -> None:
    known = {key for key, _ in flatten(asdict(Config()))} | set(GROUPS)
    for key in values:
        if is_under(key, *OPEN_MAPPINGS) or any(is_under(other, key) for other in known):
            continue
        raise UserError(f"There is no setting {key}.{_hint(key, known)}")


def _hint(key: str, known: set[str]) -> str:
    """The commonest slips are a right name in the wrong section, and another tool's name for a setting."""
    section, _, name = key.rpartition(".")
    namesakes = sorted(other for other in known if other.endswith(f".{name}"))
    described = [
        setting.key
        for setting in all_settings()
        if "_" in name and setting.key.startswith(section) and name.replace("_", " ") in setting.meaning.split(". ")[0]
    ]
    if namesakes or described:
        return suggest(key, namesakes) or f" Did you mean {(namesakes or described)[0]}?"
    return suggest(key, known) or " See --help for all of them."


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra is a singleton, and the program that calls us may be using it too."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("draftsmith.conf", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


@functools.cache
def _compose(group: str, choice: str | None) -> Values:
    """The values of one of the YAML files beside this one, or with no `choice` of the group's default."""
    if choice is not None:
        require_choice(group, choice, choices_of(group))
    with _own_hydra():
        groups = compose("config", [f"{group}={choice}"] if choice else [])
    content: Any = OmegaConf.to_container(groups)
    return dict(flatten(content))


def _head_defaults(class_path: object) -> Values:
    # Imported late, so that `--help` and mistyped keys do not wait for torch.
    from draftsmith.heads.folder import head_class
    from draftsmith.heads.recipe import default_settings

    return default_settings(head_class(str(class_path)))


def _merge(layers: list[Values]) -> Config:
    merged = OmegaConf.structured(Config)
    key = ""
    try:
        for layer in layers:
            for key, value in layer.items():
                OmegaConf.update(merged, key, value)
        key = "the settings"
        config = OmegaConf.to_object(merged)
    except (OmegaConfBaseException, AssertionError, TypeError) as error:
        raise UserError(f"Bad value for {key}: {first_line(error)}. See --help for the defaults.") from error
    assert isinstance(config, Config)
    return config
