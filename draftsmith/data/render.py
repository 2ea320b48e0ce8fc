"""Turn conversations into tokens and loss masks, for any chat template."""

import bisect
import itertools
from dataclasses import replace

from draftsmith.data.document import Document
from draftsmith.data.exchange import exchange_at, render
from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.target.chat import Chat
from draftsmith.target.messages import Message, has_broken_arguments

MIN_ANSWER_TOKENS = 2  # a root and a label
# The reasons under which dropped rows are counted.
TOO_LONG = "prompt fills data.max_length"
NO_ANSWER = "no answer of two tokens or more"

#: The keys with which OpenAI's files, and those of other trainers, take an answer out of the loss.
SUPERVISION_KEYS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
MASK_KEYS = {"loss_mask", "assistant_masks", "completion_mask", "train_detail"}

#: Where each answer needs a document of its own, a row's cost grows with the square of their number.
MOST_SEPARATE_ANSWERS = 32
# For a first guess at how many turns fit.
MOST_CHARACTERS_PER_TOKEN = 8
CHARACTERS_AROUND_A_MESSAGE = 16


def asked_turns(conversation: Conversation) -> list[int]:
    """Where the target is to write: in place of each answer, and after a last message that is none."""
    messages = conversation.messages
    roles = [message["role"] for message in messages] + ["assistant"]
    turns = [turn for turn in _assistant_turns(roles) if roles[turn - 1] != "assistant"]
    # An answer that is switched off, such as a few-shot example, is only history.
    turns = [turn for turn in turns[:-1] if _is_supervised(messages[turn])] + turns[-1:]
    return [turn for turn in turns if turn not in conversation.repeated_turns]


def prompts_to_answer(chat: Chat, conversation: Conversation, turns: list[int], max_length: int) -> list[list[int]]:
    """The generation prompts of the first of `turns`, as far as they fit."""
    count, last = _fitting_turns(chat, conversation, turns[:MOST_SEPARATE_ANSWERS], max_length)
    if not count:
        return []
    earlier = [chat.encode(render(chat, conversation, turn, reply=True)) for turn in turns[: count - 1]]
    # A template that drops earlier reasoning can make a later prompt the shorter one.
    return [prompt for prompt in [*earlier, last] if len(prompt) <= max_length - MIN_ANSWER_TOKENS]


def answer_turns(conversation: Conversation) -> list[int]:
    """The indices of the answers to learn from."""
    messages = conversation.messages
    turns = _assistant_turns([message["role"] for message in messages])
    return [turn for turn in turns if _is_supervised(messages[turn])]


def _is_supervised(answer: Message) -> bool:
    """A file may switch an answer off. A call with broken arguments is not rendered as the model wrote it."""
    is_off = any(answer.get(key) in (0, "0", "false") for key in SUPERVISION_KEYS) or answer.get("masked") is True
    return not is_off and not has_broken_arguments([answer])


def refuse_token_masks(conversation: Conversation) -> None:
    """Masks over another trainer's tokens, or over characters, cannot be followed."""
    names = {name.rpartition(".")[2].lower() for name in conversation.left_out}
    names |= {key for message in conversation.messages for key, value in message.items() if isinstance(value, list)}
    if masks := sorted(names & ({*MASK_KEYS, "labels"} if "input_ids" in names else MASK_KEYS)):
        raise Dropped(f"{masks[0]}, which is not supported")


def written_documents(
    chat: Chat, conversation: Conversation, row: int, max_length: int, stops: set[int]
) -> list[Document]:
    """Documents with the file's own answers.

    Each answer follows the exact tokens of its generation prompt. Where a template rewrites earlier turns,
    the later answer starts a document of its own.
    """
    if conversation.text is not None:
        documents = _text_documents(chat, conversation.text, row, max_length)
    else:
        documents = _chat_documents(chat, conversation, row, max_length, stops)
    supervised = [document for document in documents if document.supervised_tokens]
    if not supervised:
        raise Dropped(NO_ANSWER)
    return supervised


def _text_documents(chat: Chat, text: str, row: int, max_length: int) -> list[Document]:
    """Plain text in pieces of `max_length` tokens, supervised throughout."""
    tokens = chat.tokenizer(text, verbose=False).input_ids
    documents = []
    for start in range(0, len(tokens), max_length):
        piece = tokens[start : start + max_length]
        loss_mask = [False] + [True] * (len(piece) - 1)  # nothing predicts a first token
        documents.append(Document(row, piece, loss_mask))
    return documents


def _chat_documents(
    chat: Chat, conversation: Conversation, row: int, max_length: int, stops: set[int]
) -> list[Document]:
    turns = answer_turns(conversation)
    count, last_prompt = _fitting_turns(chat, conversation, turns, max_length)
    if turns and not count:
        raise Dropped(TOO_LONG)
    turns = turns[:count]

    documents = []
    earlier = _joined_answers(chat, conversation, turns[:-1], row, stops) if count > 2 else None
    if earlier and _starts_with(last_prompt, earlier.tokens):
        documents.append(earlier)
        turns = turns[-1:]
    for turn in turns[:MOST_SEPARATE_ANSWERS]:
        prompt, answer = exchange_at(chat, conversation, turn, stops)
        if not documents or not _starts_with(prompt, documents[-1].tokens):
            documents.append(Document(row, [], []))
        # A turn that extends the document so far leaves its answers supervised.
        document = documents[-1]
        _extend(document, prompt[len(document.tokens) :], answer[: max(0, max_length - len(prompt))])
    return documents


def _joined_answers(
    chat: Chat, conversation: Conversation, turns: list[int], row: int, stops: set[int]
) -> Document | None:
    """One document for these answers in linear time, if the template only ever appends. The caller checks that.

    Each answer is rendered after a short stand-in for its history: the opening, and the answer before it.
    """
    messages = conversation.messages
    opening = messages[: turns[0]]
    document = Document(row, [], [])
    first_prompt, answer = exchange_at(chat, conversation, turns[0], stops)
    _extend(document, first_prompt, answer)
    for previous, turn in itertools.pairwise(turns):
        short = replace(conversation, messages=opening + messages[previous : turn + 1])
        known = first_prompt + answer
        try:
            prompt, answer = exchange_at(chat, short, len(short.messages) - 1, stops)
        except Dropped:
            return None
        if not _starts_with(prompt, known):
            return None
        _extend(document, prompt[len(known) :], answer)
    return document


def _extend(document: Document, prompt: list[int], answer: list[int]) -> None:
    document.tokens += prompt + answer
    document.loss_mask += [False] * len(prompt) + [True] * len(answer)


def _assistant_turns(roles: list[str]) -> list[int]:
    """A greeting before the user's first words answers nothing."""
    first_question = roles.index("user") if "user" in roles else len(roles)
    return [turn for turn in range(first_question, len(roles)) if roles[turn] == "assistant"]


def _fitting_turns(chat: Chat, conversation: Conversation, turns: list[int], max_length: int) -> tuple[int, list[int]]:
    """How many of the turns have a prompt that leaves room for an answer, and the prompt of the last that does.

    An interpolation search on the messages' sizes, so that a row of any length takes a few renderings.
    """
    room = max_length - MIN_ANSWER_TOKENS
    message_sizes = (len(message["content"]) + CHARACTERS_AROUND_A_MESSAGE for message in conversation.messages)
    size_before = list(itertools.accumulate(message_sizes, initial=len(str(conversation.tools))))
    sizes = [size_before[turn] for turn in turns]

    fitting = 0  # so many turns are known to fit
    most = len(turns)  # and no more than so many can
    prompt: list[int] = []
    size_that_fits = float(room * MOST_CHARACTERS_PER_TOKEN)
    while fitting < most:
        count = min(most, max(fitting + 1, bisect.bisect_right(sizes, size_that_fits)))
        tokens = chat.encode(render(chat, conversation, turns[count - 1], reply=True))
        if len(tokens) <= room:
            fitting = count
            prompt = tokens
        else:
            most = count - 1
        size_that_fits = sizes[count - 1] * room / max(1, len(tokens))
    return fitting, prompt


def _starts_with(tokens: list[int], prefix: list[int]) -> bool:
    return tokens[: len(prefix)] == prefix
