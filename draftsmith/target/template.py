"""A chat template, given its messages in the forms that it reads, as a server gives them."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from draftsmith.errors import UserError, first_line
from draftsmith.target.messages import Message, listed, part_text, text_of, with_arguments
from draftsmith.target.vision.image import Image

# Stand-ins for a turn's text, to see where a template puts it. No template's own text starts as they do.
QUESTION = "\N{ASTERISM}question\N{ASTERISM}"
ANSWER = "\N{ASTERISM}answer\N{ASTERISM}"
PROBE = "\N{ASTERISM}probe\N{ASTERISM}"
#: These steer transformers, and are no variables of the template.
RESERVED_ARGUMENTS = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {
    "tools",
    "documents",
}


class Refusal(UserError):
    """Messages that a template cannot render, or that it would lose."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The chat template refused these messages ({reason}). Give them as it asks.")
        self.reason = reason


def processor_template(name: str) -> str | dict[str, str] | None:
    """The template that a multimodal model keeps in its processor's files, where a tokenizer does not look."""
    try:
        processor, _ = ProcessorMixin.get_processor_dict(name)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Could not read the chat template of {name} ({first_line(error)}). Restore it.") from error
    return processor.get("chat_template")


def _as_parts(*parts: object) -> list[dict[str, str]]:
    return [
        {"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part_text(part)} for part in parts
    ]


class Template:
    """Templates differ in the forms that they read. Which ones this does is found by trying them, once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.arguments = arguments
        self._reads: dict[tuple[str, bool], bool] = {}

    def render(self, messages: Sequence[Message], reply: bool, arguments: dict[str, Any] | None = None) -> str:
        """`arguments` are those of this conversation, which win over the template's own."""
        own = {key: value for key, value in (arguments or {}).items() if key not in RESERVED_ARGUMENTS}
        if isinstance(own.get("tools"), list) and own["tools"] and self._needs_wrapped_tools:
            own["tools"] = [_wrapped(tool) for tool in own["tools"]]
        adapted = [self._adapted(message) for message in messages]
        try:
            return self._apply(adapted, reply, own)
        except Refusal:
            # Some older templates join a call's arguments to a string, so they need them as JSON text.
            if any(message.get("tool_calls") for message in adapted):
                with suppress(Refusal):
                    return self._apply([with_arguments(message, as_text=True) for message in adapted], reply, own)
            raise

    def _apply(self, messages: list[Message], reply: bool, arguments: dict[str, Any]) -> str:
        options = self.arguments | arguments
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **options)
        except Exception as error:  # Templates raise what they like.
            raise Refusal(first_line(error)) from error

    def _adapted(self, message: Message) -> Message:
        role = str(message.get("role"))
        if role == "developer" and not self._knows_developer:
            role = "system"
            message = message | {"role": role}
        if message.get("reasoning_content"):  # transformers adds its other names, but not this one
            message = {"reasoning": message["reasoning_content"]} | message
        content = message.get("content")
        if role == "tool" and isinstance(content, dict):
            return message  # Some templates write a tool's result as JSON themselves.
        parts = listed(content) or [""]
        # Parts stay parts, and text stays text, wherever the template reads that form.
        wants_parts = isinstance(content, list | tuple) or not self._reads_content(role, as_parts=False)
        as_parts = wants_parts and self._reads_content(role, as_parts=True)
        as_parts = as_parts or any(isinstance(part, Image) for part in parts)
        return with_arguments(message) | {"content": _as_parts(*parts) if as_parts else text_of(parts)}

    @functools.cached_property
    def _knows_developer(self) -> bool:
        source = str(self.tokenizer.chat_template)
        return "'developer" in source or '"developer' in source

    @functools.cached_property
    def _needs_wrapped_tools(self) -> bool:
        """Whether a tool must lie under `function`, as in OpenAI's requests. Data sets often leave that out."""
        question = [self._adapted({"role": "user", "content": QUESTION})]
        tool = {"name": PROBE, "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
        shows_bare = PROBE in self._try(question, tools=[tool])
        return not shows_bare and PROBE in self._try(question, tools=[_wrapped(tool)])

    def _reads_content(self, role: str, as_parts: bool) -> bool:
        """Whether the template writes the text of that role's content in that form, and not the list around it."""
        if role not in ("system", "assistant", "tool"):
            role = "user"
        if (role, as_parts) not in self._reads:
            text = self._try(self._around({"role": role, "content": _as_parts(PROBE) if as_parts else PROBE}))
            self._reads[role, as_parts] = PROBE in text and not (as_parts and _shows_a_list(text))
        return self._reads[role, as_parts]

    def _around(self, message: Message) -> list[Message]:
        """A short conversation in which the message is in its place."""
        if message["role"] == "user":
            return [message]
        question = self._adapted({"role": "user", "content": QUESTION})
        if message["role"] == "system":
            return [message, question]
        if message["role"] == "assistant":
            return [question, message, question]
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        calling = self._adapted({"role": "assistant", "tool_calls": [call]})
        return [question, calling, message | {"name": "f", "tool_call_id": call["id"]}]

    def _try(self, messages: list[Message], **arguments: Any) -> str:
        try:
            return self._apply(messages, True, arguments)
        except Refusal:
            return ""


def _shows_a_list(text: str) -> bool:
    return f"'text': '{PROBE}" in text or f'"text": "{PROBE}' in text


def _wrapped(tool: Any) -> Any:
    is_bare = isinstance(tool, dict) and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool
