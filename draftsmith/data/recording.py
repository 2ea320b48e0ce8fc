"""A recording is a data store that a server adds to, and from which it removes the oldest shards.

The server writes the manifest once and then only whole shards, so a kill at any moment leaves a valid store.
Beside each shard lie its prompts as JSON Lines. What other weights recorded before lies in stores under `earlier/`.
"""

import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import ReadWriteLock, Timeout

from draftsmith.data.document import Document
from draftsmith.data.manifest import MANIFEST
from draftsmith.data.readers.recorded import EARLIER, prompts_beside, stores_in
from draftsmith.data.shards import write_shard
from draftsmith.data.sizes import bytes_per_token, size_in_words
from draftsmith.data.store import FROZEN, SHARDS, Store
from draftsmith.errors import UserError, explained
from draftsmith.files import differences, exclusive, write_text
from draftsmith.ownership import can_hold_store
from draftsmith.target.info import TargetInfo
from draftsmith.target.spec import TargetSpec
from draftsmith.target.vision.spans import spans_in
from draftsmith.terminal import log

#: The entry in a store's key that makes it a recording.
MARK = "recorded"
#: The folder of `serve.learn`.
LEARNED = "learned"
#: Training holds this lock for reading, and the server needs it for writing to remove a shard.
READERS_LOCK = ".readers"
#: What a killed writer may leave: our own scratch files, and safetensors'.
LEFTOVERS = (".shard-*.partial", ".tmp??????")
#: More than a shard's header takes, than a document's row of its index, and than the notes on an image's span.
SHARD_OVERHEAD = 1024
DOCUMENT_OVERHEAD = 64
SPAN_OVERHEAD = 384
#: A recording holds users' text, so only its owner may read it.
FOLDER_MODE = 0o700
SHARD_MODE = 0o600


def is_recording(store: Store) -> bool:
    return bool(store.key.get(MARK))


@contextmanager
def kept_whole(*paths: str | Path | None) -> Iterator[None]:
    """From those that are recordings, their servers remove nothing meanwhile."""
    with ExitStack() as stack:
        for folder in (Path(path).expanduser() for path in paths if path):
            if os.access(folder / READERS_LOCK, os.W_OK):
                stack.enter_context(stack.enter_context(_readers_lock(folder)).read_lock())
        yield


def _readers_lock(folder: Path) -> closing[ReadWriteLock]:
    return closing(ReadWriteLock(folder / READERS_LOCK, is_singleton=False))


@dataclass(frozen=True)
class RecordingPlan:
    """What a server is to record."""

    folder: Path
    key: dict[str, Any]
    """As `store_key` makes it."""
    layers: tuple[int, ...]
    limit: float
    """The most bytes in the folder."""

    @contextmanager
    def claimed(self, spec: TargetSpec) -> Iterator[None]:
        """Check that the folder is free or a recording of such a model, and keep other servers out of it."""
        # These are left if a start was interrupted.
        leftovers = [FROZEN, EARLIER, LEARNED] if (self.folder / READERS_LOCK).exists() else []
        if Store.exists(self.folder):
            self._check_store(Store(self.folder), spec)
        elif not can_hold_store(self.folder, *leftovers):
            raise UserError(f"{self.folder} holds files of yours. Give serve.record a new or empty folder.")
        self.folder.mkdir(mode=FOLDER_MODE, parents=True, exist_ok=True)
        problem = f"{self.folder} would hold users' text, and cannot be made private"
        with exclusive(self.folder):
            with explained(problem, "Give serve.record a folder of your own, such as a new one inside it.", OSError):
                self.folder.chmod(FOLDER_MODE)
                for shard in self.folder.glob("shard-*"):
                    shard.chmod(SHARD_MODE)
            yield

    def _check_store(self, store: Store, spec: TargetSpec) -> None:
        if not is_recording(store):
            raise UserError(
                f"{self.folder} is a data store that no server recorded, and recording would remove its rows. "
                "Give serve.record a new or empty folder."
            )
        if store.spec.shape != spec.shape:
            raise UserError(
                f"{self.folder} was recorded from {store.spec.name}, which has other shapes than {spec.name}. "
                "Give serve.record another folder."
            )

    def changes_since(self, store: Store) -> list[str]:
        """Why new rows do not belong in this store. Features in another precision serve training just as well."""
        target = self.key["target"] | {"dtype": store.key["target"]["dtype"]}
        data = store.key["data"] | {"top_k": self.key["data"]["top_k"]}
        changes = differences(store.key, store.key | {"target": target, "data": data})
        if not set(self.layers) <= set(store.layers):
            changes.append(f"it holds the layers {list(store.layers)}, and {list(self.layers)} are needed")
        return changes


class Recording:
    """Adds shards to a claimed folder, within its limit. It is for one thread at a time."""

    def __init__(self, plan: RecordingPlan, target: TargetInfo) -> None:
        self.folder = plan.folder
        (self.folder / READERS_LOCK).touch()  # also in a copy of the folder, which may lack hidden files
        if Store.exists(self.folder) and (changes := plan.changes_since(Store(self.folder))):
            self._set_aside(Store(self.folder), changes)
        if not Store.exists(self.folder):
            Store.create(self.folder, target.spec, target.frozen, plan.key | {MARK: True}, plan.layers)
        for pattern in LEFTOVERS:
            for path in self.folder.glob(pattern):
                path.unlink()

        *earlier, store = stores = [Store(folder) for folder in stores_in(self.folder)]
        self.layers = store.layers
        self.top_k: int = store.key["data"]["top_k"]
        # Counted through all stores, so that no shard takes a name that another has had.
        self.next_row = max((row for one in stores for row in one.rows_done), default=-1) + 1
        #: Those that the store began with, and all that it has been given since.
        self.supervised_tokens: int = store.counts()["supervised_tokens"]
        self._token_bytes = bytes_per_token(store.spec, self.layers, self.top_k)
        #: The bytes that shards may take.
        self.room = plan.limit - _size(self.folder / FROZEN, self.folder / MANIFEST)
        #: What may be removed, oldest first, with its bytes: shards, and after an earlier store's last the store.
        self._removable: deque[tuple[list[Path], int]] = deque()
        self._used = 0
        for one in stores:
            for shard in sorted(one.folder.glob(SHARDS)):
                self._count([prompts_beside(shard), shard])
            if one in earlier:
                self._count([one.folder / MANIFEST, one.folder / FROZEN])
        self._check_room(plan.limit)

    def document_bytes(self, tokens: list[int]) -> int:
        images = sum(len(span.image.data) * (span.first == 0) + SPAN_OVERHEAD for span in spans_in(tokens).values())
        return len(tokens) * self._token_bytes + DOCUMENT_OVERHEAD + images

    def write(self, documents: list[Document], prompts: str) -> bool:
        """False if there is no room, as training is reading the shards that would have to go."""
        needed = SHARD_OVERHEAD + len(prompts) + sum(self.document_bytes(one.tokens) for one in documents)
        if self._used + needed > self.room and not self._remove_oldest(needed):
            return False
        path = write_shard(self.folder, documents, dropped={}, rank=0, seconds=0.0)
        self.supervised_tokens += sum(document.supervised_tokens for document in documents)
        self._count([prompts_beside(path), path], unwritten=len(prompts))
        path.chmod(SHARD_MODE)
        write_text(prompts_beside(path), prompts)
        prompts_beside(path).chmod(SHARD_MODE)
        return True

    def _count(self, files: list[Path], unwritten: int = 0) -> None:
        size = _size(*files) + unwritten
        self._removable.append((files, size))
        self._used += size

    def _set_aside(self, store: Store, changes: list[str]) -> None:
        """Its features are of no use for the new target, but its prompts are. A kill leaves two valid stores."""
        numbers = [int(folder.name) for folder in stores_in(self.folder)[:-1]]
        aside = self.folder / EARLIER / f"{max(numbers, default=0) + 1:04d}"
        try:
            with _readers_lock(self.folder) as lock, lock.write_lock(timeout=0):
                if store.entries:
                    aside.mkdir(parents=True, exist_ok=True)
                    shutil.copy(self.folder / FROZEN, aside)
                    store.write_manifest_in(aside)
                    for path in sorted(self.folder.glob("shard-*")):
                        path.rename(aside / path.name)
                    log.info("The rows of %s are now in %s, as %s.", store.spec.name, aside, "; ".join(changes))
                (self.folder / MANIFEST).unlink()
        except Timeout:
            raise UserError(
                f"A run is reading {self.folder}, whose rows would have to move, as they are of {store.spec.name}. "
                "Wait for it, or give serve.record another folder."
            ) from None

    def _check_room(self, limit: float) -> None:
        if self.room <= SHARD_OVERHEAD:
            raise UserError(
                f"serve.record_gb={limit / 1e9:g} leaves no room for conversations beside the model's embedding, "
                f"which takes {size_in_words(limit - self.room)}. Raise it."
            )
        if sum(size for files, size in self._removable if files[-1].match(SHARDS)) > self.room:
            # A forgotten setting must not cost most of a recording.
            raise UserError(
                f"{self.folder} holds {size_in_words(limit - self.room + self._used)}, which is more than "
                f"serve.record_gb={limit / 1e9:g}. Raise that, or delete the shards with the lowest numbers."
            )

    def _remove_oldest(self, needed: int) -> bool:
        try:
            with _readers_lock(self.folder) as lock, lock.write_lock(timeout=0):
                while self._removable and self._used + needed > self.room:
                    files, size = self._removable[0]
                    for file in files:
                        file.unlink(missing_ok=True)
                    with suppress(OSError):  # Only an earlier store's folder is ever left empty.
                        file.parent.rmdir()
                    self._removable.popleft()
                    self._used -= size
        except Timeout:
            return False
        return True


def _size(*files: Path) -> int:
    return sum(file.stat().st_size for file in files if file.exists())
