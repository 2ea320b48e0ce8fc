"""A head's own defaults, and the values of its `auto` options."""

import inspect
from typing import Any

from draftsmith.errors import UserError
from draftsmith.heads.base import Head
from draftsmith.heads.folder import head_class, layout_options
from draftsmith.target.spec import TargetSpec

DEFAULT_HEAD = "draftsmith.heads.eagle3.Eagle3"


def _leaves_open(head_type: type[Head], option: str) -> bool:
    """Whether the constructor takes `option` and has no value of its own for it. A subclass may do neither."""
    parameters = inspect.signature(head_type).parameters
    if option in parameters:
        return parameters[option].default in (None, inspect.Parameter.empty)
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def default_settings(head_type: type[Head]) -> dict[str, Any]:
    """The settings that a head brings, by their command-line keys. A subclass's are laid over its parent's."""
    settings: dict[str, Any] = {}
    for ancestor in reversed(head_type.__mro__):
        settings |= vars(ancestor).get("default_settings", {})
    return {
        key: value
        for key, value in settings.items()
        if not key.startswith("head.") or _leaves_open(head_type, key.removeprefix("head."))
    }


def preferred_taps(head_type: type[Head], target: TargetSpec, stored_layers: tuple[int, ...]) -> list[int] | None:
    """Those of `best_taps`, unless a subclass has its own, or the store lacks one of them."""
    parameter = inspect.signature(head_type).parameters.get("taps")
    taps = head_type.best_taps(target) if parameter and parameter.default is None else None
    return taps if taps and set(taps) <= set(stored_layers or taps) else None


def resolve_options(
    options: dict[str, Any],
    target: TargetSpec,
    supervised_tokens: int | None = None,
    frozen_output: bool = False,
    fitted_start: bool = True,
) -> dict[str, Any]:
    """`options` with each `auto` replaced by what the head chooses for this target and this much data."""
    head_type = head_class(options["_target_"])
    if given := sorted(layout_options(head_type) & options.keys()):
        raise UserError(
            f"head.{given[0]} describes an imported head, and a new one cannot have it. "
            "Leave it out, or start from such a head with train.init_from."
        )
    resolved = dict(options)
    if options.get("vocab_size") == "auto":
        resolved["vocab_size"] = head_type.auto_vocab_size(target, supervised_tokens, frozen_output)
    if options.get("shape") == "auto":
        resolved["shape"] = head_type.auto_shape(target, fitted_start) or None
    return resolved
