"""Which files and rows a store has read, so that new ones can be added and no old row is made again."""

import glob
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from draftsmith import migrations
from draftsmith.data.config import DataConfig, Source
from draftsmith.data.manifest import PART_ROWS, Part
from draftsmith.data.readers.finding import ListedSource, source_files
from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.data.sources import Row, count_rows, mix, row_digest
from draftsmith.data.store import Store
from draftsmith.data.turns import without_repeats
from draftsmith.errors import UserError
from draftsmith.files import DIGEST_LENGTH, digest, file_digest
from draftsmith.paths import anchored
from draftsmith.target.vision.image import read_image

OTHER_STORE = "another output_dir or data.store. To train on the store as it is, add data.path=null."


class LocalFile(NamedTuple):
    """A file that a source names. It counts by its content, so a store outlives moving it."""

    path: Path
    name: str
    digest: str


class Inputs:
    """The sources in the settings, and the files that they name today."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.sources = config.sources
        self.paths = [anchored(source.path) for source in self.sources]
        self.files = [_local_files(source) for source in self.sources]

    def identity(self) -> dict[str, dict[str, Any]]:
        """The sources as a new store's key has them."""
        described = {}
        for index, (source, files) in enumerate(zip(self.sources, self.files, strict=True)):
            settings = {key: value for key, value in asdict(source).items() if key != "streaming"}
            path = _content_name(files) if files else source.path
            described[str(index)] = settings | {"path": path or "invented"}
        return described

    def identity_beside(self, store: Store, parts: list[Part]) -> dict[str, dict[str, Any]]:
        """Like `identity`, but a source that continues the store's own goes by the store's name for it."""
        described = self.identity()
        stored = store.key["data"]["sources"]
        for index, files in enumerate(self.files):
            known = self._known_files(parts, index)
            shares_a_file = any(file.digest in known for file in files or [])
            # Old logs may have been deleted, all of them.
            same_path = files and any(part.paths == self.paths for part in parts)
            if str(index) in stored and (shares_a_file or same_path):
                described[str(index)]["path"] = stored[str(index)]["path"]
        return described

    def first_part(self) -> Part:
        return self._part_of(self.files, first_row=0)

    def parts_of(self, store: Store) -> list[Part]:
        parts = [replace(part) for part in store.manifest.parts]
        if not any(part.first_row == 0 for part in parts) and (first := self._unlisted_first_part(store)):
            parts.insert(0, first)
        return parts

    def new_part(self, store: Store, parts: list[Part]) -> Part | None:
        """A part for the files that the store has not seen, if there are any."""
        new_files = []
        old_folders: set[Path] = set()
        sizes = {content: size for part in parts for content, size in part.sizes.items()}
        for index, files in enumerate(self.files):
            known = self._known_files(parts, index)
            new_files.append(files and _unseen(files, known, sizes, store))
            old_folders |= {file.path.parent for file in files or [] if file.digest in known}
        _refuse_changed_images(store, old_folders)
        if not any(new_files):
            return None
        part = self._part_of(new_files, first_row=max((part.first_row for part in parts), default=0) + PART_ROWS)
        return replace(part, rows_before=len(store.rows_done), seconds_before=store.seconds)

    def sources_of(self, part: Part) -> list[Source]:
        """Those that a part draws from. A hub data set belongs to the first part, and synthetic prompts to each.

        Empty unless all of its files are at hand, without which its rows cannot be numbered.
        """
        if [files is None for files in part.files] != [files is None for files in self.files]:
            return []
        sources: list[Source] = []
        for source, wanted, present in zip(self.sources, part.files, self.files, strict=True):
            path_of = {file.digest: file.path for file in present or []}
            if wanted:
                if not set(wanted.values()) <= path_of.keys():
                    return []
                sources.append(ListedSource(**vars(source), files=[path_of[content] for content in wanted.values()]))
            elif wanted is None and (part.first_row == 0 or not source.path):
                sources.append(source)
        return sources

    def _part_of(self, files: list[list[LocalFile] | None], first_row: int) -> Part:
        sizes = {file.digest: file.path.stat().st_size for some in files for file in some or []}
        return Part(first_row, [_digests_by_name(some) for some in files], self.paths, sizes, shuffled=True)

    def _known_files(self, parts: list[Part], index: int) -> dict[str, str]:
        """The names, by digest, of all that the store has read of one source."""
        read = [part.files[index] or {} for part in parts if len(part.files) == len(self.sources)]
        return {content: name for files in read for name, content in files.items()}

    def _unlisted_first_part(self, store: Store) -> Part | None:
        """That of a manifest without parts, if its files are at hand."""
        stored_names = [source["path"] for source in store.key["data"]["sources"].values()]
        if len(stored_names) != len(self.sources):
            return None
        part = Part(0, [], self.paths)
        for source, files, name in zip(self.sources, self.files, stored_names, strict=True):
            found = files and migrations.first_files(files, _content_name, name)
            if (_content_name(found) if found else source.path or "invented") != name:
                return None
            part.files.append(_digests_by_name(found))
        return part


def _local_files(source: Source) -> list[LocalFile] | None:
    paths = source_files(source) if source.path else None
    if paths is None:
        return None
    # Names count from the folder that the source names, or from the last one before a glob's first wildcard.
    named = Path(str(source.path)).expanduser()
    root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), named.parts))
    if named.exists():
        root = named if named.is_dir() else named.parent
    return [LocalFile(path, path.relative_to(root).as_posix(), file_digest(path)) for path in paths]


def _content_name(files: list[LocalFile]) -> str:
    return f"content {digest([file.digest for file in files])}"


def _digests_by_name(files: list[LocalFile] | None) -> dict[str, str] | None:
    return None if files is None else {file.name: file.digest for file in files}


def _unseen(files: list[LocalFile], known: dict[str, str], sizes: dict[str, int], store: Store) -> list[LocalFile]:
    """Reading an edited file as a new one would store most of its rows twice. A rotated log has only a new name."""
    unseen = [file for file in files if file.digest not in known]
    gone = known.keys() - {file.digest for file in files}
    # Of the files that have had a name, the latest counts.
    latest = {name: content for content, name in known.items()}
    gone_sizes = sorted({sizes[content] for content in gone if sizes.get(content)})
    for file in unseen:
        # A log is often appended to, and then renamed.
        if latest.get(file.name) in gone or gone & _prefix_digests(file.path, gone_sizes):
            advice = f"Put new rows in a file of their own, which is then added, or choose {OTHER_STORE}"
            raise UserError(f"{file.path} has changed since {store.folder} read it. {advice}")
    return unseen


def _refuse_changed_images(store: Store, folders: set[Path]) -> None:
    """The digest of a file in `folders` does not cover the images that it names. Those that are gone do no harm."""
    digests = defaultdict(set)
    for span in (span for entry in store.entries for span in entry.images if span.path):
        digests[span.path].add(span.digest)
    for path, stored in digests.items():
        found = {image.digest for folder in folders if not (image := read_image(path, folder)).fault}
        if found - stored and stored - found:
            raise UserError(f"The image {path!a} has changed since {store.folder} read it. Choose {OTHER_STORE}")


def _prefix_digests(path: Path, sizes: list[int]) -> set[str]:
    """What `file_digest` would give for the file's first bytes, for each of the ascending `sizes`."""
    digests = set()
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        for size in sizes:
            while block := file.read(min(2**20, size - file.tell())):
                hashed.update(block)
            digests.add(hashed.hexdigest()[:DIGEST_LENGTH])
    return digests


class Backlog:
    """The rows that the sources have and the store lacks. Counting them finds a bad file before any long work."""

    def __init__(self, inputs: Inputs, parts: list[Part], store: Store | None) -> None:
        self.inputs = inputs
        #: All of the store's parts, those that are complete or whose files are gone included.
        self.parts = parts
        self.store = store
        #: The rows that the store has.
        self.done = store.rows_done if store else set()
        #: How many rows are unread. None if the sources are endless, or too large to count.
        self.size: int | None = 0
        self._open = []
        # The newest come first, as they are most like the traffic to come.
        for part in reversed(parts):
            done = sum(part.first_row <= row < part.first_row + PART_ROWS for row in self.done)
            if part.rows == done or not (sources := inputs.sources_of(part)):
                continue
            self._open.append((part, sources))
            part.rows = part.rows or count_rows(sources, inputs.config.skips_broken_rows)
            self.size = None if part.rows is None or self.size is None else self.size + part.rows - done

    def rows(self, seed: int) -> Iterator[tuple[int, Row]]:
        """The unread rows, each with its number.

        One that repeats an earlier row is dropped, even if that row's file is gone. It would be made twice, and a
        held-out row could have a twin in training. Every process sees all rows, so all agree on which came first.
        """
        config = self.inputs.config
        first_rows = {digest: row for row, digest in self.store.digests.items()} if self.store else {}
        prompts: set[int] = set()
        for part, sources in self._open:
            for row, content in enumerate(mix(sources, seed, config.skips_broken_rows, part.shuffled), part.first_row):
                if isinstance(content, Conversation) and first_rows.setdefault(row_digest(content, config), row) != row:
                    content = Dropped("duplicate")
                if isinstance(content, Conversation) and config.regenerate and not config.temperature:
                    content = without_repeats(content, prompts)
                if row not in self.done:
                    yield row, content
