"""Prompts that are handed over in memory. They are kept as files in the store, so that a later command can go on."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from draftsmith.data.config import DataConfig
from draftsmith.data.readers.formats import to_conversation
from draftsmith.data.readers.memory import records_of
from draftsmith.files import write_text
from draftsmith.layout import GIVEN_PROMPTS


def given_prompts_folder(store_folder: Path) -> Path:
    return store_folder / GIVEN_PROMPTS


def keep_prompts(prompts: Iterable[Any], folder: Path, config: DataConfig) -> Path | None:
    """Write those of the first `data.rows` prompts that `folder` does not hold yet to one new file, and return that."""
    files = sorted(folder.glob("*.jsonl"))
    held = Counter(line for file in files for line in file.read_text(encoding="utf-8").splitlines())
    new_lines = []
    for where, record in itertools.islice(records_of(prompts), config.rows):
        if not config.skips_broken_rows:
            to_conversation(where, record, config.columns)  # a broken row fails here, under its place in `prompts`
        # A data set may have columns that JSON lacks a type for, such as dates.
        line = json.dumps(record, default=str)
        if held[line]:
            held[line] -= 1
        else:
            new_lines.append(line + "\n")
    if not new_lines:
        return None
    number = int(files[-1].stem) + 1 if files else 1
    path = folder / f"{number:06d}.jsonl"
    write_text(path, "".join(new_lines))
    return path
