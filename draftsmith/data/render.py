"""A turn through any chat template: its prompt, the answer that continues those exact tokens, and what is left out."""

import re
from collections.abc import Iterator
from dataclasses import replace

from draftsmith.data.document import stop_length
from draftsmith.data.readers.formats import Conversation, Dropped, without_last_answers
from draftsmith.target.chat import ANSWERED, Chat, Message, shared_length
from draftsmith.target.messages import SYSTEM_ROLES
from draftsmith.target.reasoning import CLOSING, OPENING, closing_of
from draftsmith.target.template import PROBE, Refusal

LONGEST_REASON = 120
# A tag, or else a word, of a template's own text.
FIRST_MARK = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\S+")
UNFINISHED_TAG = re.compile(r"<[^<>\s]{0,40}$|\[[^\[\]\s]{0,40}$")
LONGEST_TAG = 41
#: The tag with which a prompt ends lies within this many characters of its end.
TAIL = 64
#: Enough of a conversation for each kind of message to occur, as a rule.
MESSAGES_TRIED = 8


def render(chat: Chat, conversation: Conversation, turns: int, reply: bool) -> str:
    """The first `turns` messages as text; with `reply`, up to where the assistant starts to write."""
    try:
        return chat.render(conversation.messages[:turns], reply, conversation.tools, conversation.arguments)
    except Refusal as refusal:
        raise Dropped(f"refused by the chat template: {refusal.reason[:LONGEST_REASON]}") from refusal


def exchange_at(chat: Chat, conversation: Conversation, turn: int, stops: set[int]) -> tuple[list[int], list[int]]:
    """The tokens of the prompt and of the answer at the index `turn`. The answer ends with its stop token."""
    prompt = render(chat, conversation, turn, reply=True)
    answer = chat.encode_after(prompt, _answer_text(chat, conversation, turn, prompt))
    # What follows the stop token, such as a newline or the next turn's header, is the template's.
    if length := stop_length(answer, stops):
        answer = answer[:length]
    # Some templates close an answer only with the start of the next turn. A call may end with another token.
    elif chat.end_of_turn in stops and "tool_calls" not in conversation.messages[turn]:
        answer.append(chat.end_of_turn)
    return chat.encode(prompt), answer


def _answer_text(chat: Chat, conversation: Conversation, turn: int, prompt: str) -> str:
    """What the model would have written after `prompt`, and then whatever the template closes a turn with."""
    answered = render(chat, conversation, turn + 1, reply=False)
    if answered.startswith(prompt):
        answer = answered[len(prompt) :]
    else:
        answer = answered[_answer_start(chat, conversation, turn, prompt, answered) :]
        # Where the prompt has closed the thought, the answer begins after any that the template wrote.
        if _ending(CLOSING, prompt):
            answer = CLOSING.split(answer, maxsplit=1)[-1]
    return _with_thought(prompt, answer, conversation.messages[turn]) if chat.templated else answer


def _answer_start(chat: Chat, conversation: Conversation, turn: int, prompt: str, answered: str) -> int:
    """Where the answer begins, for a template that renders a conversation differently once it is answered."""
    # What stays the same under another answer is not the answer, however the earlier turns are rewritten.
    other = replace(conversation, messages=[*conversation.messages[:turn], ANSWERED])
    own_words = _common_prefix(answered, render(chat, other, turn + 1, reply=False))

    # Before its own words, the model writes all that comes after the generation prompt, such as an empty thought.
    header = prompt[_common_prefix(prompt, render(chat, conversation, turn, reply=False)) :].lstrip()
    first_mark = FIRST_MARK.match(header)
    header_start = answered.rfind(first_mark.group(), 0, own_words) if first_mark else -1
    if header_start < 0 or own_words - header_start > len(header) + 2 * LONGEST_TAG:
        return own_words
    return header_start + _common_prefix(header, answered[header_start:])


def _common_prefix(first: str, second: str) -> int:
    """The length of the common prefix, without the start of a tag in which the two differ."""
    length = shared_length(first, second)
    unfinished = UNFINISHED_TAG.search(first, max(0, length - LONGEST_TAG), length)
    return unfinished.start() if unfinished else length


def _with_thought(prompt: str, answer: str, message: Message) -> str:
    """The answer with its reasoning, which many templates cut out of a finished turn although the model wrote it."""
    opened = _ending(OPENING, prompt)
    closing = CLOSING.search(answer)
    if _ending(CLOSING, prompt):  # thinking is off
        return answer

    inline = CLOSING.search(message["content"])
    if inline:
        thought = message["content"][: inline.end()].lstrip()
        words = OPENING.sub("", message["content"][: inline.start()], count=1).strip()
    elif opened:
        words = message.get("reasoning_content", "").strip()
        thought = words + (closing.group() if closing else closing_of(opened.group()))
    else:
        return answer

    is_whole = closing is not None and words in answer[: closing.start()]
    if not is_whole:
        # Any thought that the template wrote is an empty one, in place of the message's or before it.
        rest = answer[closing.end() :] if closing else answer
        answer = rest if rest.lstrip().startswith(thought.strip()) else thought + rest
    again = OPENING.match(answer.lstrip()) if opened else None
    return answer.lstrip()[again.end() :] if again else answer


def _ending(tag: re.Pattern[str], prompt: str) -> re.Match[str] | None:
    tail = prompt[-TAIL:]
    return next((match for match in tag.finditer(tail) if match.end() == len(tail)), None)


def unused_by_template(chat: Chat, conversation: Conversation, with_answers: bool) -> list[str]:
    """The names of the row's parts that do not change the rendered text. The last answer counts only `with_answers`."""
    messages = conversation.messages[:MESSAGES_TRIED]
    turn = len(without_last_answers(messages))
    answered = with_answers and turn < len(messages)
    opening = replace(conversation, messages=messages[: turn + answered])
    if not chat.templated:
        return [name for name, _ in _variations(opening) if name in ("tools", "tool calls", *opening.arguments)]

    def text_of(variation: Conversation) -> str | None:
        try:
            prompt = render(chat, variation, turn, reply=True)
            return prompt + _answer_text(chat, variation, turn, prompt) if answered else prompt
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
