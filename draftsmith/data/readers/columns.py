"""Find the parts of a row among its columns, which a request log may nest."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from draftsmith.data.readers.messages import holds_messages
from draftsmith.data.readers.values import as_object, fields_of, is_null, list_or_value, normal_key
from draftsmith.errors import UserError
from draftsmith.target.messages import IMAGE_KEYS, NotText

# For each part of a row, the keys that may hold it.
KEYS = {
    "messages": ("messages", "conversations", "conversation", "contents"),
    "turns": ("turns",),
    "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "problem", "query"),
    "input": ("input", "context"),
    "answer": ("completion", "response", "output", "answer", "solution"),
    "text": ("text",),
    "images": IMAGE_KEYS,
    "tools": ("tools",),
    "documents": ("documents",),
    "template_args": ("chat_template_kwargs",),
    "category": ("category",),
}
# Keys that hold a part only where none of its usual keys does.
SECOND_KEYS = {"answer": "chosen", "tools": "functions"}
# The parts that can hold a row's prompt. Each stands for another layout.
LAYOUT_PARTS = {"messages", "turns", "prompt", "text"}
PROMPT_KEYS = {*KEYS["messages"], *KEYS["turns"], *KEYS["prompt"]}
# Where logs and batch files keep the request. Any other place must be mapped.
REQUEST_KEYS = ("request", "body", "request_body", "payload", "params", "input")
# A request's own fields that servers pass to the chat template.
TEMPLATE_FIELDS = ("reasoning_effort", "enable_thinking")
# Those that constrain its answer. A data set's own `regex` may well be an answer, so it counts only beside messages.
GRAMMAR_FIELDS = ("response_format", "regex")


class RowColumn(NamedTuple):
    """A value, and the keys that lead to it."""

    path: tuple[str, ...]
    value: Any

    @property
    def name(self) -> str:
        return ".".join(self.path)


def prompt_columns(mapping: dict[str, str]) -> set[str]:
    """The names, in lower case, of the columns that may hold a prompt or are mapped."""
    mapped = {normal_key(name) for name in mapping.values()}
    built_in = {*PROMPT_KEYS, *REQUEST_KEYS, *KEYS["input"], *KEYS["text"], SECOND_KEYS["answer"]}
    return built_in | mapped | {_dotted(name).partition(".")[0] for name in mapped}


class Columns:
    """A row's parts. Those that `take` hands out count as used, and all other columns as left out."""

    def __init__(self, record: dict[Any, Any], mapping: dict[str, str]) -> None:
        self.mapping = mapping
        self.root = root = RowColumn((), record)
        found = {part: _follow(root, _dotted(normal_key(name))) for part, name in mapping.items()}
        mapped = {part: column for part, column in found.items() if column and column.value is not None}
        #: The mapped columns that this row lacks. One that is null is only empty.
        self.missing = [name for part, name in mapping.items() if not found[part]]
        self.has_null_prompt = any(found.get(part) and part not in mapped for part in LAYOUT_PARTS)
        # The object that holds the prompt also holds the tools and the template's arguments.
        if mapping.keys() & LAYOUT_PARTS:
            request = next((column.path[:-1] for part, column in mapped.items() if part in LAYOUT_PARTS), ())
        else:
            request = (_request_in(root) or root).path
        columns = _opened(root, request)
        #: By key, the values of the row's columns and of its request's, which hide any of the same name.
        self.fields = {key: column.value for key, column in columns.items()}
        self.listing = ", ".join(column.name for column in columns.values())[:300]
        self.is_request = "model" in columns
        if mapping and len(self.missing) == len(mapping):
            raise UserError(f"none of the mapped columns is among {self.listing}. Check the mapping")
        self.parts = self._with_usual_parts(mapped, columns)
        self.used: dict[str, RowColumn] = {}

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def peek(self, part: str) -> Any:
        return self.parts[part].value if part in self.parts else None

    def take(self, part: str) -> Any:
        if part in self.parts:
            self.used[part] = self.parts[part]
        return self.peek(part)

    def take_optional(self, part: str, read: Callable[[Any], list[Any]]) -> list[Any]:
        """A column may have a part's usual name and hold something else. Unless it is mapped, it is then left out."""
        try:
            items = read(self.peek(part))
        except UserError as error:
            if part in self.mapping or isinstance(error, NotText):
                raise
            return []
        if items:
            self.take(part)
        return items

    def left_out(self) -> list[str]:
        """The names of the columns that hold something and were not taken."""
        return list(_beside(self.root, {column.path for column in self.used.values()}))

    def _with_usual_parts(self, mapped: dict[str, RowColumn], columns: dict[str, RowColumn]) -> dict[str, RowColumn]:
        parts = dict(mapped)
        settled = set(self.mapping)
        if settled & LAYOUT_PARTS:
            # The user has said where the prompt is, so no other column may claim to hold it.
            settled |= LAYOUT_PARTS
        if "prompt" in settled:
            settled.add("images")  # Nor does another add an image to it, unless that is mapped too.
        taken = {column.path for column in mapped.values()}
        free = {key: column for key, column in columns.items() if column.path not in taken and _fits(key, column)}
        second_keys = SECOND_KEYS | ({"system": "instructions"} if self.is_request else {})

        for part, keys in KEYS.items():
            present = [free[key] for key in keys if key in free]
            if not present and second_keys.get(part) in free:
                present = [free[second_keys[part]]]
            if part in settled or not present:
                continue
            filled = [column for column in present if not _is_empty(column.value)]
            # Beside a list of messages, other columns are often the data set's notes, and may disagree.
            beside_messages = part != "messages" and "messages" in parts
            if len(filled) > 1 and not beside_messages and len({str(column.value) for column in filled}) > 1:
                names = " and ".join(column.name for column in filled)
                raise UserError(f"{names} could each be the {part}. Choose with data.columns.{part}=<column>")
            parts[part] = (filled or present)[0]
        return parts | {key: free[key] for key in (*TEMPLATE_FIELDS, *GRAMMAR_FIELDS) if key in free}


def _is_empty(value: object) -> bool:
    return is_null(value) or (isinstance(value, str | list | dict) and not value)


def _children(column: RowColumn) -> dict[str, RowColumn]:
    """The columns inside an object, by their keys in lower case."""
    inner = as_object(column.value) or {}
    as_written = {normal_key(key): str(key).strip() for key in inner}
    return {key: RowColumn((*column.path, as_written[key]), value) for key, value in fields_of(inner).items()}


def _fits(key: str, column: RowColumn) -> bool:
    """Gemini's `contents` are messages, but a corpus has its texts under that name."""
    return key != "contents" or holds_messages(column.value)


def _request_in(column: RowColumn) -> RowColumn | None:
    """The object itself if it holds a prompt, or else the one under its `REQUEST_KEYS` that does."""
    children = _children(column)
    plain = {key for key, child in children.items() if not isinstance(child.value, dict) and _fits(key, child)}
    if plain & PROMPT_KEYS:
        return column
    requests = [request for key in REQUEST_KEYS if key in children and (request := _request_in(children[key]))]
    if len(requests) > 1:
        names = " and ".join(request.name for request in requests)
        raise UserError(f"{names} could each be the request. Choose with data.columns.messages=<column>.<key>")
    has_input = "input" in plain and not children.keys().isdisjoint(("model", *KEYS["answer"]))
    return requests[0] if requests else column if has_input else None


def _opened(root: RowColumn, path: tuple[str, ...]) -> dict[str, RowColumn]:
    """The columns of a row, with each object along `path` giving way to its own columns."""
    fields = inner = _children(root)
    for key in map(normal_key, path):
        if key not in inner or not as_object(inner[key].value):
            return fields
        inner = _children(fields.pop(key))
        fields = fields | inner
    # Gemini's client and OpenAI's take a request's other fields in an object of their own.
    extras = "config" if "contents" in inner else "extra_body"
    if extras in inner and as_object(inner[extras].value):
        inner = _children(fields.pop(extras))
    return fields | inner


def _dotted(name: str) -> str:
    """`choices[0].text` and `choices.0.text` are one path."""
    return re.sub(r"\[(-?\d+)\]", r".\1", name)


def _follow(column: RowColumn, path: str) -> RowColumn | None:
    """The column at a dotted path. A key may have dots of its own, as in a flattened table, so the longest wins."""
    if not path or column.value is None:
        return column
    value = list_or_value(column.value)
    if isinstance(value, list | tuple):
        value = {str(index): value[index] for index in range(-len(value), len(value))}
    nulls = {normal_key(key): RowColumn(column.path, None) for key in as_object(value) or {}}
    children = {_dotted(key): child for key, child in (nulls | _children(RowColumn(column.path, value))).items()}
    key = max((key for key in children if f"{path}.".startswith(f"{key}.")), key=len, default=None)
    return None if key is None else _follow(children[key], path[len(key) + 1 :])


def _beside(column: RowColumn, used: set[tuple[str, ...]]) -> Iterator[str]:
    for child in _children(column).values():
        if child.path in used or _is_empty(child.value):
            continue
        if any(path[: len(child.path)] == child.path for path in used):
            yield from _beside(child, used)
        else:
            yield child.name
