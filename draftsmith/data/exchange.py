"""One turn of a conversation as the model meets it: the prompt, and the answer that follows its very tokens."""

import re
from dataclasses import replace
from typing import NamedTuple

from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.data.thoughts import with_thought, without_thought
from draftsmith.target.chat import Chat, shared_length
from draftsmith.target.template import ANSWER, Refusal

REFUSED = "refused by the chat template"
LONGEST_REASON = 120
# A tag, or else a word, of a template's own text.
FIRST_MARK = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\S+")
UNFINISHED_TAG = re.compile(r"<[^<>\s]{0,40}$|\[[^\[\]\s]{0,40}$")
LONGEST_TAG = 41


class Exchange(NamedTuple):
    """Token ids."""

    prompt: list[int]
    answer: list[int]


def render(chat: Chat, conversation: Conversation, turns: int, reply: bool) -> str:
    """The first `turns` messages as text; with `reply`, up to where the assistant starts to write."""
    try:
        return chat.render(conversation.messages[:turns], reply, conversation.tools, conversation.arguments)
    except Refusal as refusal:
        raise Dropped(f"{REFUSED}: {refusal.reason[:LONGEST_REASON]}") from refusal


def exchange_at(chat: Chat, conversation: Conversation, turn: int, stops: set[int]) -> Exchange:
    """For the assistant's message at the index `turn`. The answer ends with its stop token."""
    prompt = render(chat, conversation, turn, reply=True)
    answer = answer_text(chat, conversation, turn, prompt)
    tokens = chat.encode_after(prompt, answer)
    # A turn that calls a tool may end otherwise than one that answers.
    end_of_turn = None if "tool_calls" in conversation.messages[turn] else chat.end_of_turn
    return Exchange(chat.encode(prompt), _until_stop(tokens, stops, end_of_turn))


def answer_text(chat: Chat, conversation: Conversation, turn: int, prompt: str) -> str:
    """What the model would have written after `prompt`, and then whatever the template closes a turn with."""
    answered = render(chat, conversation, turn + 1, reply=False)
    if answered.startswith(prompt):
        answer = answered[len(prompt) :]
    else:
        answer = without_thought(prompt, answered[_answer_start(chat, conversation, turn, prompt, answered) :])
    return with_thought(prompt, answer, conversation.messages[turn]) if chat.templated else answer


def _answer_start(chat: Chat, conversation: Conversation, turn: int, prompt: str, answered: str) -> int:
    """Where the answer begins, for a template that writes a conversation otherwise once it is answered."""
    # What stays the same under another answer is not the answer, however the earlier turns are rewritten.
    other_answer = [*conversation.messages[:turn], {"role": "assistant", "content": ANSWER}]
    own_words = _parting(answered, render(chat, replace(conversation, messages=other_answer), turn + 1, reply=False))

    # Before its own words, the model writes all that comes after the generation prompt, such as an empty thought.
    header = prompt[_parting(prompt, render(chat, conversation, turn, reply=False)) :].lstrip()
    first_mark = FIRST_MARK.match(header)
    header_start = answered.rfind(first_mark.group(), 0, own_words) if first_mark else -1
    if header_start < 0 or own_words - header_start > len(header) + 2 * LONGEST_TAG:
        return own_words
    return header_start + _parting(header, answered[header_start:])


def _parting(first: str, second: str) -> int:
    """The length of the common prefix, without the start of a tag in which the two differ."""
    length = shared_length(first, second)
    unfinished = UNFINISHED_TAG.search(first, max(0, length - LONGEST_TAG), length)
    return unfinished.start() if unfinished else length


def _until_stop(tokens: list[int], stops: set[int], end_of_turn: int | None) -> list[int]:
    """What follows the stop token, such as a newline or the next turn's header, is the template's."""
    for position, token in enumerate(tokens):
        if token in stops:
            return tokens[: position + 1]
    # Some templates close an answer only with the start of the next turn, which the model then writes.
    return [*tokens, end_of_turn] if end_of_turn in stops else tokens
