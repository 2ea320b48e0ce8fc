"""What a message may hold. Prompts, requests and rows of data all follow these rules."""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from draftsmith.errors import UserError
from draftsmith.target.vision.image import Image, read_image

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
#: Between the text parts of one message, as in vLLM and llama.cpp.
PART_SEPARATOR = "\n"
TEXT_PART_TYPES = (None, "text", "input_text", "output_text", "refusal")
TEXT_PART_KEYS = ("text", "value", "content", "refusal")
IMAGE_PART_TYPES = ("image", "image_url", "input_image")
#: Where Ollama's messages, and the rows of many data sets, keep what is not text.
IMAGE_KEYS = ("image", "images", "image_url")
MEDIA_KEYS = ("video", "videos", "audio", "audios")
#: Where a message's text has the next of its `images`. It is a Unicode noncharacter.
IMAGE_MARK = "\ufdd2"
LONGEST_NAME = 40
BROKEN_ARGUMENTS = "a tool call's arguments are not a JSON object, and count as {}"


class NotText(UserError):
    """A part that the model would never see. `name` is its type or its key."""

    def __init__(self, name: object, reads: str = "text, and a user's images") -> None:
        self.name = ascii(str(name)[:LONGEST_NAME])
        self.clause = f"holds {self.name}, and draftsmith reads only {reads}"
        super().__init__(f"A message {self.clause}. Leave it out.")


def part_text(part: object) -> str:
    """The text of one part of a message's content."""
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise NotText(type(part).__name__)
    text = next((part[key] for key in TEXT_PART_KEYS if part.get(key) is not None), None)
    if not isinstance(text, str) or part.get("type") not in TEXT_PART_TYPES:
        # Gemini's parts have no type, only a key such as `inlineData`.
        raise NotText(part.get("type") or next(iter(part), "an empty part"))
    refuse_media(part, (*IMAGE_KEYS, *MEDIA_KEYS))
    return text


def listed(value: object) -> list[Any]:
    """What may be missing, one thing or a list of things."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None or (isinstance(value, str) and not value) else [value]


def text_of(content: object) -> str:
    return PART_SEPARATOR.join(map(part_text, listed(content)))


def refuse_media(fields: Mapping[str, Any], keys: tuple[str, ...] = MEDIA_KEYS) -> None:
    """Refuse a message or a row that has media beside its text."""
    for key in keys:
        if listed(fields.get(key)):
            raise NotText(key)


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PART_TYPES


def image_name(message: Message) -> str | None:
    """The type or the key of the message's first image, if it has any."""
    types = (part["type"] for part in listed(message.get("content")) if is_image(part))
    return next(types, None) or next((key for key in IMAGE_KEYS if listed(message.get(key))), None)


def images_of(messages: Iterable[Message]) -> list[Image]:
    """Those of messages from `with_parts`."""
    return [image for message in messages for image in message.get("images", [])]


def parts_of(message: Message, folder: Path | None) -> list[str | Image]:
    """Its texts and images. Those beside the content go to its `IMAGE_MARK`s, or else first."""
    beside = [read_image(source, folder) for key in IMAGE_KEYS for source in listed(message.get(key))]
    content = message.get("content")
    if isinstance(content, str) and content.count(IMAGE_MARK) == len(beside):
        first, *texts = content.split(IMAGE_MARK)
        parts: list[Any] = [first, *itertools.chain(*zip(beside, texts, strict=True))]
        return [part for part in parts if part]
    return [*beside, *(read_image(part, folder) if is_image(part) else part_text(part) for part in listed(content))]


def with_content(message: Message, content: object) -> Message:
    """The message with no images beside its new content."""
    return {key: value for key, value in message.items() if key not in IMAGE_KEYS} | {"content": content}


def with_parts(message: Message, parts: list[Any]) -> Message:
    """The message with these parts as one text. Each that is no string is marked there, and goes to `images`."""
    images = [part for part in parts if not isinstance(part, str)]
    texts = (part.replace(IMAGE_MARK, "") if isinstance(part, str) else IMAGE_MARK for part in parts)
    runs = itertools.groupby(texts, key=lambda text: text == IMAGE_MARK)
    text = "".join(("" if are_marks else PART_SEPARATOR).join(run) for are_marks, run in runs)
    return with_content(message, text) | ({"images": images} if images else {})


def parsed_arguments(arguments: object) -> dict[str, Any] | None:
    """A tool call's arguments as the object that templates expect. OpenAI's API has them as JSON text.

    None if they are no object, as where a limit cut the model's answer off. Such arguments count as `{}`, as in vLLM.
    """
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            return None
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else None


def has_broken_arguments(messages: Iterable[Message]) -> bool:
    """Whether `BROKEN_ARGUMENTS` holds for these messages, of which the caller then warns."""
    functions = (_function_of(call) for message in messages for call in message.get("tool_calls") or [])
    return any(parsed_arguments(function.get("arguments")) is None for function in functions)


def with_arguments(message: Message, as_text: bool = False) -> Message:
    """The message with each call's arguments as an object, or `as_text` as that object's JSON."""
    calls = []
    for call in message.get("tool_calls") or []:
        if function := _function_of(call):
            arguments = parsed_arguments(function.get("arguments")) or {}
            written = json.dumps(arguments, ensure_ascii=False, default=str) if as_text else arguments
            call = call | {"function": function | {"arguments": written}}
        calls.append(call)
    return message | {"tool_calls": calls} if calls else message


def _function_of(call: object) -> dict[str, Any]:
    """Empty for a call in another form than OpenAI's, which the template gets as it is."""
    function = call.get("function") if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}
