"""Rows that a chat template has rendered already, as in many data sets and in logs of `/v1/completions`."""

import re

from draftsmith.data.document import Document, stop_length
from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.data.render import FIRST_MARK
from draftsmith.target.chat import ASKED, Chat
from draftsmith.target.messages import images_of
from draftsmith.target.template import QUESTION

# How the well-known templates start a conversation.
FOREIGN_START = re.compile(
    r"(<s>|<bos>|<\|begin_of_text\|>)?\s*"
    r"(<\|(im_start|start_header_id|start|system|user)\|>|\[INST\]|<start_of_turn>|<\uff5c)"
)


class RenderedText:
    """Recognises the target's own template in a text, which must not go through it again."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.header = chat.answer_header
        before = chat.probe([ASKED]).partition(QUESTION)[0]
        start_token = chat.tokenizer.bos_token or ""
        self.start_token = start_token if before.startswith(start_token) else ""
        marks = (FIRST_MARK.search(text) for text in (before, before.removeprefix(self.start_token)))
        #: How a rendered text may begin.
        self.openings = tuple(mark.group() for mark in marks if mark and mark.group().startswith(("<", "[")))

    def find(self, conversation: Conversation) -> str | None:
        """The rendered text of a plain document, or of a prompt and its answer. None if the row is not rendered."""
        roles = [message["role"] for message in conversation.messages]
        is_short = roles in ([], ["user"], ["user", "assistant"])
        if not self.chat.templated or not is_short or images_of(conversation.messages):
            return None
        question, *answer = [message["content"] for message in conversation.messages] or [conversation.text or ""]
        text = question.lstrip()
        if self.header.strip() and text.startswith(self.openings) and self.header.strip() in text:
            ending = self.chat.end_of_turn
            closing = self.chat.decode([ending], special=True) if answer and ending is not None else ""
            opening = "" if text.startswith(self.start_token) else self.start_token
            return opening + text + "".join(answer).removesuffix(closing) + closing
        if FOREIGN_START.match(text) and not text.startswith(self.openings[-1:]):
            raise Dropped("text that another chat template has rendered")
        return None

    def document(self, text: str, row: int, stops: set[int], max_length: int) -> Document:
        """The start of the text, with each answer supervised up to its stop token."""
        first, *pieces = text.split(self.header)
        document = Document.of(row, self.chat.encode(first + self.header), [])
        for number, piece in enumerate(pieces, 1):
            if len(document.tokens) >= max_length:
                break
            is_last = number == len(pieces)
            more = self.chat.encode_after(self.header, piece if is_last else piece + self.header)
            written = stop_length(more, stops) or (len(more) if is_last else 0)
            document.add(more[:written], supervised=True)
            document.add(more[written:], supervised=False)
        return Document(row, document.tokens[:max_length], document.loss_mask[:max_length])

    def prompts(self, text: str, stops: set[int], room: int) -> list[list[int]]:
        """The text up to each answer, and all of it if it ends in an open one, as far as they fit in `room` tokens."""
        document = self.document(text, 0, stops, room + 1)
        prompts = [document.tokens[: answer.start] for answer in document.answers]
        whole = self.chat.encode(text)
        last_answer = self.chat.encode(text.rpartition(self.header.strip())[2], opening=False)
        if len(whole) <= room and stops.isdisjoint(last_answer):
            return [*prompts[: text.count(self.header.strip()) - 1], whole]
        return prompts
