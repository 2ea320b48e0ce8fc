"""Tell draftsmith's files from a user's. A fine-tuning folder often has the very same names, so content decides."""

import functools
from pathlib import Path

from draftsmith.errors import UserError
from draftsmith.layout import GIVEN_PROMPTS, RunFolder
from draftsmith.paths import absolute

#: What each of our files has near its start. The rest is not read, so that a damaged one is still known.
MARKS = {
    "draftsmith.json": ('"format_version"', '"settings"'),
    "manifest.json": ('"format_version"', '"target"'),
    "state.json": ('"format_version"', '"progress"'),
    "config.json": ('"format_version"', '"_target_"'),
    "tuning.json": ('"format_version"', '"valid_for"'),
    "results.json": ('"format_version"', '"environment"', '"target_fingerprint"'),
    "metrics.jsonl": ('{"step": ', '"accuracy": [', '"gradient_norm": '),
    "rounds.jsonl": ('{"question": ', ', "turn": ', ', "category": '),
    "report.html": ("<title>draftsmith: ",),
    "report.md": ("<!-- draftsmith report -->",),
    "job.json": ('"format_version"', '"swept"'),
    "README.md": ("- draftsmith",),  # a tag of an export's card
}
OPENING_BYTES = 4096
HEAD_FILES = ("config.json", "model.safetensors", ".DS_Store")  # macOS leaves the last wherever one looks


def is_ours(path: Path, *more_marks: str) -> bool:
    """Whether draftsmith wrote this file."""
    if path.name not in MARKS or not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(OPENING_BYTES)
    return all(mark.encode() in opening for mark in (*MARKS[path.name], *more_marks))


def holds_only(folder: Path, *patterns: str) -> bool:
    """Whether `folder` is a folder, and all its entries match one of the glob `patterns`."""
    return folder.is_dir() and all(any(map(entry.match, patterns)) for entry in folder.iterdir())


def refuse_foreign(folder: RunFolder, *paths: Path) -> None:
    """Raise if one of `paths`, which a stage is about to write, holds something that draftsmith did not write."""
    foreign = [str(path.relative_to(folder.root)) for path in paths if path.exists() and not _may_replace(folder, path)]
    if foreign:
        raise UserError(
            f"{folder.root} holds {', '.join(foreign)}, which draftsmith did not write and will not replace. "
            f"Choose another output_dir, such as {folder.root / 'draft'}, or move what is yours."
        )


def _may_replace(folder: RunFolder, path: Path) -> bool:
    if path == folder.head:  # It is replaced as a whole, so it must hold nothing else.
        config = path / "config.json"
        return holds_only(path, *HEAD_FILES) and (not config.exists() or is_ours(config))
    if path == folder.checkpoints:
        return holds_only(path, ".*", "step-" + "[0-9]" * 9)
    if path == folder.proxy:
        return holds_only(path, ".*") or is_ours(RunFolder(path).record)
    is_blank_log = path == folder.metrics and path.is_file() and not path.stat().st_size
    return is_blank_log or is_ours(path)


def can_hold_store(folder: Path, *leftovers: str) -> bool:
    """A store needs a folder of its own. `leftovers` are what an interrupted start may have left there."""
    return (
        not folder.exists() or (folder / "manifest.json").exists() or holds_only(folder, ".*", "lost+found", *leftovers)
    )


def without_own_files(files: list[Path]) -> list[Path]:
    """The files that are a user's data, as a run or a store may lie inside a folder of prompts."""
    is_run = functools.cache(_is_run)

    def is_own(file: Path) -> bool:
        # Links are not followed: a run's checkpoints may be a link to another disk.
        path = absolute(file)
        if path.parent.name == GIVEN_PROMPTS or (path.name in ("manifest.json", "state.json") and is_ours(path)):
            return True
        return any(is_run(root) and RunFolder(root).is_output(path) for root in path.parents)

    return [file for file in files if not is_own(file)]


def _is_run(root: Path) -> bool:
    """A folder without a record is still a run if any stage has left its own file there."""
    run = RunFolder(root)
    signs = [run.record, run.head / "config.json", run.store / "manifest.json", run.tuning, run.results]
    try:
        return any(map(is_ours, [*signs, *run.checkpoints.glob("step-*/state.json")]))
    except PermissionError:  # in a folder above the user's own
        return False
