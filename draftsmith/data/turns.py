"""Which turns of a conversation the target answers, and which of a file's own answers are learnt from."""

from dataclasses import replace

import xxhash

from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.target.messages import Message, has_broken_arguments

#: The keys with which OpenAI's files, and those of other trainers, take an answer out of the loss.
SUPERVISION_KEYS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask")


def asked_turns(conversation: Conversation) -> list[int]:
    """Where the target is to write: in place of each answer, and after a last message that is none."""
    messages = conversation.messages
    roles = [message["role"] for message in messages] + ["assistant"]
    turns = [turn for turn in _assistant_turns(roles) if roles[turn - 1] != "assistant"]
    # An answer that is switched off, such as a few-shot example, is only history.
    turns = [turn for turn in turns[:-1] if _is_supervised(messages[turn])] + turns[-1:]
    return [turn for turn in turns if turn not in conversation.repeated_turns]


def answer_turns(conversation: Conversation) -> list[int]:
    """The indices of the answers to learn from."""
    messages = conversation.messages
    turns = _assistant_turns([message["role"] for message in messages])
    return [turn for turn in turns if _is_supervised(messages[turn])]


def _assistant_turns(roles: list[str]) -> list[int]:
    """A greeting before the user's first words answers nothing."""
    first_question = roles.index("user") if "user" in roles else len(roles)
    return [turn for turn in range(first_question, len(roles)) if roles[turn] == "assistant"]


def _is_supervised(answer: Message) -> bool:
    """A file may switch an answer off. A call with broken arguments is not rendered as the model wrote it."""
    is_off = any(answer.get(key) in (0, "0", "false") for key in SUPERVISION_KEYS) or answer.get("masked") is True
    return not is_off and not has_broken_arguments([answer])


def without_repeats(conversation: Conversation, seen: set[int]) -> Conversation | Dropped:
    """Each request in a log repeats its history. A turn whose prompt is among those `seen` is not answered again."""
    turns = asked_turns(conversation)
    if conversation.follow_ups or not turns:
        return conversation
    history = xxhash.xxh3_64(replace(conversation, messages=[]).as_bytes())
    prompts = {}
    for turn, message in enumerate(conversation.messages, start=1):
        history.update(Conversation([message]).as_bytes())
        prompts[turn] = history.intdigest()
    repeated = {turn for turn in turns if prompts[turn] in seen}
    seen.update(prompts[turn] for turn in turns)
    return Dropped("duplicate") if len(repeated) == len(turns) else replace(conversation, repeated_turns=repeated)
