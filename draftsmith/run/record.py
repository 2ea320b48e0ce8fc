"""`draftsmith.json` and `config.yaml`: the settings that a run folder keeps, valid from anywhere and after a move."""

import functools
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from draftsmith import migrations
from draftsmith.conf import values
from draftsmith.conf.loader import with_recipe
from draftsmith.conf.schema import Config, flatten, nested, within, without
from draftsmith.conf.values import Values
from draftsmith.eval.config import ENGINE_SETTINGS
from draftsmith.files import file_digest, read_json, write_json, write_text
from draftsmith.layout import RunFolder
from draftsmith.ownership import refuse_foreign
from draftsmith.paths import absolute, anchored, relocated
from draftsmith.redaction import redact_settings
from draftsmith.terminal import log

FORMAT_VERSION = 1
#: What making data and training read.
TRAINING_KEYS = ("target", "head", "data", "train", "budget", "seed")
LENGTH_KEYS = ("budget", "train.max_steps")
#: Whoever passes a run's config.yaml on should not find that it starts a command, records, or listens to others.
NOT_IN_CONFIG_YAML = ("prompt", "serve", *(f"eval.{name}" for name in ENGINE_SETTINGS))
#: Choices for one call, and permissions, which must be given each time: a folder may have come from anybody.
NEVER_SAVED = (
    *NOT_IN_CONFIG_YAML,
    *("output_dir", "dry_run", "data.preview", "drafter.head", "eval.compare", "eval.min_gain", "export.path"),
    *("export.push_to", "track.wandb", "target.trust_remote_code", "data.server.api_key_env"),
)
#: Settings that name something on disk or on the hub, and settings that name a folder which may not exist yet.
NAMES = (
    *("target.name", "target.adapter", "data.path", "data.validation_path", "train.init_from", "train.proxy"),
    *("drafter.head", "drafter.model", "eval.path", "data.json_schema", "eval.json_schema"),
)
FOLDERS = ("output_dir", "data.store", "export.path")


def read_settings(folder: RunFolder) -> Values:
    """The overrides of the run in `folder`, with their paths as they are today."""
    refuse_foreign(folder, folder.record)
    if record := read(folder):
        overrides = without(with_recipe(record["settings"]), *NEVER_SAVED)
        return _moved_along(overrides, record.get("saved_in", folder.root), folder)
    if not _wrote_config_yaml(folder):
        return {}
    in_force = without(values.from_file(folder.config), *NEVER_SAVED)
    overrides = migrations.run_overrides(in_force, dict(flatten(asdict(Config()))))
    return _with_paths(overrides, functools.partial(migrations.path_near, absolute(folder.root)))


def save_settings(folder: RunFolder, overrides: Values, **more: Any) -> None:
    """Keep `overrides` as the run's training settings. Those of other stages stay, unless it has them too."""
    settings = without(read_settings(folder), *TRAINING_KEYS) | with_absolute_paths(overrides)
    settings = redact_settings(without(settings, *NEVER_SAVED))
    _update(folder, saved_in=str(absolute(folder.root)), settings=settings, **more)


def run_id(folder: RunFolder) -> str | None:
    """What a shared store knows the run by, wherever its folder is."""
    return read(folder).get("id")


def write_config_yaml(folder: RunFolder, config: Config) -> None:
    """Write all settings in force for `--config` to read, unless the file there is the user's, or edited by them."""
    if folder.config.exists() and not _wrote_config_yaml(folder):
        log.info("%s is yours, and is left as it is. This run's settings are in %s.", folder.config, folder.record)
        return
    in_force = without(with_absolute_paths(dict(flatten(asdict(config)))), *NOT_IN_CONFIG_YAML)
    write_text(folder.config, values.to_yaml(nested(redact_settings(in_force))))
    _update(folder, config_digest=file_digest(folder.config), config_saved_in=str(absolute(folder.root)))


def read_config_file(path: Path, typed: Values) -> Values:
    """The values of `--config path`. A run's own config.yaml stands for that run, wherever its folder is now."""
    from_file = values.from_file(path)
    folder = RunFolder(absolute(path).parent)
    saved_in = read(folder).get("config_saved_in") if absolute(path) == folder.config else None
    if saved_in is None or from_file.get("output_dir") != values.literal(saved_in):
        return from_file
    from_file = _moved_along(from_file, saved_in, folder) | {"output_dir": values.literal(folder.root)}
    goes_on = absolute(typed.get("output_dir") or folder.root) == folder.root
    if goes_on and within(typed, *LENGTH_KEYS):
        # The file spells out the earlier length, and the default limit on epochs, as if they had been asked for.
        return without(from_file, *LENGTH_KEYS, "train.max_epochs")
    return from_file


def with_absolute_paths(overrides: Values) -> Values:
    folders = {key: str(absolute(overrides[key])) for key in FOLDERS if isinstance(overrides.get(key), str)}
    return _with_paths(overrides, anchored) | folders


def _moved_along(overrides: Values, saved_in: str | Path, folder: RunFolder) -> Values:
    move = functools.partial(relocated, saved_in=Path(saved_in), now_in=absolute(folder.root))
    return _with_paths(overrides, move) | _with_paths(within(overrides, "data"), functools.partial(move, follows=True))


def _with_paths(overrides: Values, change: Callable[[str], str]) -> Values:
    changed = {key: change(overrides[key]) for key in (*NAMES, "data.store") if isinstance(overrides.get(key), str)}
    if overrides.get("train.proxy") == "auto":  # whatever lies in the working directory
        del changed["train.proxy"]
    mix = overrides.get("data.mix")
    if not isinstance(mix, list):
        return overrides | changed
    sources = [one | {"path": change(one["path"])} if isinstance(one, dict) and one.get("path") else one for one in mix]
    return overrides | changed | {"data.mix": sources}


def _wrote_config_yaml(folder: RunFolder) -> bool:
    if not folder.config.is_file():
        return False
    if written := read(folder).get("config_digest"):
        return written == file_digest(folder.config)
    return folder.checkpoints.exists() and migrations.is_written_config(folder.config.read_bytes())


def read(folder: RunFolder) -> dict[str, Any]:
    return read_json(folder.record, FORMAT_VERSION) if folder.record.exists() else {}


def _update(folder: RunFolder, **changes: Any) -> None:
    blank = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12], "settings": {}}
    write_json(folder.record, blank | read(folder) | changes)
