"""What a row holds and the chat template does not write. A server would lose it too, but not tell."""

from collections.abc import Iterator
from dataclasses import replace

from draftsmith.data.exchange import answer_text, render
from draftsmith.data.readers.formats import SYSTEM_ROLES, Conversation, Dropped
from draftsmith.target.chat import Chat, Message
from draftsmith.target.template import PROBE

#: Enough of a conversation for each kind of message to occur, as a rule.
MESSAGES_TRIED = 8


def unused_by_template(chat: Chat, conversation: Conversation, with_answers: bool) -> list[str]:
    """The names of the things without which the text is the same. The last answer counts only `with_answers`."""
    messages = conversation.messages[:MESSAGES_TRIED]
    turn = len(messages)
    while turn and messages[turn - 1]["role"] == "assistant":
        turn -= 1
    answered = with_answers and turn < len(messages)
    opening = replace(conversation, messages=messages[: turn + answered])
    if not chat.templated:
        return [name for name, _ in _variations(opening) if name in ("tools", "tool calls", *opening.arguments)]

    def text_of(variation: Conversation) -> str | None:
        try:
            prompt = render(chat, variation, turn, reply=True)
            return prompt + answer_text(chat, variation, turn, prompt) if answered else prompt
        except Dropped:
            return None

    variations = list(_variations(opening))
    whole = text_of(opening) if variations else None
    return [name for name, variation in variations if whole and text_of(variation) == whole]


def _variations(conversation: Conversation) -> Iterator[tuple[str, Conversation]]:
    """For each thing that a template may not know, the conversation with that thing changed."""
    messages = conversation.messages
    if conversation.tools:
        yield "tools", replace(conversation, tools=None)
    for name, value in conversation.arguments.items():
        # Leaving a switch out may mean just what it says, so it is turned over.
        other = not value if isinstance(value, bool) else PROBE if isinstance(value, str) else None
        yield name, replace(conversation, arguments=conversation.arguments | {name: other})

    for name, roles in (("system prompt", SYSTEM_ROLES), ("tool results", ("tool",))):
        if any(message["role"] in roles for message in messages):
            changed = [message | {"content": PROBE} if message["role"] in roles else message for message in messages]
            yield name, replace(conversation, messages=changed)
    if any("tool_calls" in message for message in messages):
        yield "tool calls", replace(conversation, messages=[_without(message, "tool_calls") for message in messages])
    # Templates drop the reasoning of earlier turns on purpose.
    if messages and "reasoning_content" in messages[-1]:
        changed = [*messages[:-1], _without(messages[-1], "reasoning_content")]
        yield "reasoning", replace(conversation, messages=changed)


def _without(message: Message, left_out: str) -> Message:
    return {key: value for key, value in message.items() if key != left_out}
