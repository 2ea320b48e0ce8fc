"""Atomic writes, versioned JSON and folder locks."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from draftsmith.errors import UserError, explained

DIGEST_LENGTH = 16


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _finish(path: Path, mode: int) -> None:
    """Give a file, or a folder's files, their mode, and have the disk hold them before a rename makes them count."""
    files = path.rglob("*") if path.is_dir() else [path]
    for file in files:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
            # safetensors makes its files private, so that a server under another user could not read them.
            if stat.S_IMODE(file.stat().st_mode) != mode:
                file.chmod(mode)


def _writing(path: Path) -> AbstractContextManager[None]:
    fix = "Earlier files are intact. Free disk space or check permissions, then run the same command again."
    return explained(f"Could not write {path}", fix, OSError, SafetensorError)


def cache_folder() -> Path:
    """Where this user's compiled kernel and packed weights are kept. All of it can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftsmith"


def _aside(path: Path) -> Path:
    """Where a folder waits while it is replaced, as no rename can swap two folders."""
    return path.with_name(f".{path.name}.previous")


def recover(path: Path) -> None:
    """Put a folder back if its replacement was interrupted between the two renames."""
    if not path.exists() and _aside(path).exists():
        _aside(path).rename(path)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which replaces `path` only once it is whole."""
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove(scratch)
            # A new file shows the umask. Asking `os.umask` would change it for other threads meanwhile.
            scratch.touch()
            mode = stat.S_IMODE(scratch.stat().st_mode)
            scratch.unlink()
            yield scratch
            _finish(scratch, mode)
            if path.is_dir() and scratch.is_dir():
                _remove(_aside(path))
                path.rename(_aside(path))
            scratch.replace(path)
            _remove(_aside(path))
    finally:
        if scratch.exists():
            _remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """Read a JSON object; with `version`, refuse formats newer than that."""
    with explained(f"Could not read {path}", "Check the path, or restore the file.", OSError, ValueError):
        content = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(content, dict) or (version is not None and "format_version" not in content):
        raise UserError(f"{path} is not a file that draftsmith wrote. Check the path.")
    if version is not None and content["format_version"] > version:
        raise UserError(f"{path} has format version {content['format_version']}. Upgrade draftsmith to read it.")
    return content


def append_line(path: Path, record: Any) -> None:
    with _writing(path), path.open("a", encoding="utf-8") as log:
        log.write(json.dumps(record) + "\n")


def read_lines(path: Path) -> list[Any]:
    """The records of a log written by `append_line`, less a last line that was cut off."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            records.append(json.loads(line))
        except ValueError:
            raise UserError(f"{path}, line {number} is damaged. Remove that line.") from None
    return records


def write_lines(path: Path, records: list[Any]) -> None:
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def digest(content: Any) -> str:
    """A short hash of anything that JSON can hold. Stored keys are made with it, so it must never change."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:DIGEST_LENGTH]


def file_digest(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()[:DIGEST_LENGTH]


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    """Settings that differ between two nested mappings, in words."""
    found = []
    for key in sorted(old.keys() | new.keys()):
        was = old.get(key)
        now = new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            found += differences(was, now, f"{prefix}{key}.")
        elif digest(was) != digest(now):  # as JSON, where a tuple equals a list
            found.append(f"{prefix}{key} was {was}, now {now}")
    return found


def exclusive(folder: Path) -> AbstractContextManager[object]:
    """Keep other runs out of `folder`. The system releases the lock when a process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another run is using {folder}. Wait for it, or choose another folder.") from None
