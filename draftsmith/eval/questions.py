"""The benchmark's questions, and whether a head has seen them."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from draftsmith.data.config import DataConfig, Source
from draftsmith.data.given import records_of
from draftsmith.data.readers.finding import source_files
from draftsmith.data.readers.formats import Conversation, Dropped, check_images, to_conversation
from draftsmith.data.shards import read_spans
from draftsmith.data.sources import read_conversations
from draftsmith.data.store import Store
from draftsmith.data.turns import asked_turns, without_repeats
from draftsmith.engine.prompt import check_prompt
from draftsmith.errors import UserError
from draftsmith.eval.config import EvalConfig
from draftsmith.eval.results import UNCHECKED_PROMPTS
from draftsmith.files import read_json
from draftsmith.paths import absolute, on_disk
from draftsmith.target.chat import Chat, Message, shared_length
from draftsmith.target.messages import images_of
from draftsmith.target.spec import TargetSpec
from draftsmith.target.vision.spans import token_key
from draftsmith.terminal import log

BUNDLED_FILE = Path(__file__).with_name("prompts.jsonl")
HUB_NAMES = {"gsm8k": "openai/gsm8k", "humaneval": "openai/openai_humaneval"}
# The origins that are not a path.
BUNDLED = "the bundled prompts"
IN_MEMORY = "the prompts given in Python"
OTHER_PROMPTS = "Give eval.path other prompts, or leave it out for the bundled ones."


@dataclass
class Question(Conversation):
    """A row, up to the last turn that the assistant is to answer. Its `label` is its own id, or else its number."""

    turns: list[int] = field(default_factory=list)
    """For each turn to answer, how many of the messages come before it."""
    origin: str = BUNDLED
    """`eval.path`, `BUNDLED` or `IN_MEMORY`."""


def prompt_tokens(chat: Chat, question: Question, messages: list[Message]) -> list[int]:
    """The prompt for the turn of `question` whose history is `messages`."""
    return chat.encode(chat.render(messages, reply=True, tools=question.tools, arguments=question.arguments))


def read_questions(
    config: EvalConfig, chat: Chat, spec: TargetSpec, prompts: Iterable[Any] | None = None
) -> list[Question]:
    """The questions, each checked against the context.

    `prompts` take the place of `eval.path`: strings, message lists, dict rows or a `datasets.Dataset`.
    """
    rows: Iterator[Conversation | Dropped]
    if prompts is None:
        origin = config.path or BUNDLED
        rows = read_conversations(_source(config))
    else:
        origin = IN_MEMORY
        rows = (to_conversation(where, record, config.columns) for where, record in records_of(prompts))

    questions = []
    dropped = Counter[str]()
    asked: set[int] = set()
    for number, row in itertools.islice(enumerate(rows, start=1), 0, None, config.stride):
        try:
            if isinstance(row, Dropped):
                raise row
            check_images(row, chat)
        except Dropped as error:
            dropped[str(error)] += 1
            continue
        if config.engine and images_of(row.messages):
            raise UserError(f"{row.where} has an image, and an engine is sent only tokens. Leave out eval.engine.")
        question = _to_question(row, number, origin, config.turns, asked)
        if origin == BUNDLED:
            _shorten_to_fit(question, chat, room=spec.context // 2)
        first_prompt = prompt_tokens(chat, question, question.messages[: question.turns[0]])
        check_prompt(first_prompt, spec, f"Row {number} of {origin}")
        questions.append(question)
        if len(questions) == config.limit:
            break

    for reason, count in dropped.items():
        log.warning("%d evaluation rows were dropped: %s.", count, reason)
    if any(question.constraint for question in questions) and not config.sampling(0).is_constrained:
        log.warning("The rows' own schemas and regexes are not applied. Set eval.json_schema or eval.regex.")
    if not questions:
        raise UserError(f"There is no usable prompt in {origin}. Check the rows and eval.stride.")
    return questions


def refuse_training_files(config: EvalConfig, data: DataConfig, questions: int) -> None:
    """Before training, as it may well read all of a file, and `unseen_questions` would refuse only afterwards."""
    if not config.path or (data.rows and (config.limit or data.rows < questions * config.stride)):
        return  # With `data.rows`, some of the prompts may be left over.
    sources = [source for source in data.sources if source.path and source.columns == config.columns]
    sources = [source for source in sources if on_disk(str(absolute(str(source.path))))]  # They may be gone by now.
    trained_on = {file.resolve() for source in sources for file in source_files(source) or []}
    if (files := source_files(_source(config))) and all(file.resolve() in trained_on for file in files):
        raise UserError(
            f"eval.path={config.path} is among the training data, and would flatter the head. {OTHER_PROMPTS}"
        )


def training_stores(head: Path) -> list[Path]:
    """Where the head's data was. A moved head has also learnt the prompts of its proxy."""
    training = read_json(head / "config.json").get("training") or {}
    return [(head / training[name]["folder"]).resolve() for name in ("data", "proxy_data") if name in training]


def unseen_questions(heads: list[Path], questions: list[Question], chat: Chat) -> tuple[list[Question], list[str]]:
    """The turns that no head was trained on, and a warning if any was left out or some could not be checked."""
    folders = {folder for head in heads for folder in training_stores(head)}
    unseen = questions
    for folder in filter(Store.exists, folders):
        unseen = not_in_store(unseen, chat, Store(folder))
    warnings = [] if all(map(Store.exists, folders)) else [UNCHECKED_PROMPTS]
    count, kept = (sum(len(question.turns) for question in some) for some in (questions, unseen))
    if not unseen:
        raise UserError(f"All {count} evaluation prompts are in the head's training data. {OTHER_PROMPTS}")
    if kept < count:
        warning = f"Left out {count - kept} of {count} prompts, as they are in the head's training data."
        log.warning(warning)  # A program that compares two heads may never look at the results' warnings.
        warnings.append(warning)
    return unseen, warnings


def not_in_store(questions: list[Question], chat: Chat, store: Store) -> list[Question]:
    """The questions, with only the turns with whose prompt no document of the store begins."""
    prompts = [
        {turn: list(map(token_key, prompt_tokens(chat, one, one.messages[:turn]))) for turn in one.turns}
        for one in questions
    ]
    ordered = sorted(prompt for by_turn in prompts for prompt in by_turn.values())
    seen = set()
    entries = sorted(store.entries, key=lambda entry: entry.shard)
    for entry, (ids, _) in zip(entries, read_spans(store.folder, entries, signals=()), strict=True):
        tokens = list(map(token_key, store.read(entry, annotated=False).tokens)) if entry.images else ids.tolist()
        # A text's prefixes sort before it, the longest last. One prompt may be a prefix of another.
        end = bisect.bisect_right(ordered, tokens)
        while end:
            nearest = ordered[end - 1]
            shared = shared_length(nearest, tokens)
            if shared == len(nearest):
                seen.add(tuple(nearest))
            end = bisect.bisect_right(ordered, tokens[:shared], hi=end - 1)
    unseen = [[turn for turn, prompt in by_turn.items() if tuple(prompt) not in seen] for by_turn in prompts]
    return [replace(question, turns=turns) for question, turns in zip(questions, unseen, strict=True) if turns]


def _source(config: EvalConfig) -> Source:
    """Local files as they are named, or a hub data set's test split."""
    path = config.path or str(BUNDLED_FILE)
    source = Source(path, split=config.split, subset=config.subset, columns=config.columns)
    if source_files(source) is not None:
        return source
    source.path = HUB_NAMES.get(path.lower(), path)
    source.split = source.split or "test"
    if source.path == HUB_NAMES["gsm8k"]:
        source.subset = source.subset or "main"
    return source


def _to_question(row: Conversation, number: int, origin: str, max_turns: int | None, asked: set[int]) -> Question:
    question = Question(**vars(row), origin=origin)
    # A copy, as the rows may be the caller's own.
    messages = list(row.messages) or [{"role": "user", "content": row.text}]
    new = without_repeats(row, asked)
    turns = asked_turns(row)[-1:] if isinstance(new, Dropped) else asked_turns(new)
    question.turns = turns[:max_turns] or [len(messages)]
    question.messages = messages[: question.turns[-1]]
    question.follow_ups = row.follow_ups[: max_turns and max_turns - len(question.turns)]
    question.label = number if row.label is None else row.label
    return question


def _shorten_to_fit(question: Question, chat: Chat, room: int) -> None:
    """The bundled prompts are ours, so a short context is no mistake of the user's."""
    message = question.messages[0]
    while len(message["content"]) > 1 and len(prompt_tokens(chat, question, [message])) > room:
        message["content"] = message["content"][: len(message["content"]) // 2]
