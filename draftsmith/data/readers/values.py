"""The values in a row: text, lists and objects, however a table or a log holds them.

The UserErrors raised here are clauses. `formats.to_conversation` makes sentences of them.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any

from draftsmith.errors import UserError
from draftsmith.target.messages import PART_SEPARATOR, part_text

OBJECT_AS_TEXT = re.compile(r'\s*\{\s*"')


def normal_key(key: object) -> str:
    return str(key).strip().lower()


def is_null(value: object) -> bool:
    """Arrow fills the keys that a row lacks with null, and pandas with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def fields_of(record: dict[Any, Any]) -> dict[str, Any]:
    """The values that are not null, under keys in lower case."""
    pairs = [(normal_key(key), value) for key, value in record.items() if not is_null(value)]
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise UserError("two keys differ only in letter case. Remove one")
    return fields


def first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def decoded(value: Any) -> Any:
    """Tables hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise UserError(f"{value[:40]!r} should be JSON. Mend the row") from None


def as_object(value: Any) -> dict[Any, Any] | None:
    """The object that a value is, or holds as JSON text."""
    if isinstance(value, str) and OBJECT_AS_TEXT.match(value):
        with suppress(ValueError):
            return json.loads(value)
    return value if isinstance(value, dict) else None


def as_list(value: Any, name: str) -> list[Any]:
    items = decoded(value or [])
    if not isinstance(items, list | tuple):
        raise UserError(f"the {name} should be a list")
    return list(items)


def list_or_value(value: Any) -> Any:
    """For a cell that may hold a list as JSON text, or one item as it is."""
    return decoded(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


def as_text(content: Any) -> str:
    """A string, a number, null or a list of text parts, as one string."""
    if isinstance(content, list | tuple):
        if content and all(isinstance(item, int) for item in content):
            raise UserError("token ids stand where text should. Decode them, as in tokenizer.decode(ids)")
        texts = (part_text(fields_of(part)) if isinstance(part, dict) else as_text(part) for part in content)
        return PART_SEPARATOR.join(texts)
    if isinstance(content, dict):
        raise UserError(
            "an object stands where text should. Map the text inside it, as in data.columns.prompt=<column>.<key>"
        )
    if isinstance(content, bytes):
        return content.decode(errors="surrogateescape")
    return "" if is_null(content) else str(content)
