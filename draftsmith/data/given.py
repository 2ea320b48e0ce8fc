"""Prompts that are handed over in memory. They are kept as files in the store, so that a later command can go on."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from draftsmith.data.config import DataConfig
from draftsmith.data.readers.formats import Conversation, to_conversation
from draftsmith.data.readers.images import with_image_files
from draftsmith.data.readers.messages import is_message
from draftsmith.data.readers.rows import Record, from_python
from draftsmith.data.sources import broken_row
from draftsmith.errors import UserError
from draftsmith.files import write_text
from draftsmith.layout import GIVEN_PROMPTS
from draftsmith.target.messages import images_of

MESSAGE = '{"role": "user", "content": "Hi"}'
ACCEPTED = f'strings, lists of messages such as [{MESSAGE}], or rows such as {{"prompt": "Hi"}}'


def given_prompts_folder(store_folder: Path) -> Path:
    return store_folder / GIVEN_PROMPTS


def keep_prompts(prompts: Iterable[Any], folder: Path, config: DataConfig) -> Path | None:
    """Write those of the first `data.rows` prompts that `folder` does not hold yet to one new file, and return that."""
    lines = Counter[str]()
    for where, record in itertools.islice(records_of(prompts), config.rows):
        try:
            row = to_conversation(where, record, config.columns)  # a broken row fails here, under its place
        except UserError as error:
            row = broken_row(error, config.skips_broken_rows)
        if isinstance(row, Conversation) and (images := images_of(row.messages)):
            record = with_image_files(record, images, folder)
        # A data set may have columns that JSON lacks a type for, such as dates.
        lines[json.dumps(record, default=str)] += 1
    files = sorted(folder.glob("*.jsonl"))
    lines -= Counter(line for file in files for line in file.read_text(encoding="utf-8").splitlines())
    if not lines:
        return None
    number = int(files[-1].stem) + 1 if files else 1
    path = folder / f"{number:06d}.jsonl"
    write_text(path, "".join(f"{line}\n" for line in lines.elements()))
    return path


def records_of(prompts: Iterable[Any]) -> Iterator[Record]:
    """A record for each string, list of messages or row."""
    _check_container(prompts)
    is_arrow = any(base.__module__.startswith("datasets.") for base in type(prompts).__mro__)
    index = None
    for index, item in enumerate(prompts):
        where = f"prompts[{index}]"
        row = from_python(_as_row(where, item), is_arrow)
        if isinstance(row, UserError):
            raise UserError(f"{where}: {row}.")
        yield where, row
    if index is None:
        raise UserError("prompts is empty. Pass at least one prompt. A generator can be read only once.")


def _check_container(prompts: object) -> None:
    """Refuse what can be iterated but would give characters, keys or column names in place of prompts."""
    # Classes are told by name, because importing datasets or pandas takes seconds.
    class_names = {base.__name__ for base in type(prompts).__mro__}
    if isinstance(prompts, os.PathLike):
        raise UserError(f"prompts is a path. To read a file, set data.path={os.fspath(prompts)} or eval.path.")
    if isinstance(prompts, str | bytes):
        raise UserError("prompts is one string. Put it in a list. To read a path, set data.path or eval.path.")
    if isinstance(prompts, Mapping) and class_names & {"DatasetDict", "IterableDatasetDict"}:
        splits = ", ".join(map(str, prompts))
        raise UserError(f'prompts holds whole splits ({splits}). Choose one, as in prompts["train"].')
    if isinstance(prompts, Mapping):
        raise UserError("prompts is one dict. Put a row in a list, or columns in datasets.Dataset.from_dict(columns).")
    if "DataFrame" in class_names:
        raise UserError('prompts is a DataFrame. Pass frame.to_dict("records"), or one column, as in frame["prompt"].')
    if not isinstance(prompts, Iterable) and not hasattr(prompts, "__getitem__"):
        raise UserError(f"prompts is of type {type(prompts).__name__}. Pass a list of {ACCEPTED}.")


def _as_row(where: str, item: Any) -> Mapping[str, Any]:
    match item.tolist() if hasattr(item, "tolist") else item:
        case str(text):
            return {"prompt": text}
        case Mapping() if is_message(dict(item)) and "prompt" not in item and "messages" not in item:
            raise UserError(f"{where} is one message. To pass one conversation, put it in a list, as in [messages].")
        case Mapping():
            return item
        case [] | [Mapping(), *_]:
            return {"messages": item}
        case int() | [int(), *_]:
            raise UserError(f"{where} holds token ids. Pass text, as in tokenizer.decode(ids).")
        case [*_]:
            raise UserError(f"{where} is a list, but not of messages. Write each message as {MESSAGE}.")
    raise UserError(f"{where} is of type {type(item).__name__}. Pass {ACCEPTED}.")
