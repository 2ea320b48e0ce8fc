"""Recognise the layout of a record and turn it into a conversation.

The UserErrors raised inside are clauses. `to_conversation` makes sentences of them, which start with the row's place.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftsmith.data.readers.columns import TEMPLATE_FIELDS, Columns, prompt_columns
from draftsmith.data.readers.images import read_images
from draftsmith.data.readers.messages import holds_messages, read_answer, read_messages, read_tools
from draftsmith.data.readers.rows import TOO_DEEP, Dropped
from draftsmith.data.readers.values import as_list, as_object, as_text, decoded, is_null, list_or_value, normal_key
from draftsmith.errors import UserError
from draftsmith.target.chat import Chat
from draftsmith.target.messages import SYSTEM_ROLES, Message, NotText, images_of, listed, refuse_media
from draftsmith.target.vision.image import BadImage

NO_PROMPT = "no prompt"
#: Fields that change the prompt in a way that draftsmith cannot follow. So does `add_generation_prompt: false`.
UNSUPPORTED_FIELDS = ("continue_final_message", "cachedcontent", "cached_content", "previous_response_id")
#: A data set's own columns may have these names, so they count only in a request.
UNSUPPORTED_IN_REQUESTS = ("chat_template", "suffix", "truncate_prompt_tokens", "prompt_embeds")
#: With these, DeepSeek's, Mistral's and Moonshot's APIs have the last message continued.
UNSUPPORTED_IN_MESSAGES = ("prefix", "partial")


@dataclass
class Conversation:
    """A row in the one form that all later stages read."""

    messages: list[Message] = field(default_factory=list)
    follow_ups: list[str] = field(default_factory=list)
    """Later user turns, each of which waits for an answer to the one before."""
    text: str | None = None
    """A plain document, which has no messages."""
    tools: list[Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """The row's own arguments for the chat template, its documents among them."""
    constraint: dict[str, Any] = field(default_factory=dict)
    """The `json_schema` or `regex` that a request holds its answer to."""
    category: str | None = None
    label: Any = None
    """The row's own `question_id`, as in Spec-Bench."""
    columns: dict[str, str] = field(default_factory=dict, compare=False)
    """For each part that was read, the name of its column."""
    left_out: list[str] = field(default_factory=list, compare=False)
    """The names of the row's other columns."""
    missing: list[str] = field(default_factory=list, compare=False)
    """The mapped columns that the row lacks."""
    repeated_turns: set[int] = field(default_factory=set, compare=False)
    """The turns whose prompt an earlier row has had."""
    where: str = field(default="", compare=False)
    """The row's place, for messages."""

    @property
    def has_system(self) -> bool:
        return any(message["role"] in SYSTEM_ROLES for message in self.messages)

    def as_bytes(self, answered: bool = True) -> bytes:
        """All that reaches the model. Unless `answered`, that is without the answers at its end."""
        messages = self.messages if answered else without_last_answers(self.messages)
        content = [messages, self.follow_ups, self.text, self.tools, self.arguments]
        return json.dumps(content, ensure_ascii=False, default=str, skipkeys=True).encode()


def without_last_answers(messages: list[Message]) -> list[Message]:
    ends = [end for end, message in enumerate(messages, 1) if message["role"] != "assistant"]
    return messages[: max(ends, default=0)]


def check_images(conversation: Conversation, chat: Chat) -> None:
    """Raises `Dropped` if the model reads no images, and otherwise a `BadImage` that names the row of any such."""
    try:
        for image in images_of(conversation.messages):
            chat.processor_for("images").expansion(image)
    except NotText as error:
        raise _not_text(conversation.where, error) from None
    except BadImage as error:
        raise BadImage(f"{conversation.where}: {error}") from None


def _not_text(where: str, error: NotText) -> Dropped:
    return Dropped(f"{error.name}, which is not text", f"{where} {error.clause}.")


def to_conversation(
    where: str, record: Any, columns: dict[str, str], folder: Path | None = Path()
) -> Conversation | Dropped:
    """Read a record in any known layout. `columns` maps parts to the user's own column names.

    The paths of images count from `folder`, and with none no file is opened.
    A row that is merely of no use comes back as `Dropped`. A broken or ambiguous one raises a UserError.
    """
    try:
        conversation = _convert(record() if callable(record) else record, columns, folder)
        conversation.where = where
        conversation.as_bytes()  # Bytes that were not UTF-8 have become lone surrogates, which fail here.
    except Dropped as dropped:
        return dropped
    except NotText as error:
        return _not_text(where, error)
    except UnicodeEncodeError:
        raise UserError(f"{where}: the text is not UTF-8. Save the file as UTF-8.") from None
    except (UserError, RecursionError) as error:
        raise UserError(f"{where}: {error if isinstance(error, UserError) else TOO_DEEP}.") from None
    return conversation


def _convert(record: Any, mapping: dict[str, str], folder: Path | None) -> Conversation:
    if isinstance(record, UserError | Dropped):
        raise record
    if isinstance(record, list):
        record = {"messages": record}
    elif isinstance(record, str | None):
        record = {"text": record}
    elif not isinstance(record, dict):
        raise UserError(f"a row should be an object, a list of messages or a string, not {record!r}")
    if all(is_null(value) for value in record.values()):
        raise Dropped(NO_PROMPT)
    row = Columns(record, mapping)
    conversation = _read_layout(row)
    asked = (message["content"] for message in conversation.messages if message["role"] == "user")
    if not any(text.strip() for text in (conversation.text or "", *asked)):
        raise Dropped(NO_PROMPT)
    if conversation.messages:
        _add_context(conversation, row)
        _refuse_unsupported(conversation, row)
        read_images(conversation.messages, row.take("images"), folder)
    conversation.category = as_text(row.take("category")).strip() or None
    conversation.label = row.fields.get("question_id")
    conversation.columns = {part: column.name for part, column in row.used.items()}
    conversation.left_out = row.left_out()
    conversation.missing = row.missing
    return conversation


def _refuse_unsupported(conversation: Conversation, row: Columns) -> None:
    """Without such a field, the target would be given another prompt than the row's."""
    if "prompt" not in row.mapping:  # or else the user has said what the prompt is
        refuse_media(row.fields)
    fields = {key: value for key, value in (row.fields | conversation.arguments).items() if value is not None}
    keys = UNSUPPORTED_FIELDS + (UNSUPPORTED_IN_REQUESTS if row.is_request else ())
    names = [key for key in keys if normal_key(fields.get(key, "")) not in ("", "false", "0")]
    if normal_key(fields.get("add_generation_prompt", "")) not in ("", "true", "1"):
        names.append("add_generation_prompt")
    names += [key for key in UNSUPPORTED_IN_MESSAGES if conversation.messages[-1].get(key) is True]
    if names:
        raise Dropped(f"{names[0]}, which is not supported")


# Layouts


def _read_layout(row: Columns) -> Conversation:
    """The messages or the text of the first layout that the row fits."""
    main_part = next((part for part in ("messages", "prompt") if part in row), "input")
    if main_part == "messages" or holds_messages(row.peek(main_part)):
        return _answered(read_messages(row.take(main_part)), row)
    prompt = row.peek("prompt")
    if "turns" in row or (isinstance(prompt, list) and all(isinstance(turn, str) for turn in prompt)):
        return _from_user_turns(row.take("turns" if "turns" in row else "prompt"))
    if "prompt" in row or ("input" in row and ("answer" in row or row.is_request)):
        return _from_pair(row)
    if holds_messages(row.peek("answer")):  # a preference, whose prompt opens the chosen conversation
        return Conversation(read_messages(row.take("answer")))
    if "text" in row:
        return Conversation(text=as_text(row.take("text")))
    null_keys = {normal_key(key) for key, value in row.root.value.items() if is_null(value)}
    if row.has_null_prompt or null_keys & prompt_columns(row.mapping):
        raise Dropped(NO_PROMPT)  # as in {"prompt": null}, which is empty and not of an unknown layout
    raise UserError(
        f"no prompt was found among {row.listing}. "
        "Name it with data.columns.prompt=<column>, or with data.columns.messages=<column>.<key>"
    )


def _from_user_turns(turns: Any) -> Conversation:
    """The user's turns alone, as in Spec-Bench."""
    turns = as_list(turns, "turns")
    if holds_messages(turns):
        return Conversation(read_messages(turns))
    as_text(turns)  # which refuses token ids
    first, *follow_ups = map(as_text, turns or [""])
    return Conversation([{"role": "user", "content": first}], follow_ups)


def _from_pair(row: Columns) -> Conversation:
    """A prompt, after any history. Alpaca's `input`, the context, follows the prompt in the same turn."""
    paragraphs = [text for text in (as_text(row.take("prompt")), as_text(row.take("input"))) if text.strip()]
    if not paragraphs:
        raise Dropped(NO_PROMPT)
    history = row.take_optional("history", _read_history)
    return _answered([*history, {"role": "user", "content": "\n\n".join(paragraphs)}], row)


def _answered(messages: list[Message], row: Columns) -> Conversation:
    """The messages and, if they end without one, the answer in the row's own column."""
    if messages and messages[-1]["role"] == "assistant":
        return Conversation(messages)
    answer = row.take_optional("answer", read_answer)
    if answer and answer[0]["role"] not in ("assistant", "tool"):  # It repeats the prompt.
        return Conversation(answer if len(answer) > len(messages) else messages + answer[-1:])
    return Conversation(messages + answer)


def _read_history(history: Any) -> list[Message]:
    """Earlier messages, or earlier pairs of a question and its answer."""
    items = as_list(history, "history")
    if holds_messages(items):
        return read_messages(items)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in items):
        raise UserError("the history should be a list of messages, or of pairs of a question and an answer")
    turns = (turn for pair in items for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": as_text(text)} for role, text in turns]


# What goes with the messages


def _add_context(conversation: Conversation, row: Columns) -> None:
    if not conversation.has_system and (system := _read_system(row.take("system"))):
        conversation.messages.insert(0, {"role": "system", "content": system})
    # With a tool_choice of none, a server shows the model no tools.
    if "tools" in row and row.fields.get("tool_choice") != "none":
        if normal_key(row.parts["tools"].path[-1]) == "functions":
            conversation.tools = row.take_optional("tools", lambda functions: read_tools(functions, wrap=True)) or None
        else:
            conversation.tools = read_tools(row.take("tools"), wrap=False) or None
    for name in TEMPLATE_FIELDS:
        if isinstance(row.peek(name), str | bool) and row.peek(name) != "":
            value = row.take(name)
            conversation.arguments[name] = {"true": True, "false": False}.get(normal_key(value), value)
    form = as_object(row.peek("response_format")) or {}
    if form.get("type") in ("json_object", "json_schema"):
        row.take("response_format")
        schema = as_object((as_object(form.get("json_schema")) or form).get("schema"))
        conversation.constraint = {"json_schema": {"type": "object"} if schema is None else schema}
    elif "messages" in row.used and isinstance(row.peek("regex"), str) and row.peek("regex"):
        conversation.constraint = {"regex": row.take("regex")}
    if documents := row.take_optional("documents", _read_documents):
        conversation.arguments["documents"] = documents
    if template_args := row.take("template_args"):
        arguments = decoded(template_args)
        if not isinstance(arguments, dict):
            raise UserError("the template's arguments should be an object")
        conversation.arguments |= {str(key): value for key, value in arguments.items()}


def _read_system(system: Any) -> str:
    """Gemini's is a message of its own."""
    message = as_object(system)
    return as_text(message["parts"] if message and "parts" in message else system)


def _read_documents(documents: Any) -> list[dict[str, Any]]:
    """Templates take each passage as an object."""
    passages = listed(list_or_value(documents)) if isinstance(documents, str) else as_list(documents, "documents")
    return [as_object(passage) or {"text": as_text(passage)} for passage in passages]
