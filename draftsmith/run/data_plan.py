"""Whether a store is taken as it is, gets more rows, or is refused. Nothing here touches the disk."""

import math
from dataclasses import dataclass
from typing import Any

from draftsmith.data.fill import Goal
from draftsmith.data.manifest import Manifest
from draftsmith.files import differences, digest

#: A store that has had this much of its time is not reopened for the rest.
NEARLY_ALL = 0.95
#: For the entries of a store's key whose values are hashes.
MEANINGS = {
    "target.template": "the chat template differs",
    "target.vocabulary": "the tokenizer differs",
    "data.grammar": "data.json_schema or data.regex differs",
    "data.system": "data.system differs",
    "data.sources.0.path": "its prompts are not those of data.path",
}


@dataclass(frozen=True)
class DataRequest:
    """What a command wants of a store that has rows."""

    #: The key that new rows would have.
    key: dict[str, Any]
    #: When the store counts as full.
    goal: Goal
    #: False for the `data` command.
    for_training: bool
    #: `data.rows`.
    rows: int | None = None
    #: Whether the settings say what the rows should be like, and where their prompts come from.
    describes_rows: bool = False
    names_prompts: bool = False
    #: The files that `data.path` matches and the store has not read.
    new_files: tuple[str, ...] = ()
    #: Whether training goes on from a checkpoint, and the store has all that it has trained on.
    can_resume: bool = False
    #: Whether the run has added to this store, and is now being made longer.
    is_extended: bool = False
    #: Whether the run was the last to add to it.
    filled_last: bool = False


@dataclass(frozen=True)
class DataPlan:
    """With `conflicts`, the store cannot serve the request. Unless it `fills`, it is taken as it is."""

    conflicts: tuple[str, ...] = ()
    fills: bool = False
    warning: str | None = None


def plan_data(manifest: Manifest, request: DataRequest) -> DataPlan:
    finished = manifest.finished
    # Rows that are needed and cannot be made stop the command. Those that are only wanted give a warning.
    if finished is None:
        needs_rows = not request.can_resume
        wants_rows = request.filled_last
    elif request.for_training:
        needs_rows = (request.rows or 0) > finished.rows_asked
        wants_rows = request.is_extended and _falls_short(manifest, request.goal)
    else:
        needs_rows = wants_rows = _falls_short(manifest, request.goal)

    if changes := conflicts(manifest.key, request.key):
        if needs_rows:
            return DataPlan(changes)
        warning = f"The store gets no more rows, as {'; '.join(changes)}." if wants_rows or request.new_files else None
        return DataPlan(conflicts(manifest.key, request.key, *_free_in_reading(manifest, request)), warning=warning)

    is_full = finished and request.rows and finished.rows_read >= request.rows
    if request.new_files and is_full:
        names = ", ".join(request.new_files)
        return DataPlan(warning=f"The store is full at data.rows={request.rows}. Raise that to add {names}.")
    return DataPlan(fills=needs_rows or wants_rows or bool(request.new_files))


def _falls_short(manifest: Manifest, goal: Goal) -> bool:
    finished = manifest.finished
    assert finished is not None
    added = finished.seconds if finished.added_seconds is None else finished.added_seconds
    has_time = manifest.filling_since + added < NEARLY_ALL * (goal.seconds or math.inf)
    return has_time and finished.rows_read < (goal.rows or math.inf)


def _free_in_reading(manifest: Manifest, request: DataRequest) -> list[str]:
    """The entries of the key that may differ for a store that gets no new rows."""
    free = ["target.dtype", "target.quantization"]  # Features in another precision serve training just as well.
    if manifest.key["target"]["template"] == digest(None):
        free.append("target.template")  # Made without the model's template, it still holds the target's own words.
    if request.for_training and not request.describes_rows:
        free.append("data.")
    if request.for_training and not request.names_prompts:
        free.append("data.sources.")
    return free


def conflicts(stored: dict[str, Any], key: dict[str, Any], *ignored: str) -> tuple[str, ...]:
    """How `key` differs from a store's, in words, but for the entries that start as one of `ignored`."""
    model, _, adapter = key["target"]["revision"].partition("+")
    stored_model, _, stored_adapter = stored["target"]["revision"].partition("+")
    weights = "the model's weights differ"
    if model == stored_model:
        weights = "the adapter's weights differ" if adapter and stored_adapter else "target.adapter differs"
    meanings = MEANINGS | {"target.revision": weights}
    changes = [change for change in differences(stored, key) if not change.startswith(ignored)]
    return tuple(meanings.get(change.split()[0], change) for change in changes)
