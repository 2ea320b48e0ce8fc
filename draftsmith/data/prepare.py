"""From a conversation to tokens: the prompts to answer, or documents that are answered already."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.document import MIN_ANSWER_TOKENS, Document, add_turn, starts_with
from draftsmith.data.readers.columns import GRAMMAR_FIELDS
from draftsmith.data.readers.formats import Conversation, Dropped, check_images
from draftsmith.data.render import exchange_at, render, unused_by_template
from draftsmith.data.rendered import RenderedText
from draftsmith.data.report import DataReport
from draftsmith.data.sources import broken_row
from draftsmith.data.turns import answer_turns, asked_turns
from draftsmith.errors import UserError
from draftsmith.target.info import TargetInfo
from draftsmith.target.messages import BROKEN_ARGUMENTS, has_broken_arguments, images_of
from draftsmith.target.reasoning import Reasoning
from draftsmith.target.vision.image import BadImage

# The reasons under which dropped rows are counted.
TOO_LONG = "prompt fills data.max_length"
NO_ANSWER = "no answer of two tokens or more"
LATER_LEFT_OUT = "later answers were left out, as the conversation is too long"
#: Masks over another trainer's tokens, or over characters, cannot be followed.
MASK_KEYS = {"loss_mask", "assistant_masks", "completion_mask", "train_detail"}
#: Where each answer needs a document of its own, a row's cost grows with the square of their number.
MOST_SEPARATE_ANSWERS = 32


class Preparer:
    """Raises `Dropped` for a row of no use. Of any other, it notes in `report` what was read and what was not."""

    def __init__(self, target: TargetInfo, config: ResolvedDataConfig) -> None:
        self.chat = target.chat
        self.stops = target.stop_tokens
        self.config = config
        #: The longest prompt that leaves room for an answer.
        self.room = config.max_length - MIN_ANSWER_TOKENS
        self.rendered = RenderedText(target.chat)
        self.reasoning = Reasoning(target.chat)

    def prompts(
        self, conversation: Conversation, report: DataReport, answered: list[Document] | None = None
    ) -> Iterator[list[int]]:
        """The prompt of each turn, with the row's own history. Only the first can raise.

        A row's follow-ups have no history but the target's, whose answers the caller adds to `answered`.
        """
        self._check_images(conversation)
        if text := self.rendered.find(conversation):
            if not (prompts := self.rendered.prompts(text, self.stops, self.room)):
                raise Dropped(TOO_LONG)
            self._report(conversation, report, is_rendered=True)
            yield from prompts
            return
        if conversation.text is not None and (self.chat.templated or self.config.system):
            conversation = replace(conversation, text=None, messages=[{"role": "user", "content": conversation.text}])
        conversation = self._with_system(conversation)
        turns = asked_turns(conversation)
        if conversation.text is None:
            prompts = self._fitting_prompts(conversation, turns[:MOST_SEPARATE_ANSWERS])
        else:  # a base model's opening
            prompts = [self.chat.prompt_tokens(conversation.text)[: self.config.max_length // 2]]
        self._report(conversation, report)
        yield from prompts
        if len(prompts) < len(turns):
            report.note(LATER_LEFT_OUT)
        elif answered:
            try:
                yield from self._follow_ups(conversation, answered)
            except Dropped as dropped:
                report.note(LATER_LEFT_OUT if str(dropped) == TOO_LONG else f"a later turn was {dropped}")

    def _follow_ups(self, conversation: Conversation, answered: list[Document]) -> Iterator[list[int]]:
        for follow_up in conversation.follow_ups:
            turn = [self.reasoning.as_message(*answered[-1].last_turn), {"role": "user", "content": follow_up}]
            conversation = replace(conversation, messages=conversation.messages + turn)
            yield from self._fitting_prompts(conversation, [len(conversation.messages)])

    def _fitting_prompts(self, conversation: Conversation, turns: list[int]) -> list[list[int]]:
        prompts = (self._prompt_at(conversation, turn) for turn in turns)
        if fitting := list(itertools.takewhile(lambda prompt: len(prompt) <= self.room, prompts)):
            return fitting
        raise Dropped(TOO_LONG)

    def _prompt_at(self, conversation: Conversation, turn: int) -> list[int]:
        return self.chat.encode(render(self.chat, conversation, turn, reply=True))

    def documents(self, conversation: Conversation, row: int, report: DataReport) -> list[Document]:
        """With the file's own answers, each after the exact tokens of its generation prompt."""
        _refuse_token_masks(conversation)
        self._check_images(conversation)
        if rendered := self.rendered.find(conversation):
            documents = [self.rendered.document(rendered, row, self.stops, self.config.max_length)]
        elif conversation.text is None:
            conversation = self._with_system(conversation)
            documents = self._chat_documents(conversation, row)
        else:
            documents = self._text_documents(conversation.text, row)
        is_full = any(len(document.tokens) == self.config.max_length for document in documents)
        documents = [document for document in documents if document.supervised_tokens]
        if not documents:
            raise Dropped(TOO_LONG if is_full else NO_ANSWER)
        self._report(conversation, report, is_rendered=bool(rendered))
        if sum(len(document.answers) for document in documents) < len(answer_turns(conversation)):
            report.note(LATER_LEFT_OUT)
        if conversation.follow_ups:
            report.note("only the first of the user's turns is used")
        return documents

    def _text_documents(self, text: str, row: int) -> list[Document]:
        """Plain text in pieces, supervised but for the first token of each, which nothing predicts."""
        tokens = self.chat.tokenizer(text, verbose=False).input_ids
        length = self.config.max_length
        pieces = (tokens[start : start + length] for start in range(0, len(tokens), length))
        return [Document.of(row, piece[:1], piece[1:]) for piece in pieces]

    def _chat_documents(self, conversation: Conversation, row: int) -> list[Document]:
        """Where a template rewrites earlier turns, the later answer starts a document of its own."""
        turns = answer_turns(conversation)
        documents = []
        if len(turns) > 2:
            earlier, count = self._joined_answers(conversation, turns[:-1], row)
            if count > 1 and starts_with(self._prompt_at(conversation, turns[count]), earlier.tokens):
                documents, turns = [earlier], turns[count:]
        for turn in turns[:MOST_SEPARATE_ANSWERS]:
            prompt, answer = exchange_at(self.chat, conversation, turn, self.stops)
            if len(prompt) > self.room:
                break
            add_turn(documents, Document.of(row, prompt, answer[: self.config.max_length - len(prompt)]))
        if turns and not documents:
            raise Dropped(TOO_LONG)
        return documents

    def _joined_answers(self, conversation: Conversation, turns: list[int], row: int) -> tuple[Document, int]:
        """One document for the first answers in linear time, and their count. It is right if the template only appends.

        Each answer is rendered after a short stand-in for its history: the opening, and the answer before it.
        """
        messages = conversation.messages
        first_prompt, answer = exchange_at(self.chat, conversation, turns[0], self.stops)
        document = Document.of(row, first_prompt, answer)
        count = 1
        with suppress(Dropped):  # The template may refuse a stand-in.
            for previous, turn in itertools.pairwise(turns):
                short = replace(conversation, messages=messages[: turns[0]] + messages[previous : turn + 1])
                known = first_prompt + answer
                prompt, answer = exchange_at(self.chat, short, len(short.messages) - 1, self.stops)
                question = prompt[len(known) :]
                if not starts_with(prompt, known) or len(document.tokens) + len(question + answer) > self.room:
                    break
                document.add(question, supervised=False)
                document.add(answer, supervised=True)
                count += 1
        return document, count

    def _check_images(self, conversation: Conversation) -> None:
        config = self.config
        try:
            check_images(conversation, self.chat)
        except BadImage as error:
            raise broken_row(error, config.skips_broken_rows) from None
        if images_of(conversation.messages) and ((config.server.url and config.generates) or config.features == "vllm"):
            raise UserError(
                f"{conversation.where} has an image, and a server is sent only tokens. Leave out data.server."
            )

    def _with_system(self, conversation: Conversation) -> Conversation:
        if not self.config.system or conversation.has_system or not conversation.messages:
            return conversation
        messages = [{"role": "system", "content": self.config.system}, *conversation.messages]
        return replace(conversation, messages=messages, repeated_turns={1 + one for one in conversation.repeated_turns})

    def follows_constraint(self, conversation: Conversation) -> bool:
        """The settings' own comes first. A request with tools may get a call, which its format does not allow for."""
        return self.config.may_constrain and not (self.config.json_schema or self.config.regex or conversation.tools)

    def _report(self, conversation: Conversation, report: DataReport, is_rendered: bool = False) -> None:
        if is_rendered:
            without = ", without data.system" if self.config.system else ""
            report.note(f"the text has been through the chat template already, and is taken as it is{without}")
            unused = ["tools", "documents", "template_args"]
        else:
            unused = unused_by_template(self.chat, conversation, with_answers=not self.config.regenerate)
            for name in unused:
                report.note(f"the chat template leaves out the row's {name}")
        if has_broken_arguments(conversation.messages):
            report.note(BROKEN_ARGUMENTS)
        for name in conversation.missing:
            report.note(f"the mapped column {name} is missing")

        unused += ["category"] if self.follows_constraint(conversation) else ["category", *GRAMMAR_FIELDS]
        columns = conversation.columns
        if self.config.regenerate and columns.keys() - {*unused, "answer"}:  # A preference's has the prompt too.
            unused.append("answer")
        report.add_columns(
            used=[name for part, name in columns.items() if part not in unused],
            left_out=[name for part, name in columns.items() if part in unused] + conversation.left_out,
        )


def _refuse_token_masks(conversation: Conversation) -> None:
    names = {name.rpartition(".")[2].lower() for name in conversation.left_out}
    names |= {key for message in conversation.messages for key, value in message.items() if isinstance(value, list)}
    if masks := sorted(names & ({*MASK_KEYS, "labels"} if "input_ids" in names else MASK_KEYS)):
        raise Dropped(f"{masks[0]}, which is not supported")
