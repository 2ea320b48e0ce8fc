"""Tell the files that draftsmith wrote from a user's data, as a run may lie inside a folder of prompts."""

import functools
import json
from pathlib import Path

from draftsmith.layout import GIVEN_PROMPTS, RunFolder
from draftsmith.paths import absolute

# A store's manifest and a checkpoint's state, which are recognised wherever they lie.
SELF_DESCRIBING_NAMES = ("manifest.json", "state.json")
# Far more than any JSON file of a run. A user's large file of the same name is never read whole.
MAX_OWN_JSON_BYTES = 32 * 2**20


def without_own_files(files: list[Path]) -> list[Path]:
    """The files that are neither a store's manifest nor one of a run's outputs."""
    patterns = _output_patterns()
    is_run = functools.cache(_is_run)

    def is_own(file: Path) -> bool:
        if file.name in SELF_DESCRIBING_NAMES and _has_format_version(file):
            return True
        if is_given_prompts(file.parent):
            return True
        # Links are not followed: a run's checkpoints may be a link to another disk.
        path = absolute(file)
        for folder in path.parents:
            if is_run(folder):
                inside = path.relative_to(folder)
                if any(_lies_under(inside, pattern) for pattern in patterns):
                    return True
        return False

    return [file for file in files if not is_own(file)]


def is_given_prompts(folder: Path) -> bool:
    """Whether this is where a store keeps the prompts that it was handed in memory."""
    return absolute(folder).name == GIVEN_PROMPTS


def _output_patterns() -> list[Path]:
    """The files and folders that a run writes, relative to the run, with `*` for a part that varies."""
    run = RunFolder(Path())
    named = [getattr(run, name) for name, member in vars(RunFolder).items() if isinstance(member, property)]
    # The store is called data/, as many users' own folders are. Only its manifest could be taken for rows.
    named.remove(run.store)
    return [*named, run.eval_journal("*"), run.export("*")]


def _lies_under(path: Path, pattern: Path) -> bool:
    """Whether a relative path is, or is inside, what the pattern names."""
    start = Path(*path.parts[: len(pattern.parts)])
    return start.match(str(pattern))


def _is_run(folder: Path) -> bool:
    """A folder without a record is still a run if any stage has left its own file there."""
    run = RunFolder(folder)
    signs = [run.record, run.head / "config.json", run.store / "manifest.json", run.tuning, run.results]
    if any(_has_format_version(sign) for sign in signs):
        return True
    return any(_has_format_version(state) for state in run.checkpoints.glob("step-*/state.json"))


def _has_format_version(path: Path) -> bool:
    """Whether the file is one JSON object with the key that all of draftsmith's formats have."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_OWN_JSON_BYTES:
            return False
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and "format_version" in content
