"""A store's key: all that shapes the content of its rows. Rows made under another key do not belong in it."""

from dataclasses import replace
from typing import Any

from draftsmith.data.config import DataConfig, ResolvedDataConfig
from draftsmith.files import digest
from draftsmith.target.source import ModelSource

#: A new setting must be left out of the key wherever it is at its default, or every stored key would differ.
SHAPING_SETTINGS = ("regenerate", "max_length", "max_new_tokens", "temperature", "features", "top_k")
CHOSEN_BY_MACHINE = ("max_length", "max_new_tokens", "features")
#: The precision of a store whose answers `target.dtype=auto` let a CPU write with rounded products.
INT8 = "auto (int8)"


def as_in_store(config: ResolvedDataConfig, given: DataConfig, key: dict[str, Any]) -> ResolvedDataConfig:
    """What `given` leaves to the machine is taken from a store's `key`, so that any machine can go on with it."""
    left_open = [name for name in CHOSEN_BY_MACHINE if getattr(given, name) in (None, "auto")]
    may_use_int8 = key["target"]["dtype"] == INT8
    return replace(config, **{name: key["data"][name] for name in left_open}, may_use_int8=may_use_int8)


def store_key(
    source: ModelSource, config: ResolvedDataConfig, sources: dict[str, Any], seed: int, in_int8: bool = False
) -> dict[str, Any]:
    """`sources` is from `Inputs.identity`, and `in_int8` from the `Builder` of a new store."""
    target = {
        "revision": source.revision(),
        "dtype": INT8 if in_int8 else str(source.dtype),
        "template": digest(source.tokenizer.chat_template),
        "template_args": source.settings.template_args,
        "vocabulary": digest(source.tokenizer.get_vocab()),
    }
    if source.settings.processor_args:
        target["processor_args"] = source.settings.processor_args
    if source.settings.bits:
        target["quantization"] = source.settings.quantization
    data = {name: getattr(config, name) for name in SHAPING_SETTINGS}
    if config.features == "vllm":
        data["features"] = "online"  # both store only tokens
    data["answered_by_server"] = bool(config.server.url)
    data["sources"] = sources
    if config.system:
        data["system"] = digest(config.system)
    if (constraint := config.constraint).is_constrained:
        data["grammar"] = digest([constraint.json_schema, constraint.regex])
    return {"target": target, "data": data, "seed": seed}
