"""From a conversation to what the target gets: a prompt to answer, or documents that are answered already."""

from collections.abc import Iterator
from dataclasses import replace

from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.document import Document
from draftsmith.data.exchange import answer_text, render
from draftsmith.data.readers.columns import GRAMMAR_FIELDS
from draftsmith.data.readers.formats import Conversation, Dropped, check_images
from draftsmith.data.render import (
    MIN_ANSWER_TOKENS,
    NO_ANSWER,
    TOO_LONG,
    answer_turns,
    asked_turns,
    prompts_to_answer,
    refuse_token_masks,
    written_documents,
)
from draftsmith.data.rendered import RenderedText
from draftsmith.data.report import DataReport
from draftsmith.errors import UserError
from draftsmith.target.chat import Chat, Message
from draftsmith.target.info import TargetInfo
from draftsmith.target.messages import BROKEN_ARGUMENTS, SYSTEM_ROLES, has_broken_arguments, images_of
from draftsmith.target.reasoning import Reasoning
from draftsmith.target.template import PROBE
from draftsmith.target.vision.image import BadImage

#: Enough of a conversation for each kind of message to occur, as a rule.
MESSAGES_TRIED = 8
LATER_LEFT_OUT = "later answers were left out, as the conversation is too long"


class Preparer:
    """Raises `Dropped` for a row of no use. Of any other, it notes in `report` what was read and what was not."""

    def __init__(self, target: TargetInfo, config: ResolvedDataConfig) -> None:
        self.chat = target.chat
        self.stops = target.stop_tokens
        self.config = config
        self.rendered = RenderedText(target.chat)
        self.reasoning = Reasoning(target.chat)

    def prompts(
        self, conversation: Conversation, report: DataReport, answered: list[Document] | None = None
    ) -> Iterator[list[int]]:
        """The prompt of each turn, with the row's own history. Only the first can raise.

        A row's follow-ups have no history but the target's, whose answers the caller adds to `answered`.
        """
        max_length = self.config.max_length
        self._check_images(conversation)
        if text := self.rendered.find(conversation):
            prompts = self.rendered.prompts(text, self.stops, max_length - MIN_ANSWER_TOKENS)
            if not prompts:
                raise Dropped(TOO_LONG)
            self._report_rendered(conversation, report)
            yield from prompts
            return
        if conversation.text is not None and (self.chat.templated or self.config.system):
            conversation = replace(conversation, text=None, messages=[{"role": "user", "content": conversation.text}])
        conversation = self._with_system(conversation)
        turns = asked_turns(conversation)
        if conversation.text is None:
            prompts = prompts_to_answer(self.chat, conversation, turns, max_length)
        else:  # a base model's opening
            prompts = [self.chat.prompt_tokens(conversation.text)[: max_length // 2]]
        if not prompts:
            raise Dropped(TOO_LONG)
        self._report(conversation, report)
        yield from prompts
        if len(prompts) < len(turns):
            report.note(LATER_LEFT_OUT)
        elif answered:
            yield from self._follow_ups(conversation, report, answered)

    def _follow_ups(
        self, conversation: Conversation, report: DataReport, answered: list[Document]
    ) -> Iterator[list[int]]:
        for follow_up in conversation.follow_ups:
            tokens, start = answered[-1].tokens, answered[-1].last_answer.start
            turn = [self.reasoning.as_message(tokens[:start], tokens[start:]), {"role": "user", "content": follow_up}]
            conversation = replace(conversation, messages=conversation.messages + turn)
            try:
                prompts = prompts_to_answer(
                    self.chat, conversation, [len(conversation.messages)], self.config.max_length
                )
            except Dropped as refusal:
                report.note(f"a later turn was {refusal}")
                return
            if not prompts:
                report.note(LATER_LEFT_OUT)
                return
            yield from prompts

    def documents(self, conversation: Conversation, row: int, report: DataReport) -> list[Document]:
        refuse_token_masks(conversation)
        self._check_images(conversation)
        max_length = self.config.max_length
        if text := self.rendered.find(conversation):
            document = self.rendered.document(text, row, self.stops, max_length)
            if not document.supervised_tokens:
                raise Dropped(TOO_LONG if len(document.tokens) == max_length else NO_ANSWER)
            self._report_rendered(conversation, report)
            return [document]
        conversation = self._with_system(conversation)
        documents = written_documents(self.chat, conversation, row, max_length, self.stops)
        self._report(conversation, report)
        if sum(len(document.answers) for document in documents) < len(answer_turns(conversation)):
            report.note(LATER_LEFT_OUT)
        if conversation.follow_ups:
            report.note("only the first of the user's turns is used")
        return documents

    def _check_images(self, conversation: Conversation) -> None:
        config = self.config
        try:
            check_images(conversation, self.chat)
        except BadImage as error:
            if not config.skips_broken_rows:
                raise UserError(f"{error} To count such rows and go on, add data.on_error=skip.") from None
            raise Dropped("broken", detail=str(error)) from None
        if images_of(conversation.messages) and ((config.server.url and config.generates) or config.features == "vllm"):
            raise UserError(
                f"{conversation.where} has an image, and a server is sent only tokens. Leave out data.server."
            )

    def _with_system(self, conversation: Conversation) -> Conversation:
        if not self.config.system or conversation.has_system or not conversation.messages:
            return conversation
        system = {"role": "system", "content": self.config.system}
        return replace(conversation, messages=[system, *conversation.messages])

    def _report_rendered(self, conversation: Conversation, report: DataReport) -> None:
        without = ", without data.system" if self.config.system else ""
        report.note(f"the text has been through the chat template already, and is taken as it is{without}")
        self._report_columns(conversation, report, ["tools", "documents", "template_args"])

    def _report(self, conversation: Conversation, report: DataReport) -> None:
        unused = _unused_by_template(self.chat, conversation, with_answers=not self.config.regenerate)
        for name in unused:
            report.note(f"the chat template leaves out the row's {name}")
        if has_broken_arguments(conversation.messages):
            report.note(BROKEN_ARGUMENTS)
        self._report_columns(conversation, report, unused)

    def _report_columns(self, conversation: Conversation, report: DataReport, unused_parts: list[str]) -> None:
        unused = {*unused_parts, "category", *(["answer"] if self.config.regenerate else [])}
        if not self.config.may_constrain or self.config.json_schema or self.config.regex or conversation.tools:
            unused |= set(GRAMMAR_FIELDS)
        columns = conversation.columns
        if columns.keys() <= unused:  # a preference's one column holds the prompt too
            unused.discard("answer")
        report.add_columns(
            used=[name for part, name in columns.items() if part not in unused],
            left_out=[name for part, name in columns.items() if part in unused] + conversation.left_out,
        )
        for name in conversation.missing:
            report.note(f"the mapped column {name} is missing")


def _unused_by_template(chat: Chat, conversation: Conversation, with_answers: bool) -> list[str]:
    """The names of the row's parts that do not change the rendered text. The last answer counts only `with_answers`."""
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
