"""The benchmark's questions, and whether a head has seen them."""

import bisect
import itertools
from collections import Counter
from pathlib import Path

from draftsmith.data.config import Source
from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.data.readers.records import source_files
from draftsmith.data.sources import read_conversations
from draftsmith.data.store import Store
from draftsmith.decode.engine import check_prompt
from draftsmith.errors import UserError
from draftsmith.eval.config import EvalConfig
from draftsmith.target.chat import Chat, Message
from draftsmith.target.spec import TargetSpec
from draftsmith.terminal import log

BUNDLED = Path(__file__).with_name("prompts.jsonl")
HUB_NAMES = {"gsm8k": "openai/gsm8k", "humaneval": "openai/openai_humaneval"}


def _source(config: EvalConfig) -> Source:
    source = Source(config.path or str(BUNDLED), config.split, config.subset, columns=config.columns)
    if source_files(source) is None:
        source.path, source.split = HUB_NAMES.get(str(source.path).lower(), source.path), source.split or "test"
        source.subset = source.subset or ("main" if source.path == HUB_NAMES["gsm8k"] else None)
    return source


def prompt_tokens(chat: Chat, question: Conversation, messages: list[Message]) -> list[int]:
    return chat.encode(chat.render(messages, reply=True, tools=question.tools))


def _shorten_to_fit(question: Conversation, chat: Chat, room: int) -> None:
    """The bundled prompts are ours, so a short context is no mistake of the user's."""
    message = question.messages[0]
    while len(message["content"]) > 1 and len(prompt_tokens(chat, question, [message])) > room:
        message["content"] = message["content"][: len(message["content"]) // 2]


def read_questions(config: EvalConfig, chat: Chat, spec: TargetSpec) -> list[Conversation]:
    """Conversations that end where the assistant is to answer, each checked against the context."""
    questions, dropped = [], Counter[str]()
    rows = itertools.islice(enumerate(read_conversations(_source(config)), 1), 0, None, config.stride)
    for number, row in rows:
        if isinstance(row, Dropped):
            dropped[str(row)] += 1
            continue
        row.messages = row.messages or [{"role": "user", "content": row.text}]
        while row.messages[-1]["role"] == "assistant":
            row.messages.pop()
        row.follow_ups = row.follow_ups[: config.turns - 1 if config.turns else None]
        row.label, row.category = number if row.label is None else row.label, row.category or "all"
        if config.path is None:
            _shorten_to_fit(row, chat, spec.context // 2)
        check_prompt(
            prompt_tokens(chat, row, row.messages), spec, f"Row {number} of {config.path or 'the bundled prompts'}"
        )
        questions.append(row)
        if len(questions) == config.limit:
            break
    for reason, count in dropped.items():
        log.warning("%d evaluation rows were dropped: %s.", count, reason)
    if not questions:
        raise UserError(f"{config.path} has no usable prompt. Check the file and eval.stride.")
    return questions


def count_seen(questions: list[Conversation], chat: Chat, store: Store) -> int:
    """How many questions open a document of the store."""
    prompts = sorted(prompt_tokens(chat, question, question.messages) for question in questions)
    seen = set()
    for entry in store.entries:
        tokens = store.read(entry, annotated=False).tokens
        nearest = prompts[bisect.bisect_right(prompts, tokens) - 1]
        if tokens[: len(nearest)] == nearest:
            seen.add(tuple(nearest))
    return sum(tuple(prompt) in seen for prompt in prompts)
