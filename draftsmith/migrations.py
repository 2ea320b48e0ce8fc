"""Files of earlier releases, read as today's. Beyond this, readers only allow for keys that such files lack.

Each function takes what was stored, as plain values, and returns it in today's form. None imports from the packages.
"""

import glob
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

# Runs


def is_written_config(text: bytes) -> bool:
    """A run without a record has no digest of its config.yaml. Ours has every section, and no comment or layout."""
    try:
        content = yaml.safe_load(text)
    except yaml.YAMLError:
        return False
    has_sections = isinstance(content, dict) and {"target", "head", "data", "train", "dry_run"} <= content.keys()
    return has_sections and text.decode() == yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def run_overrides(in_force: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A run without a record has only all its settings. Its checkpoints know the head."""
    defaults = defaults | {"data.features": "stored"}  # as it was then, like most values of `export.dtype`
    changed = {key: value for key, value in in_force.items() if value != defaults.get(key)}
    return {key: value for key, value in changed.items() if not key.startswith(("head", "export.dtype"))}


def path_near(run: Path, name: str) -> str:
    """Such a run has its paths as they were typed, most likely in a folder above it."""
    candidates = (parent / Path(name).expanduser() for parent in run.parents)
    return next((str(path) for path in candidates if path.exists() or glob.glob(str(path), recursive=True)), name)  # noqa: PTH207


# Targets


def target_origin(name: str, folder: Path) -> dict[str, str | None]:
    """A head or a store without `origin` has only the model and the adapter as they were typed, joined in one name."""

    def find(typed: str) -> str | None:
        """A relative name was typed in this working directory or, most likely, in one above the run."""
        for start in (Path.cwd(), *folder.parents):
            if any((start / typed / file).is_file() for file in ("config.json", "adapter_config.json")):
                return os.path.normpath(start / typed)
        return None

    if whole := find(name):
        return {"model": whole, "adapter": None}
    model, _, adapter = name.partition(" + ")
    return {"model": find(model) or model, "adapter": (find(adapter) or adapter) if adapter else None}


# Checkpoints


def checkpoint_state(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no plan, so that is worked out again. Where it lacks these two settings, they were off."""
    if state["format_version"] > 1:
        return state
    settings = state["settings"]
    train = {"fitted_start": False, "freeze_output": False} | settings.get("train", {})
    return state | {"plan": None, "settings": settings | {"train": train}}


def checkpoint_optimizer(setting: str, tensor_names: list[str]) -> str:
    """A checkpoint without a plan does not say what `auto` chose, on whichever machine, but its state tells."""
    used_muon = any(name.endswith(":momentum") for name in tensor_names)
    return setting if setting != "auto" else "muon" if used_muon else "adamw"


def checkpoint_recipe_class(class_path: str) -> str:
    """In a checkpoint without a plan, a class of the user's had no recipe, not even its parent's."""
    return class_path if class_path.startswith("draftsmith.heads.") else "draftsmith.heads.base.Head"


def checkpoint_schedule(settings: dict[str, Any], seconds_done: float, share_done: float) -> dict[str, Any]:
    """A checkpoint without a plan does not say how much of the budget was training's, but its progress does."""
    train = settings["train"]
    seconds = settings["budget"] if train["max_steps"] else seconds_done / share_done
    return {"seconds": seconds, "max_steps": train["max_steps"], "max_epochs": train["max_epochs"]}


# Results


def trained_prompt_warnings(warnings: list[str]) -> list[str]:
    """Earlier releases measured on prompts that the head was trained on, and recorded that only as a warning."""
    return [warning for warning in warnings if "evaluation prompts occur in the head's training data" in warning]


# Stores


def store_key(key: dict[str, Any]) -> dict[str, Any]:
    """A key may name the version of the rule for synthetic prompts. New rows follow today's rule in any store."""
    if "data" not in key:
        return key
    return key | {"data": {name: value for name, value in key["data"].items() if name != "invention"}}


def one_answer_a_row(entries: list[Any], cut_lengths: dict[str, int] | None = None) -> list[Any]:
    """A store may hold an answer that a deadline cut, and beside it a later attempt to finish it. The furthest counts.

    `entries` are sorted. `cut_lengths` names rows whose cut answer of that length counts instead.
    """
    if not any(entry.cut for entry in entries):
        return entries
    kept = []
    for row, group in itertools.groupby(entries, key=lambda entry: entry.row):
        attempts = list(group)
        named = [entry for entry in attempts if entry.cut and entry.length == (cut_lengths or {}).get(str(row))]
        whole = [entry for entry in attempts if not entry.cut]
        furthest = max(attempts, key=lambda entry: entry.length)
        kept += named[:1] or whole or [turn for turn in attempts if turn.shard == furthest.shard]
    return kept


def answers_as_of(entries: list[Any], manifest: dict[str, Any], identity: str) -> list[Any]:
    """A run that began on cut answers goes on with them, although the store has finished them since."""
    return one_answer_a_row(entries, manifest.get("earlier_cut", {}).get(identity))


def drops_without_answer(dropped: dict[int, str], entries: list[Any]) -> dict[int, str]:
    """A failed attempt to finish a cut answer is noted as a drop, but the cut answer stays."""
    cut_rows = {entry.row for entry in entries if entry.cut}
    return {row: reason for row, reason in dropped.items() if row not in cut_rows}


def first_files(files: list[Any], digest: Callable[[list[Any]], str], stored: str) -> list[Any]:
    """A manifest without parts has only one digest of all of a source's files. Find those that give it, if any do.

    The first by name are tried, then the oldest, and then any, with ever more left out.
    """
    oldest_first = sorted(files, key=lambda file: file.path.stat().st_mtime)
    counts = range(len(files), 0, -1)
    by_name = (files[:count] for count in counts)
    by_age = (sorted(oldest_first[:count]) for count in counts)
    others = (list(subset) for count in counts for subset in itertools.combinations(files, count))
    subsets = itertools.islice(itertools.chain(by_name, by_age, others), 20_000)
    return next((subset for subset in subsets if digest(subset) == stored), [])


# Tunings


def tuning_setting(valid_for: dict[str, str]) -> dict[str, str]:
    """The native runtimes were called tuned."""
    return {key: value.replace("tuned", "native", 1) if key == "runtime" else value for key, value in valid_for.items()}
