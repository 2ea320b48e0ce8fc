"""The one merge of a run's settings: what is given now, over what the folder remembers, over the defaults."""

from dataclasses import replace
from pathlib import Path

from draftsmith.conf import values
from draftsmith.conf.loader import HEAD_CLASS, Settings, load_settings
from draftsmith.conf.schema import flatten, within, without
from draftsmith.conf.values import Values
from draftsmith.data.store import SHARDS, Store
from draftsmith.errors import UserError
from draftsmith.heads.folder import head_target, require_trust
from draftsmith.layout import RunFolder
from draftsmith.paths import absolute, anchored
from draftsmith.run.record import LENGTH_KEYS, TRAINING_KEYS, read_settings
from draftsmith.target.adapter import base_of
from draftsmith.train.checkpoints import Checkpoints

#: Giving one of the first keys also replaces the earlier values of the second, which went with the old choice.
REPLACES = (
    (LENGTH_KEYS, LENGTH_KEYS),
    (("data.path", "data.mix"), ("data.path", "data.mix")),
    (("head", HEAD_CLASS), ("head",)),
    (("target.device",), ("target.device_map",)),
)
#: The `target.*` settings that belong to a machine. All others define the target, and stay with its head.
MACHINE_KEYS = ("target.device", "target.runtime")


def merge(earlier: Values, given: Values) -> Values:
    for triggers, replaced in REPLACES:
        if any(key in given for key in triggers):
            earlier = without(earlier, *replaced)
    if "target.name" in given and anchored(given["target.name"]) != earlier.get("target.name"):
        earlier = without(earlier, "target.adapter")
    # `head.shape=null` also replaces an earlier `head.shape.num_heads`.
    return without(earlier, *(key for key in given if key != "head")) | given


def reopen(remembered: Values, given: Values) -> Settings:
    merged = merge(remembered, given)
    if HEAD_CLASS in merged and HEAD_CLASS not in given:
        require_trust(merged[HEAD_CLASS], "The run in output_dir", merged.get("target.trust_remote_code") is True)
    return load_settings(values.from_python(merged))


def for_command(settings: Settings, command: str) -> Settings:
    """For `data`, `train` or `run`. The folder adds the settings of what it holds: its data, then its checkpoint."""
    if command == "run" and settings.is_set("drafter.head") and settings.config.drafter.head is None:
        # A saved config.yaml spells out `null`, which here does not mean to go without the new head or a small model.
        unset = ["drafter.head"] if settings.config.drafter.model else ["drafter.head", "drafter.model"]
        settings = replace(settings, overrides=without(settings.overrides, *unset))
    for_training = command != "data"
    folder = RunFolder(settings.config.folder)
    if has_begun(folder):
        remembered = within(read_settings(folder), *TRAINING_KEYS)
    elif not settings.config.data.store and _has_rows(folder):
        remembered = within(read_settings(folder), "target", "data")
        if remembered.get("data.store"):
            return settings  # They are of another store than the folder's own.
        if not for_training:
            remembered = without(remembered, "data.rows")
    else:
        return settings
    if not for_training:
        remembered = without(remembered, *LENGTH_KEYS)  # With no budget of its own, `data` reads its files to the end.
    return reopen(remembered, settings.overrides | {"output_dir": settings.config.output_dir})


def has_begun(folder: RunFolder) -> bool:
    """Whether a run has anything that its training settings have shaped."""
    return Checkpoints(folder.checkpoints).exist() or _has_rows(RunFolder(folder.proxy))


def _has_rows(folder: RunFolder) -> bool:
    """Whether a run's own store holds anything to train on."""
    return any(folder.store.glob(SHARDS)) and bool(Store(folder.store).entries)


def target_of_head(head: Path, given: Values, is_own: bool) -> Values:
    """The `target.*` settings that `head` was trained with, for a command that is `given` these."""
    spec = head_target(head) if (head / "config.json").exists() else None
    if spec is None:
        return {}
    run = RunFolder.around(head)
    saved = within(read_settings(run), "target") if absolute(head) == absolute(run.head) else {}
    trained = {"target.name": spec.model, "target.adapter": spec.adapter}
    # If the model has moved, a later command may have said where.
    has_moved = Path(spec.model).is_absolute() and not Path(spec.model).exists()
    trained = without(trained | saved if has_moved else saved | trained, *MACHINE_KEYS)

    name = anchored(given.get("target.name"))
    if name in (None, trained["target.name"], trained["target.adapter"]):
        return trained
    if trained["target.adapter"] and "target.adapter" not in given and not base_of(name):
        raise UserError(
            f"The head was trained for {spec.model} with the adapter {trained['target.adapter']}. "
            f"Add target.adapter to apply one to {name}, or target.adapter=null if it is merged in or not wanted."
        )
    return trained if is_own else {}


def target_of_store(store: Store) -> Values:
    stored = within(store.key["target"], "template_args", "processor_args", "quantization")
    return dict(flatten({"name": store.spec.model, "adapter": store.spec.adapter} | stored, "target."))
