"""From what was given to checked settings. Later layers win: the schema's defaults, the head's own, and the given."""

import re
from dataclasses import asdict, dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from draftsmith.conf.reference import all_settings, unknown_setting
from draftsmith.conf.schema import DEFAULT_HEAD, FOLDER, Config, choices_of, flatten, is_under, nested, within, without
from draftsmith.conf.values import Values, from_file, from_python, unresolved
from draftsmith.errors import UserError, first_line, require_choice

#: Mappings whose keys are the user's to choose.
OPEN_MAPPINGS = ("head", "target.template_args", "target.processor_args", "data.columns", "eval.columns")
HEAD_CLASS = "head._target_"


@dataclass(frozen=True)
class Settings:
    """What a run was told. Nothing changes it: each stage resolves what is `auto` into objects of its own."""

    config: Config
    #: All that is not a default, by dotted key, as plain values. A built-in head is there by its name too.
    overrides: Values

    def is_set(self, *keys: str) -> bool:
        """Whether any of `keys` is overridden, by itself, in part, or as part of a mapping."""
        others = self.overrides.keys() - {"head"}  # To choose a head is not to set its options.
        return any(is_under(key, other) or is_under(other, key) for key in keys for other in others)


def with_recipe(values: Values) -> Values:
    """With a built-in recipe's values in place of its name, as Python and stored runs give it. All others win."""
    from_recipe = _built_in("recipe", values["recipe"]) if values.get("recipe") else {}
    if HEAD_CLASS in values and "head" not in values:  # Its options for the head are not for a class of the user's.
        from_recipe = without(from_recipe, "head")
    return from_recipe | without(values, "recipe")


def load_settings(given: Values) -> Settings:
    values = dict(given)
    choice = values.pop("head") if isinstance(values.get("head"), str) else None
    variables = _variables(values)
    chosen_class = _built_in("head", choice or DEFAULT_HEAD)["_target_"]
    head_class = values.get(HEAD_CLASS, chosen_class)
    defaults = _head_defaults(chosen_class)
    if head_class != chosen_class:
        # Another class has other options. It keeps the training settings of the `head=` that it replaces.
        defaults = without(defaults, "head") | _head_defaults(head_class)
    config = _merge([{HEAD_CLASS: head_class}, defaults, values], variables)
    overrides = within(dict(flatten(asdict(config))), *values)
    return Settings(config, ({"head": choice, HEAD_CLASS: head_class} if choice else {}) | overrides)


def _variables(values: Values) -> set[str]:
    """The user's own keys at the root, which an interpolation refers to. Any other unknown key is refused."""
    known = {setting.key for setting in all_settings()}
    roots = set(re.findall(r"\$\{(\w+)[.}\[]", str(values))) - {key.partition(".")[0] for key in known}
    for key in values:
        if is_under(key, "recipe"):
            raise UserError("A recipe is chosen under `defaults:`, and its file starts with `# @package _global_`.")
        if not is_under(key, *OPEN_MAPPINGS, *roots) and not any(is_under(other, key) for other in known):
            raise unknown_setting(key)
    return roots


def _built_in(group: str, choice: str) -> Values:
    require_choice(group, choice, choices_of(group))
    return from_file(FOLDER / group / f"{choice}.yaml")


def as_yaml(given: Values, nodes: str, package: str | None, resolve: bool) -> str:
    """What Hydra's `--cfg` prints, but with the defaults filled in."""
    job = from_python(asdict(load_settings(given).config))
    if not resolve:
        job |= {key: value for key, value in given.items() if "${" in str(value) and key in job}
        job |= within(given, *_variables(given))
    tree = {} if nodes == "hydra" else nested(job)
    if nodes != "job":
        tree["hydra"] = without(unresolved(HydraConfig.get()), "help", "hydra_help")
    shown: Any = tree
    for key in package.split(".") if package else ():
        shown = shown.get(key) if isinstance(shown, dict) else None
    if shown is None:
        raise UserError(f"--package {package} is not set, or is not in --cfg {nodes}.")
    return OmegaConf.to_yaml(shown) if isinstance(shown, dict | list) else f"{shown}\n"


def _head_defaults(class_path: object) -> Values:
    # Imported late, so that `--help` and mistyped keys do not wait for torch.
    from draftsmith.heads.folder import head_class
    from draftsmith.heads.recipe import default_settings

    return default_settings(head_class(str(class_path)))


def _merge(layers: list[Values], variables: set[str]) -> Config:
    merged = OmegaConf.structured(Config)
    key = ""
    try:
        for layer in layers:
            for key, value in layer.items():
                OmegaConf.update(merged, key, value, force_add=is_under(key, *variables))
        key = ""
        config = OmegaConf.to_object(merged)
    except (OmegaConfBaseException, AssertionError, TypeError) as error:
        key = key or getattr(error, "full_key", None) or "the settings"
        is_interpolation = isinstance(error, InterpolationResolutionError)
        fix = "To mean ${ as text, write \\${." if is_interpolation else "See --help for the defaults."
        raise UserError(f"Bad value for {key}: {first_line(error)}. {fix}") from error
    assert isinstance(config, Config)
    return config
