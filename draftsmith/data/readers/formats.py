"""Recognise the layout of a record and turn it into a conversation.

The UserErrors raised inside are clauses. `to_conversation` makes sentences of them, which start with the row's place.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from draftsmith.data.readers.columns import Columns, known_columns
from draftsmith.data.readers.messages import holds_messages, read_answer, read_messages, read_tools
from draftsmith.data.readers.rows import Dropped, row_too_deep
from draftsmith.data.readers.values import as_list, as_object, as_text, decoded, is_null, normal_key
from draftsmith.errors import UserError
from draftsmith.target.chat import Message

__all__ = ["Conversation", "Dropped", "to_conversation"]

NO_PROMPT = "no prompt"
SYSTEM_ROLES = ("system", "developer")
# A list of messages in a table's cell.
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:.*\}\s*\]\s*$""", re.DOTALL)

Part = TypeVar("Part")


@dataclass
class Conversation:
    """A row in the one form that all later stages read."""

    messages: list[Message] = field(default_factory=list)
    follow_ups: list[str] = field(default_factory=list)
    """Later user turns, each of which waits for an answer to the one before."""
    text: str | None = None
    """A plain document, which has no messages."""
    tools: list[Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """The row's own arguments for the chat template, its documents among them."""
    category: str | None = None
    label: Any = None
    """The row's own `question_id`, as in Spec-Bench."""
    columns: dict[str, str] = field(default_factory=dict, compare=False)
    """For each part that was read, the name of its column."""
    left_out: list[str] = field(default_factory=list, compare=False)
    """The names of the row's other columns."""
    missing: list[str] = field(default_factory=list, compare=False)
    """The mapped columns that the row lacks."""

    @property
    def has_system(self) -> bool:
        return any(message["role"] in SYSTEM_ROLES for message in self.messages)

    def as_bytes(self, answered: bool = True) -> bytes:
        """All that reaches the model. Unless `answered`, that is without the answers at its end."""
        end = len(self.messages)
        while not answered and end and self.messages[end - 1]["role"] == "assistant":
            end -= 1
        content = [self.messages[:end], self.follow_ups, self.text, self.tools, self.arguments]
        return json.dumps(content, ensure_ascii=False, default=str, skipkeys=True).encode()


def to_conversation(where: str, record: Any, columns: dict[str, str]) -> Conversation | Dropped:
    """Read a record in any known layout. `columns` maps parts to the user's own column names.

    A row that is merely of no use comes back as `Dropped`. A broken or ambiguous one raises a UserError.
    """
    if isinstance(record, UserError):
        raise record
    try:
        conversation = _convert(record, columns)
        conversation.as_bytes()  # Bytes that were not UTF-8 have become lone surrogates, which fail here.
    except Dropped as dropped:
        return dropped
    except UnicodeEncodeError:
        raise UserError(f"{where}: the text is not UTF-8. Save the file as UTF-8.") from None
    except UserError as error:
        raise UserError(f"{where}: {error}.") from None
    except RecursionError:
        raise row_too_deep(where) from None
    return conversation


def _convert(record: Any, mapping: dict[str, str]) -> Conversation:
    if isinstance(record, list):
        record = {"messages": record}
    elif isinstance(record, str | None):
        record = {"text": record}
    elif not isinstance(record, dict):
        raise UserError(f"a row should be an object, a list of messages or a string, not {record!r}")
    if _is_blank(record):
        raise Dropped(NO_PROMPT)
    row = Columns(record, mapping)

    conversation = _read_layout(row)
    if conversation is None:
        if {normal_key(key) for key, value in record.items() if is_null(value)} & known_columns(mapping):
            raise Dropped(NO_PROMPT)  # as in {"prompt": null}, which is empty and not of an unknown layout
        raise UserError(f"no prompt was found among {row.listing}. Name it with data.columns.prompt=<column>")
    if not _has_prompt(conversation):
        raise Dropped(NO_PROMPT)

    if conversation.messages:
        _add_context(conversation, row)
    conversation.category = as_text(row.take("category")).strip() or None
    conversation.label = row.fields["question_id"].value if "question_id" in row.fields else None
    conversation.columns = {part: column.name for part, column in row.used.items()}
    conversation.left_out = row.left_out()
    conversation.missing = row.missing
    return conversation


def _is_blank(record: dict[Any, Any]) -> bool:
    return all(is_null(value) for value in record.values())


def _has_prompt(conversation: Conversation) -> bool:
    if conversation.text is not None:
        return bool(conversation.text.strip())
    return any(message["role"] == "user" and message["content"].strip() for message in conversation.messages)


# Layouts


def _read_layout(row: Columns) -> Conversation | None:
    """The messages or the text of the first layout that the row fits, or None if it fits none."""
    if "messages" in row:
        return _answered(read_messages(row.take("messages")), row)
    for part in ("prompt", "input") if "prompt" not in row else ("prompt",):
        if holds_messages(_from_cell(row.peek(part))):
            return _answered(read_messages(row.take(part)), row)
    if "turns" in row:
        return _from_user_turns(row.take("turns"))
    prompt = row.peek("prompt")
    if isinstance(prompt, list) and all(isinstance(turn, str) for turn in prompt):
        return _from_user_turns(row.take("prompt"))
    if "prompt" in row or ("input" in row and ("answer" in row or row.is_request)):
        return _from_pair(row)
    if holds_messages(row.peek("answer")):  # a preference, whose prompt opens the chosen conversation
        return Conversation(read_messages(row.take("answer")))
    if "text" in row:
        return Conversation(text=as_text(row.take("text")))
    return None


def _from_cell(value: Any) -> Any:
    """A list of messages that a table holds as JSON text, or else the value as it is."""
    return decoded(value) if isinstance(value, str) and MESSAGES_AS_TEXT.match(value) else value


def _from_user_turns(turns: Any) -> Conversation:
    """The user's turns alone, as in Spec-Bench."""
    turns = as_list(turns, "turns")
    if holds_messages(turns):
        return Conversation(read_messages(turns))
    as_text(turns)  # which refuses token ids
    texts = [as_text(turn) for turn in turns]
    first = texts[0] if texts else ""
    return Conversation([{"role": "user", "content": first}], follow_ups=texts[1:])


def _from_pair(row: Columns) -> Conversation:
    """A prompt, after any history. Alpaca's `input`, the context, follows the prompt in the same turn."""
    paragraphs = [text for text in (as_text(row.take("prompt")), as_text(row.take("input"))) if text.strip()]
    if not paragraphs:
        raise Dropped(NO_PROMPT)
    history = _optional(row, "history", _read_history) or []
    return _answered([*history, {"role": "user", "content": "\n\n".join(paragraphs)}], row)


def _answered(messages: list[Message], row: Columns) -> Conversation:
    """The messages and, if they end without one, the answer in the row's own column."""
    if messages and messages[-1]["role"] == "assistant":
        return Conversation(messages)
    answer = _optional(row, "answer", lambda value: read_answer(_from_cell(value))) or []
    repeats_the_prompt = bool(answer) and answer[0]["role"] not in ("assistant", "tool")
    if repeats_the_prompt and len(answer) > len(messages):
        return Conversation(answer)
    return Conversation(messages + (answer[-1:] if repeats_the_prompt else answer))


def _read_history(history: Any) -> list[Message]:
    """Earlier messages, or earlier pairs of a question and its answer."""
    items = as_list(history, "history")
    if holds_messages(items):
        return read_messages(items)
    messages = []
    for pair in items:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise UserError("the history should be a list of messages, or of pairs of a question and an answer")
        question, answer = pair
        messages += [{"role": "user", "content": as_text(question)}, {"role": "assistant", "content": as_text(answer)}]
    return messages


# What goes with the messages


def _add_context(conversation: Conversation, row: Columns) -> None:
    if not conversation.has_system and (system := as_text(row.take("system"))):
        conversation.messages.insert(0, {"role": "system", "content": system})
    if "tools" in row:
        are_functions = normal_key(row.parts["tools"].path[-1]) == "functions"
        if are_functions:
            conversation.tools = _optional(row, "tools", lambda functions: read_tools(functions, wrap=True))
        else:
            conversation.tools = read_tools(row.take("tools"), wrap=False) or None
    if isinstance(row.peek("reasoning_effort"), str) and row.peek("reasoning_effort"):
        conversation.arguments["reasoning_effort"] = row.take("reasoning_effort")
    if documents := _optional(row, "documents", _read_documents):
        conversation.arguments["documents"] = documents
    if template_args := row.take("template_args"):
        arguments = decoded(template_args)
        if not isinstance(arguments, dict):
            raise UserError("the template's arguments should be an object")
        conversation.arguments |= {str(key): value for key, value in arguments.items()}


def _read_documents(documents: Any) -> list[dict[str, Any]]:
    """Templates take each passage as an object."""
    if isinstance(documents, str) and not documents.lstrip().startswith("["):
        documents = [documents] if documents else []
    return [as_object(passage) or {"text": as_text(passage)} for passage in as_list(documents, "documents")]


def _optional(row: Columns, part: str, read: Callable[[Any], Part]) -> Part | None:
    """A column may have a part's usual name and hold something else. Unless the user mapped it, it is then left out."""
    try:
        value = read(row.peek(part))
    except UserError:
        if part in row.mapping:
            raise
        return None
    if value:
        row.take(part)
    return value or None
