"""Recognise the layout of a record and turn it into a conversation."""

import json
from dataclasses import dataclass, field
from typing import Any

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
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}


@dataclass
class Conversation:
    """`follow_ups` are later user turns that wait for an answer. A plain document has `text` and no messages."""

    messages: list[Message] = field(default_factory=list)
    follow_ups: list[str] = field(default_factory=list)
    text: str | None = None
    tools: list[Any] | None = None
    category: str | None = None
    label: Any = None


class Dropped(Exception):
    """A row that cannot be used. The message is the reason under which it is counted."""


def known_columns(columns: dict[str, str]) -> set[str]:
    return {key for keys in KEYS.values() for key in keys} | {name.lower() for name in columns.values()}


def is_message(value: object) -> bool:
    """Whether it is one message, with OpenAI's keys or ShareGPT's."""
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def _lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    present = [(str(key).strip().lower(), value) for key, value in record.items() if value is not None]
    if len(lowered := dict(present)) < len(present):
        raise UserError("two keys differ only in letter case. Remove one")
    return lowered


def _decoded(value: Any) -> Any:
    """Tables hold lists as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise UserError(f"{value[:40]!r} should be JSON. Mend the row") from None


def _words(content: Any) -> str:
    if isinstance(content, list):
        parts = [_lower_keys(part) if isinstance(part, dict) else {"text": part} for part in content]
        if any("text" not in part for part in parts):
            raise Dropped("content that is not text")
        return "".join(_words(part["text"]) for part in parts)
    if isinstance(content, dict):
        raise UserError("an object stands where text should. Map the right column, as in data.columns.prompt=<column>")
    text = "" if content is None else str(content)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("the text is not UTF-8. Save the file as UTF-8") from None
    return text


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise UserError("a tool call should be an object with a name and arguments")
    # OpenAI stores arguments as JSON text, and chat templates expect the object.
    arguments = _decoded(function.get("arguments") or {})
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": function.get("name"), "arguments": arguments}}


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise UserError("a message should be an object with a role and content")
    turn = _lower_keys(turn)
    speaker = str(turn.get("role", turn.get("from", ""))).strip().lower()
    role = next((role for role, names in ROLES.items() if speaker in names), None)
    if role is None:
        raise UserError(f"the role {speaker!r} is not known. Use system, user, assistant or tool")
    message: Message = {"role": role, "content": _words(turn.get("content", turn.get("value")))}
    message |= {key: turn[key] for key in ("name", "tool_call_id", "reasoning_content", "thinking") if key in turn}
    if turn.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in _decoded(turn["tool_calls"])]
    return message


def _parts(record: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    mapped = {part: name.lower() for part, name in columns.items()}
    parts = {part: record[name] for part, name in mapped.items() if name in record}
    if mapped and not parts:
        raise UserError(f"none of the mapped columns is among {', '.join(record)}. Check the mapping")
    layouts = {"messages", "turns", "prompt", "text"}
    for part, keys in KEYS.items():
        if part in mapped or (part in layouts and layouts & mapped.keys()):
            continue
        found = [key for key in keys if key in record and key not in mapped.values()]
        filled = [key for key in found if record[key] != ""]
        if len({str(record[key]) for key in filled}) > 1 and (part == "messages" or "messages" not in parts):
            raise UserError(
                f"{' and '.join(filled)} could each be the {part}. Choose with data.columns.{part}=<column>"
            )
        if found:
            parts[part] = record[(filled or found)[0]]
    return parts


def _listed(value: Any, name: str) -> list[Any]:
    if not isinstance(items := _decoded(value or []), list):
        raise UserError(f"the {name} should be a list")
    return items


def _convert(record: Any, columns: dict[str, str]) -> Conversation:
    if not isinstance(record, dict):
        record = {"messages": record} if isinstance(record, list) else {"text": record}
    fields = _lower_keys(record)
    parts = _parts(fields, columns)
    result = Conversation(tools=_listed(parts.get("tools"), "tools") or None)
    result.category, result.label = _words(parts.get("category")) or None, fields.get("question_id")
    prompt, answer = parts.get("prompt"), parts.get("answer")
    if "messages" in parts:
        result.messages = [_message(turn) for turn in _listed(parts["messages"], "messages")]
    elif isinstance(prompt, list) and all(isinstance(turn, dict) and "text" not in turn for turn in prompt):
        reply = answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}] * bool(answer)
        result.messages = [_message(turn) for turn in prompt + reply]
    elif "turns" in parts or isinstance(prompt, list):
        first, *result.follow_ups = map(_words, _listed(parts.get("turns", prompt), "turns") or [""])
        result.messages = [{"role": "user", "content": first}]
    elif "prompt" in parts or ("input" in parts and "answer" in parts):
        asked = "\n\n".join(text for text in (_words(prompt), _words(parts.get("input"))) if text.strip())
        result.messages = [{"role": "user", "content": asked}]
        result.messages += [{"role": "assistant", "content": _words(answer)}] * bool(_words(answer))
    elif "text" in parts:
        result.text = _words(parts["text"])
    elif {str(key).strip().lower() for key in record} - fields.keys() & known_columns(columns) or not record:
        raise Dropped("no prompt")
    else:
        raise UserError(f"no prompt was found among {', '.join(fields)}. Name it with data.columns.prompt=<column>")
    if not (result.text or "").strip() and not any(
        m["role"] == "user" and m["content"].strip() for m in result.messages
    ):
        raise Dropped("no prompt")
    if (system := _words(parts.get("system"))) and result.messages and result.messages[0]["role"] != "system":
        result.messages.insert(0, {"role": "system", "content": system})
    return result


def to_conversation(where: str, record: Any, columns: dict[str, str]) -> Conversation | Dropped:
    try:
        return _convert(record, columns)
    except Dropped as dropped:
        return dropped
    except UserError as error:
        raise UserError(f"{where}: {error}.") from None
