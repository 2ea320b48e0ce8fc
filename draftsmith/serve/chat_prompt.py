"""From a chat request to the tokens of its prompt."""

import json
from typing import Any

from draftsmith.serve.errors import ApiError, quoted
from draftsmith.serve.protocol import ChatRequest
from draftsmith.serve.response_format import PROBE_FUNCTION, PROBE_TOOL
from draftsmith.target.chat import ANSWERED, ASKED, Chat
from draftsmith.target.messages import (
    BROKEN_ARGUMENTS,
    SYSTEM_ROLES,
    Message,
    NotText,
    has_broken_arguments,
    image_name,
    images_of,
)
from draftsmith.target.template import PROBE, RESERVED_ARGUMENTS

#: Text in these roles comes from outside the client's program, so it cannot open a turn of another role.
UNTRUSTED_ROLES = ("user", "tool", "function")
#: Unicode noncharacters, which no text holds. No token spans the place that they mark.
TOKEN_BREAK = "\ufdd0\ufdd1"


class ChatPrompter:
    """Renders requests through one chat template, whose limits it probes once."""

    def __init__(self, chat: Chat, context: int, max_images: int = 0) -> None:
        self.chat = chat
        self.context = context
        self.max_images = max_images
        plain = chat.probe([ASKED])
        self.takes_tools = chat.probe([ASKED], tools=[PROBE_TOOL]) != plain
        self.needs_descriptions = not chat.probe([ASKED], tools=[PROBE_TOOL | {"function": PROBE_FUNCTION}])
        system, developer = ({"role": role, "content": PROBE} for role in SYSTEM_ROLES)
        turns = [system, developer, ASKED, ANSWERED, system, ASKED]
        self.takes_many_system_messages = chat.probe(turns).count(PROBE) >= 3

        # DeepSeek's role marks are added tokens that are not called special.
        added = chat.tokenizer.added_tokens_decoder.values()
        marks = (token.content for token in added if token.special or token.content in plain)
        self.control_tokens = [mark for mark in marks if len(mark.strip()) > 1]

    def tokens(self, request: ChatRequest, warnings: list[str]) -> list[int]:
        for sent in request.messages:
            if name := image_name(dict(sent)):
                self.chat.processor_for(name)  # which refuses if the model reads no images
                if sent.role != "user":
                    raise NotText(name)
        messages = [self._escaped(message.for_template()) for message in request.messages]
        images = images_of(messages)
        if len(images) > self.max_images:
            message = f"The request has {len(images)} images, and serve.max_images is {self.max_images}. Send fewer."
            raise ApiError(message, param="messages")
        for image in images:
            image.open()  # All sizes are checked before any image is decoded.
        describes_tools = request.forces_call and not self.takes_tools
        if describes_tools:
            warnings.append("This model's chat template takes no tools, so they were described in the system message.")
            functions = json.dumps(request.callable_functions, ensure_ascii=False)
            messages.append({"role": "system", "content": f"Answer by calling one of these functions: {functions}"})
        if describes_tools or not self.takes_many_system_messages:
            messages = _with_one_system_message(messages)
        if has_broken_arguments(messages):
            warnings.append(f"In messages, {BROKEN_ARGUMENTS}.")
        arguments = self._arguments(request, warnings)
        if request.continues:
            text = self._render_unfinished(messages, arguments)
        else:
            text = self.chat.render(messages, request.starts_turn, arguments=arguments)

        # With more pieces than this, the prompt is refused for its length anyway.
        first, *others = text.split(TOKEN_BREAK, self.context)
        tokens = self.chat.encode(first)
        for piece in others:
            tokens += self.chat.encode(piece, opening=False)
        return self.chat.processor_for("images").attach(tokens, images) if images else tokens

    def _escaped(self, message: Message) -> Message:
        """A control token in a user's text is spelled with ordinary tokens."""
        if message["role"] not in UNTRUSTED_ROLES:
            return message
        text = message["content"]
        for token in self.control_tokens:
            text = text.replace(token, token[0] + TOKEN_BREAK + token[1:])
        return message | {"content": text}

    def _render_unfinished(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        """The conversation up to the last character of its last message."""
        *earlier, last = messages
        marked = last | {"content": f"{last['content']}{PROBE} "}
        text, found, rest = self.chat.render([*earlier, marked], False, arguments=arguments).rpartition(PROBE)
        if not found:
            message = "The chat template leaves out the last message, so continue_final_message cannot go on with it."
            raise ApiError(message, param="continue_final_message")
        # A template that trims messages has never shown the model one that ends with a space.
        return text if rest.startswith(" ") else text.rstrip()

    def _arguments(self, request: ChatRequest, warnings: list[str]) -> dict[str, Any]:
        """The template's variables for this request."""
        source = str(self.chat.tokenizer.chat_template)
        arguments = dict(request.chat_template_kwargs or {})
        for name in arguments.keys() & {"tools", *RESERVED_ARGUMENTS}:
            message = f"chat_template_kwargs takes the template's own variables, and {name} is not one."
            raise ApiError(message, param="chat_template_kwargs")

        if effort := request.reasoning_effort:
            if "enable_thinking" in source:
                arguments.setdefault("enable_thinking", effort != "none")
            if "reasoning_effort" in source or "enable_thinking" not in source:
                arguments.setdefault("reasoning_effort", effort)
        if request.documents:
            if "documents" not in source:
                message = "This model's chat template takes no documents. Put them in a message."
                raise ApiError(message, param="documents")
            arguments["documents"] = request.documents
        unused = [name for name in arguments if name not in source]
        warnings += [f"The chat template has no variable {quoted(name)}, so it was ignored." for name in unused]
        if (tools := request.offered_tools) and self.takes_tools:
            blank = {"description": ""} if self.needs_descriptions else {}
            arguments["tools"] = [tool | {"function": blank | tool["function"]} for tool in tools]
        elif tools and not request.forces_call:
            message = "This model's chat template takes no tools. Describe them in a message, or set tool_choice."
            raise ApiError(message, param="tools")
        return arguments


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """All system and developer messages as the first one, as in vLLM."""
    system = [message for message in messages if message["role"] in SYSTEM_ROLES]
    if not system:
        return messages
    joined = system[0] | {"content": "\n\n".join(message["content"] for message in system)}
    return [joined, *(message for message in messages if message["role"] not in SYSTEM_ROLES)]
