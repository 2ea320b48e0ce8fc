"""Recognise the layout of a record and turn it into a conversation.

The UserErrors raised inside are clauses. `to_conversation` makes sentences of them, which start with the row's place.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from draftsmith.data.readers.rows import row_too_deep
from draftsmith.errors import UserError
from draftsmith.target.chat import Message

# For each part of a row, the keys that may hold it.
KEYS = {
    "messages": ("messages", "conversations", "conversation"),
    "turns": ("turns",),
    "system": ("system", "system_prompt"),
    "prompt": ("prompt", "instruction", "question", "problem", "query"),
    "input": ("input", "context"),
    "answer": ("completion", "response", "output", "answer", "solution"),
    "text": ("text",),
    "tools": ("tools",),
    "category": ("category",),
}
# The parts that can hold a row's prompt. Each stands for another layout.
LAYOUT_PARTS = {"messages", "turns", "prompt", "text"}
# For each role that chat templates know, the names that data sets give it.
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
# Keys of a message that go to the chat template as they are.
PASSED_MESSAGE_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking")
NO_PROMPT = "no prompt"


@dataclass
class Conversation:
    """A row in the one form that all later stages read."""

    messages: list[Message] = field(default_factory=list)
    follow_ups: list[str] = field(default_factory=list)
    """Later user turns, each of which waits for an answer to the one before."""
    text: str | None = None
    """A plain document, which has no messages."""
    tools: list[Any] | None = None
    category: str | None = None
    label: Any = None
    """The row's own `question_id`, as in Spec-Bench."""


class Dropped(Exception):
    """A row that cannot be used. The message is the reason under which it is counted."""


def to_conversation(where: str, record: Any, columns: dict[str, str]) -> Conversation | Dropped:
    """Read a record in any known layout. `columns` maps parts to the user's own column names.

    A row that is merely of no use comes back as `Dropped`. A broken or ambiguous one raises a UserError.
    """
    try:
        return _convert(record, columns)
    except Dropped as dropped:
        return dropped
    except UserError as error:
        raise UserError(f"{where}: {error}.") from None
    except RecursionError:
        raise row_too_deep(where) from None


def known_columns(columns: dict[str, str]) -> set[str]:
    """The built-in column names and the mapped ones, in lower case."""
    built_in = {key for keys in KEYS.values() for key in keys}
    return built_in | {name.lower() for name in columns.values()}


def is_message(value: object) -> bool:
    """Whether it is one message, with OpenAI's keys or ShareGPT's."""
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    return {"role", "content"} <= keys or {"from", "value"} <= keys


# Rows


def _convert(record: Any, columns: dict[str, str]) -> Conversation:
    if isinstance(record, list):
        record = {"messages": record}
    elif not isinstance(record, dict):
        record = {"text": record}
    fields = _fields(record)
    parts = _parts(fields, columns)
    tools = _as_list(parts.get("tools"), "tools")
    category = _as_text(parts.get("category")).strip()

    conversation = _read_layout(parts)
    if conversation is None:
        if _is_blank(record, columns):
            raise Dropped(NO_PROMPT)
        raise UserError(f"no prompt was found among {', '.join(fields)}. Name it with data.columns.prompt=<column>")
    if not _has_prompt(conversation):
        raise Dropped(NO_PROMPT)

    system = _as_text(parts.get("system"))
    if system and conversation.messages and conversation.messages[0]["role"] != "system":
        conversation.messages.insert(0, {"role": "system", "content": system})
    conversation.tools = tools or None
    conversation.category = category or None
    conversation.label = fields.get("question_id")
    return conversation


def _parts(fields: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    """The value of each part that the row has: from its mapped column, or else from one of its usual keys."""
    mapped = {part: name.lower() for part, name in columns.items()}
    parts = {part: fields[name] for part, name in mapped.items() if name in fields}
    if mapped and not parts:
        raise UserError(f"none of the mapped columns is among {', '.join(fields)}. Check the mapping")

    settled = set(mapped)
    if settled & LAYOUT_PARTS:
        # The user has said where the prompt is, so no other column may claim to hold it.
        settled |= LAYOUT_PARTS
    for part, keys in KEYS.items():
        if part in settled:
            continue
        present = [key for key in keys if key in fields and key not in mapped.values()]
        if not present:
            continue
        filled = [key for key in present if fields[key] != ""]
        distinct_values = {str(fields[key]) for key in filled}
        # Beside a list of messages, other columns are often the data set's notes, and may disagree.
        beside_messages = part != "messages" and "messages" in parts
        if len(distinct_values) > 1 and not beside_messages:
            raise UserError(
                f"{' and '.join(filled)} could each be the {part}. Choose with data.columns.{part}=<column>"
            )
        parts[part] = fields[filled[0] if filled else present[0]]
    return parts


def _read_layout(parts: dict[str, Any]) -> Conversation | None:
    """The messages or the text of the first layout that the parts fit, or None if they fit none."""
    prompt = parts.get("prompt")
    answer = parts.get("answer")
    if "messages" in parts:
        return Conversation([_message(turn) for turn in _as_list(parts["messages"], "messages")])
    if isinstance(prompt, list) and _holds_messages(prompt):
        return _from_prompt_messages(prompt, answer)
    if "turns" in parts or isinstance(prompt, list):
        return _from_user_turns(parts.get("turns", prompt))
    if "prompt" in parts or ("input" in parts and "answer" in parts):
        return _from_pair(prompt, parts.get("input"), answer)
    if "text" in parts:
        return Conversation(text=_as_text(parts["text"]))
    return None


def _holds_messages(prompt: list[Any]) -> bool:
    """Whether a prompt is a list of messages, and not one of strings or of text parts."""
    return all(isinstance(item, dict) and "text" not in item for item in prompt)


def _from_prompt_messages(prompt: list[Any], answer: Any) -> Conversation:
    """A prompt that is a list of messages, with an answer that is more messages, or text."""
    turns = list(prompt)
    if isinstance(answer, list):
        turns += answer
    elif answer:
        turns.append({"role": "assistant", "content": answer})
    return Conversation([_message(turn) for turn in turns])


def _from_user_turns(turns: Any) -> Conversation:
    """The user's turns alone, as in Spec-Bench."""
    texts = [_as_text(turn) for turn in _as_list(turns, "turns")]
    first = texts[0] if texts else ""
    return Conversation([{"role": "user", "content": first}], follow_ups=texts[1:])


def _from_pair(prompt: Any, context: Any, answer: Any) -> Conversation:
    """A prompt and its answer. Alpaca's `input`, the context, follows the prompt in the same turn."""
    paragraphs = [text for text in (_as_text(prompt), _as_text(context)) if text.strip()]
    messages = [{"role": "user", "content": "\n\n".join(paragraphs)}]
    answer_text = _as_text(answer)
    if answer_text:
        messages.append({"role": "assistant", "content": answer_text})
    return Conversation(messages)


def _is_blank(record: dict[str, Any], columns: dict[str, str]) -> bool:
    """Whether a row without a prompt is only an empty one, as in `{"prompt": null}`, and not of an unknown layout."""
    if not record:
        return True
    null_keys = {_normal_key(key) for key in record} - _fields(record).keys()
    return bool(null_keys & known_columns(columns))


def _has_prompt(conversation: Conversation) -> bool:
    if conversation.text is not None:
        return bool(conversation.text.strip())
    return any(message["role"] == "user" and message["content"].strip() for message in conversation.messages)


# Messages


def _message(turn: Any) -> Message:
    """A turn with OpenAI's keys or ShareGPT's, as chat templates expect it."""
    if not isinstance(turn, dict):
        raise UserError("a message should be an object with a role and content")
    fields = _fields(turn)
    speaker = fields.get("role", fields.get("from", ""))
    content = fields.get("content", fields.get("value"))
    message: Message = {"role": _role(speaker), "content": _as_text(content)}
    message |= {key: fields[key] for key in PASSED_MESSAGE_KEYS if key in fields}
    if fields.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in _decoded(fields["tool_calls"])]
    return message


def _role(speaker: Any) -> str:
    name = str(speaker).strip().lower()
    for role, names in ROLES.items():
        if name in names:
            return role
    raise UserError(f"the role {name!r} is not known. Use system, user, assistant or tool")


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise UserError("a tool call should be an object with a name and arguments")
    # OpenAI stores arguments as JSON text, and chat templates expect the object.
    arguments = _decoded(function.get("arguments") or {})
    call_id = {"id": call["id"]} if call.get("id") else {}
    return {**call_id, "type": "function", "function": {"name": function.get("name"), "arguments": arguments}}


# Values


def _normal_key(key: object) -> str:
    return str(key).strip().lower()


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """The values that are not null, under keys in lower case. Arrow fills the keys that a row lacks with null."""
    pairs = [(_normal_key(key), value) for key, value in record.items() if value is not None]
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise UserError("two keys differ only in letter case. Remove one")
    return fields


def _decoded(value: Any) -> Any:
    """Tables hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise UserError(f"{value[:40]!r} should be JSON. Mend the row") from None


def _as_list(value: Any, name: str) -> list[Any]:
    items = _decoded(value or [])
    if not isinstance(items, list):
        raise UserError(f"the {name} should be a list")
    return items


def _as_text(content: Any) -> str:
    """A string, a number, null or a list of text parts, as one string."""
    if isinstance(content, list):
        pieces = [_fields(piece) if isinstance(piece, dict) else {"text": piece} for piece in content]
        if any("text" not in piece for piece in pieces):
            raise Dropped("content that is not text")
        return "".join(_as_text(piece["text"]) for piece in pieces)
    if isinstance(content, dict):
        raise UserError("an object stands where text should. Map the right column, as in data.columns.prompt=<column>")
    text = "" if content is None else str(content)
    try:
        text.encode()  # Bytes that were not UTF-8 have become lone surrogates, which fail here.
    except UnicodeEncodeError:
        raise UserError("the text is not UTF-8. Save the file as UTF-8") from None
    return text
