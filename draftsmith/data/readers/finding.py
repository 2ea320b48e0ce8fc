"""Find the files that a source's path stands for: a file, a folder, a glob, or none for a hub data set."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from draftsmith.data.config import Source
from draftsmith.data.readers.recorded import recorded_files
from draftsmith.errors import UserError
from draftsmith.layout import GIVEN_PROMPTS
from draftsmith.ownership import is_ours, without_own_files
from draftsmith.paths import absolute

KINDS = ("jsonl", "ndjson", "json", "csv", "tsv", "txt", "parquet", "arrow")
#: What datasets' `save_to_disk` puts beside the rows, which are in Arrow files.
DATASETS_FILES = ("state.json", "dataset_info.json", "dataset_dict.json")
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # name, or owner/name


@dataclass(kw_only=True)
class ListedSource(Source):
    """A source that stands for exactly these files, in this order, whatever else its path matches today."""

    files: list[Path]


def kind_of(path: Path) -> str:
    """A file's ending in lower case, under any `.gz`: `jsonl` for `chats.JSONL.gz`."""
    uncompressed = path.name.lower().removesuffix(".gz")
    return Path(uncompressed).suffix.lstrip(".")


def source_files(source: Source) -> list[Path] | None:
    """The local files of a source, in the order of reading, or None for a hub data set.

    A file that is named outright is always read. A folder or a glob leaves out what draftsmith itself wrote.
    """
    if isinstance(source, ListedSource):
        return source.files
    name = str(source.path)
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        # A store stands for its prompts, unless the user has put files of their own into it.
        others = (file for file in path.iterdir() if not (file.match("shard-*") or is_ours(file)))
        stored = None if any(kind_of(file) in KINDS for file in others) else recorded_files(path)
        files = stored or _folder_files(path, source.split)
    elif HUB_NAME.fullmatch(name) and kind_of(path) not in KINDS:
        return None
    else:
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob takes no absolute pattern)
        files = _data_files(path, map(Path, matches))
    if not files:
        raise UserError(f"No data file was found at {name}. Check the path; draftsmith reads {', '.join(KINDS)}.")
    return sorted(files)


def _folder_files(folder: Path, split: str | None) -> list[Path]:
    """The data files at any depth that are not hidden. With `split`, those that have it in their path."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.name not in DATASETS_FILES)
    visible = (folder / name for name in names if not any(part.startswith(".") for part in name.parts))
    return [file for file in _data_files(folder, visible) if (split or "") in str(file.relative_to(folder))]


def _data_files(named: Path, paths: Iterable[Path]) -> list[Path]:
    """Those with a known ending, without draftsmith's own files. It is an error if only such are there."""
    files = [path for path in paths if path.is_file() and kind_of(path) in KINDS]
    kept = files if absolute(named).name == GIVEN_PROMPTS else without_own_files(files)
    if files and not kept:
        raise UserError(
            f"No data file was found at {named}, apart from a run's own, such as {min(files)}. "
            "Give the path of your prompts, or name a single file to have it read."
        )
    return kept
