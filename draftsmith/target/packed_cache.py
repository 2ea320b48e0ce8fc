"""Keep a model's packed weights on disk, so that a later start only maps them into memory.

An entry is a folder: `weights.bin` has the tensors back to back, and `index.json` says where each lies, with a
checksum. It is not safetensors, which can neither be written a tensor at a time nor align each to a cache line.
"""

import hashlib
import mmap
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from draftsmith.errors import UserError, first_line
from draftsmith.files import atomic, cache_folder, digest, read_json, write_json
from draftsmith.terminal import log

WEIGHTS = "weights.bin"
INDEX = "index.json"
ALIGNMENT = 64
#: A smaller model is packed in under a second, and is not worth a file.
FEWEST_CACHED_PARAMETERS = 25e6
#: The cache never takes the last of a disk.
SPARE_DISK_BYTES = 2e9
UNUSED_SECONDS = 30 * 24 * 3600

#: Named parts, such as one packed matrix, each with its named tensors.
Parts = dict[str, dict[str, Tensor]]
#: Takes one part.
Sink = Callable[[str, dict[str, Tensor]], None]
#: Packs a model, and gives each part to the sink as soon as it is made.
Packer = Callable[[Sink], None]


def pack_in_memory(pack: Packer) -> Parts:
    parts: Parts = {}
    pack(parts.__setitem__)
    return parts


def worth_caching(parameters: int) -> bool:
    return parameters >= FEWEST_CACHED_PARAMETERS and os.environ.get("DRAFTSMITH_PACKED_CACHE") != "0"


def load_cached(name: str, variant: object, key: object, pack: Packer) -> Parts:
    """The parts of the model `name`, which are packed first if need be. If they cannot be written, they stay in memory.

    `variant` tells this entry from the model's others. `key` is all else that it depends on, and another replaces it.
    """
    root = cache_folder() / "packed"
    readable = re.sub(r"[^\w.-]", "_", Path(name).name)[:60]
    folder = root / f"{readable}-{digest([name, variant])}"
    if parts := _read(folder, digest(key)):
        return parts
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Of several processes that start together, one packs and the others read what it wrote.
        with FileLock(root / ".lock"):
            return _read(folder, digest(key)) or _write(folder, digest(key), name, pack)
    except (OSError, UserError) as error:
        cause = error.__cause__ if isinstance(error, UserError) else error
        if not isinstance(cause, OSError):
            raise
    parts = pack_in_memory(pack)  # If it was the model's files that failed, this says so.
    advice = "Set XDG_CACHE_HOME to a folder with room."
    log.warning("Every start packs %s again, as %s cannot be written (%s). %s", name, root, first_line(cause), advice)
    return parts


def _read(folder: Path, key: str) -> Parts | None:
    """None if the entry is missing, stale or damaged."""
    try:
        index = read_json(folder / INDEX)
        if index["key"] != key or index["checksum"] != _checksum(folder, index["parts"]):
            return None
        parts = _map_parts(folder / WEIGHTS, index["parts"])
    except (UserError, OSError, KeyError):
        return None
    if os.access(folder, os.W_OK):
        os.utime(folder)  # It was last used now.
    return parts


def _write(folder: Path, key: str, model: str, pack: Packer) -> Parts:
    shutil.rmtree(folder, ignore_errors=True)
    _remove_unused(folder.parent)
    log.info("Packing %s for this processor, once.", model)
    places: dict[str, dict[str, Any]] = {}
    with atomic(folder) as scratch:
        scratch.mkdir()
        with (scratch / WEIGHTS).open("wb") as handle:

            def append(part: str, tensors: dict[str, Tensor]) -> None:
                places[part] = {}
                for name, tensor in tensors.items():
                    if shutil.disk_usage(scratch).free < tensor.nbytes + SPARE_DISK_BYTES:
                        raise OSError("the disk is too full")
                    places[part][name] = [str(tensor.dtype).removeprefix("torch."), tensor.shape, handle.tell()]
                    handle.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
                    handle.write(bytes(-handle.tell() % ALIGNMENT))

            pack(append)
        checksum = _checksum(scratch, places)
        write_json(scratch / INDEX, {"model": model, "key": key, "checksum": checksum, "parts": places})
    log.info("The packed weights take %.2f GB in %s.", (folder / WEIGHTS).stat().st_size / 1e9, folder)
    return _map_parts(folder / WEIGHTS, places)


def _checksum(folder: Path, places: dict[str, dict[str, Any]]) -> str:
    """Of every byte of an entry. XXH3 is about as fast as reading them from the system's cache."""
    with (folder / WEIGHTS).open("rb") as handle:
        return digest([places, hashlib.file_digest(handle, xxhash.xxh3_128).hexdigest()])


def _map_parts(path: Path, places: dict[str, dict[str, Any]]) -> Parts:
    """Processes that run one model share these pages, and the system may drop those that none is using."""
    with path.open("rb") as handle:
        mapping = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_COPY)

    def view(dtype: str, shape: list[int], offset: int) -> Tensor:
        count = torch.Size(shape).numel()
        return torch.frombuffer(mapping, dtype=getattr(torch, dtype), count=count, offset=offset).view(shape)

    return {part: {name: view(*place) for name, place in tensors.items()} for part, tensors in places.items()}


def _remove_unused(root: Path) -> None:
    """Drop the entries that have not been used for a month, and those of local models that are gone."""
    for index in root.glob(f"*/{INDEX}"):
        try:
            model = Path(read_json(index)["model"])
        except (UserError, KeyError):
            continue
        gone = model.is_absolute() and not model.exists()
        if gone or time.time() - index.parent.stat().st_mtime > UNUSED_SECONDS:
            shutil.rmtree(index.parent, ignore_errors=True)
    # Only a killed process leaves these, as the caller holds the lock.
    for partial in root.glob(".*.partial"):
        shutil.rmtree(partial, ignore_errors=True)
