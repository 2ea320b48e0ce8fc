"""Messages as OpenAI, Anthropic, Gemini and ShareGPT write them, in the one form that chat templates read."""

import json
import re
from typing import Any

from draftsmith.data.readers.rows import Dropped
from draftsmith.data.readers.values import as_list, as_object, as_text, decoded, fields_of, first_of, normal_key
from draftsmith.errors import UserError
from draftsmith.target.messages import (
    IMAGE_KEYS,
    Message,
    NotText,
    image_name,
    is_image,
    listed,
    parsed_arguments,
    refuse_media,
    with_content,
    with_parts,
)

SPEAKER_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call")
# Speakers whose text is a tool call, in JSON.
CALLERS = ("function_call", "tool_call")
# For each role that chat templates know, the names that data sets give it.
ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", *CALLERS),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
}
# The types of the parts that are not text. In OpenAI's Responses, they stand between the messages.
CALL_TYPES = ("tool_use", "tool_call", "function_call")
RESULT_TYPES = ("tool_result", "function_call_output")
REASONING_TYPES = ("reasoning", "thinking")
LONGEST_ROLE = 20
# A list of messages in a table's cell.
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|parts)["']\s*:.*\}\s*\]\s*$""", re.DOTALL)


def is_message(value: object) -> bool:
    """Whether it is one message, in any of the formats."""
    if not isinstance(value, dict):
        return False
    keys = {normal_key(key) for key in value}
    has_role = "role" in keys and not keys.isdisjoint(("content", "parts", *CALL_KEYS))
    return has_role or {"from", "value"} <= keys or keys == {"parts"}


def holds_messages(value: object) -> bool:
    """Whether it is a list of messages, perhaps as JSON text, and not one of strings or of text parts."""
    if isinstance(value, str):
        return bool(MESSAGES_AS_TEXT.match(value))
    return isinstance(value, list | tuple) and any(is_message(item) or _is_call(item) for item in value)


def _is_call(item: object) -> bool:
    return isinstance(item, dict) and item.get("type") == "function_call"


def read_messages(turns: Any) -> list[Message]:
    messages: list[Message] = []
    loose_parts: list[Any] = []  # what the assistant has thought, said or called since the last other turn
    for turn in as_list(turns, "messages"):
        if not isinstance(turn, dict):
            raise UserError("a message should be an object with a role and content")
        fields = fields_of(turn)
        if fields.keys() == {"parts"}:
            fields["role"] = "user"  # Gemini's default
        elif first_of(fields, SPEAKER_KEYS) is None:
            if fields.get("type") in RESULT_TYPES:
                fields = {"role": "tool", "content": [turn]}
            elif _is_call(fields) and not loose_parts and messages and messages[-1]["role"] == "assistant":
                messages[-1].setdefault("tool_calls", []).append(_tool_call(fields))
                continue
            elif fields.get("type") in CALL_TYPES + REASONING_TYPES:
                loose_parts.append(turn)
                continue
            else:
                raise UserError("a message has no role. Give each a role and content")
        read = _read_turn(fields)
        if loose_parts:
            (earlier,) = _read_turn({"role": "assistant", "content": loose_parts})
            read = [earlier | read[0], *read[1:]] if read[0]["role"] == "assistant" else [earlier, *read]
            loose_parts = []
        messages += read
    return messages + (_read_turn({"role": "assistant", "content": loose_parts}) if loose_parts else [])


def _read_turn(fields: dict[str, Any]) -> list[Message]:
    """A turn is one message, after those of any tool results among its parts. Keys that we do not know go along."""
    refuse_media(fields)
    speaker = normal_key(first_of(fields, SPEAKER_KEYS))
    role = next((role for role, names in ROLES.items() if speaker in names), None)
    if role is None:
        raise Dropped(f"unknown role {speaker[:LONGEST_ROLE]!a}")
    content = first_of(fields, CONTENT_KEYS)
    reasoning = [first_of(fields, REASONING_KEYS)]
    calls = listed(decoded(first_of(fields, CALL_KEYS) or []))  # The older form is a single call.
    results = []

    if speaker in CALLERS and not calls:
        calls = listed(decoded(content or []))
        content = None
    elif isinstance(content, list | tuple):
        words = []
        for part in content:
            part_fields = _typed(fields_of(part)) if isinstance(part, dict) else {}
            kind = part_fields.get("type")
            if kind in REASONING_TYPES:
                reasoning.append(first_of(part_fields, (*REASONING_KEYS, *CONTENT_KEYS)))
            elif kind in CALL_TYPES:
                calls.append(part_fields)
            elif kind in RESULT_TYPES:
                results.append(_tool_result(part_fields))
            else:
                words.append(part_fields if is_image(part_fields) else part)
        content = words

    known = SPEAKER_KEYS + CONTENT_KEYS + REASONING_KEYS + CALL_KEYS
    message: Message = {"role": role, "content": content}
    message |= {key: value for key, value in fields.items() if key not in known}
    if name := image_name(message):
        message = _with_images(message, name)
    else:
        message = with_content(message, _result_content(content) if role == "tool" else as_text(content))
    if thoughts := as_text([thought for thought in reasoning if thought]):
        message["reasoning_content"] = thoughts
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return results if results and not message["content"] else [*results, message]


def _with_images(message: Message, name: str) -> Message:
    """They stay as they are written, until `images.read_images` reads them."""
    if message["role"] != "user":
        raise NotText(name)
    beside = [{"image": source} for key in IMAGE_KEYS for source in listed(message.get(key))]
    parts = [part if is_image(part) else as_text([part]) for part in listed(message["content"])]
    return with_parts(message, beside + parts)


def _typed(part: dict[str, Any]) -> dict[str, Any]:
    """Gemini tells the kind of a part by its key, where the others have a type."""
    if call := as_object(first_of(part, ("functioncall", "function_call"))):
        return {"type": "function_call", **call}
    if result := as_object(first_of(part, ("functionresponse", "function_response"))):
        return {"type": "tool_result", "output": result.get("response"), "call_id": result.get("id"), **result}
    inline = fields_of(as_object(first_of(part, ("inlinedata", "inline_data"))) or {})
    if str(first_of(inline, ("mimetype", "mime_type"))).startswith("image/"):
        return {"type": "image", **part}
    return {"type": "thinking", **part} if part.get("thought") is True else part


def _tool_call(call: Any) -> dict[str, Any]:
    call = as_object(call) or {}
    function = as_object(call.get("function")) or call
    if not function.get("name"):
        raise UserError("a tool call should be an object with a name and arguments")
    written: Any = next(filter(None, map(function.get, ("arguments", "input", "parameters", "args"))), {})
    parsed = parsed_arguments(written)
    arguments = written if parsed is None else parsed  # Broken ones stay, so that later stages can tell.
    call_id = call.get("call_id") or call.get("id")
    named = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call_id, **named} if call_id else named


def _tool_result(fields: dict[str, Any]) -> Message:
    message = {"role": "tool", "content": _result_content(first_of(fields, ("content", "output")))}
    message |= {"name": fields["name"]} if "name" in fields else {}
    call_id = first_of(fields, ("tool_use_id", "call_id"))
    return message | {"tool_call_id": call_id} if call_id else message


def _result_content(content: Any) -> str:
    """A tool may return any JSON, which reaches a server as text."""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if isinstance(content, dict | list) and not is_parts:
        return json.dumps(content, ensure_ascii=False, default=str, skipkeys=True)
    return as_text(content)


def read_tools(tools: Any, wrap: bool) -> list[Any]:
    """With `wrap`, the list is the older `functions`. What an API writes flat is put in the form of OpenAI's chats."""
    read = []
    for item in as_list(tools, "tools"):
        tool = as_object(item)
        if tool is None:
            raise UserError("a tool should be an object with a name and parameters")
        if declared := first_of(fields_of(tool), ("functiondeclarations", "function_declarations")):
            read += read_tools(declared, wrap=True)
        elif "function" not in tool and (wrap or tool.get("type") == "function" or "input_schema" in tool):
            flat = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            read.append({"type": "function", "function": flat})
        else:
            read.append(tool)
    return read


def read_answer(value: Any) -> list[Message]:
    """An answer's messages, from text, a message, a list of messages or a server's whole response. Empty if none."""
    if holds_messages(value):
        return read_messages(value)
    response = as_object(value)
    if response is None or (isinstance(value, str) and not _is_response(response)):  # An answer in JSON is text.
        text = as_text(value)
        return [{"role": "assistant", "content": text}] if text else []
    if is_message(response):
        return read_messages([response])
    fields = fields_of(response)
    if isinstance(choices := first_of(fields, ("choices", "candidates")), list) and choices:
        return read_answer(choices[0])
    return read_answer(first_of(fields, ("body", "message", "output", "content", "text")))


def _is_response(value: dict[Any, Any]) -> bool:
    match value:
        case {"choices": [{"message": _}, *_]} | {"candidates": [{"content": {"parts": _}}, *_]}:
            return True
    return False
