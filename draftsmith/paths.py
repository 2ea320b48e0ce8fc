"""Paths that still hold from another working directory, and after a folder is moved."""

import os
from pathlib import Path
from typing import overload


def absolute(path: str | Path) -> Path:
    """Links are not followed: a hub cache and a `latest` link name a thing better than what they point to."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


@overload
def anchored(name: str) -> str: ...
@overload
def anchored(name: None) -> None: ...
def anchored(name: str | None) -> str | None:
    """The absolute path of a name that is on disk. Any other, such as a hub id, stays as it is."""
    if name and os.path.exists(path := absolute(name)):  # noqa: PTH110
        return str(path)
    return name


def relocated(name: str, saved_in: Path, now_in: Path) -> str:
    """Where a path is today, if a file in `saved_in` recorded it and that folder is now `now_in`.

    A path that is gone has probably moved along with the folder, so it is sought at the same place relative to it.
    """
    path = Path(name)
    if not path.is_absolute() or path.exists():
        return name
    moved = absolute(now_in / os.path.relpath(path, saved_in))
    return str(moved) if moved.exists() else name
