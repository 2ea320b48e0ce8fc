"""Turn a prompt into the exact tokens that the target would be given."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from draftsmith.errors import UserError
from draftsmith.target.messages import Message, NotText, image_name, parts_of, refuse_media, text_of, with_content
from draftsmith.target.template import ANSWER, PROBE, QUESTION, Refusal, Template
from draftsmith.target.vision.image import Image
from draftsmith.target.vision.processor import ImageProcessor

#: One user turn, a list of messages, or token ids.
Prompt = str | Sequence[Message] | Sequence[int]
#: How much of the text before a piece can change that piece's tokens.
CONTEXT_CHARACTERS = 64
#: An answer's header, and any thought that it opens, lie within this many tokens of a prompt's end.
HEADER_TOKENS = 64
# Turns with which to probe a template.
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix of two texts, or of two lists of tokens."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


class TextWithImages(str):
    """A rendered conversation that has the placeholders of these images."""

    images: list[Image]


class Chat:
    """A tokenizer with its chat template's arguments. A base model sees the turns as plain text."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        arguments: dict[str, Any] | None = None,
        processor: ImageProcessor | None = None,
    ) -> None:
        self.processor = processor
        self.tokenizer = tokenizer
        self.arguments = dict(arguments or {})
        self.templated = bool(tokenizer.chat_template)
        self._template = Template(tokenizer, self.arguments)

    def processor_for(self, name: str) -> ImageProcessor:
        """Raises `NotText` if the model reads no images. `name` is what a message calls its image."""
        if self.processor and self.processor.reads_images and self.templated:
            return self.processor
        kind = self.processor.config.model_type if self.processor else "such"
        advice = "Images need a chat model of SmolVLM, Qwen-VL, Qwen3.5 or Gemma 3"
        raise NotText(name, f"text with {kind} models. {advice}")

    def render(
        self,
        messages: Sequence[Message],
        reply: bool,
        tools: list[Any] | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> str:
        """The conversation as text; with `reply`, up to where the assistant starts to write.

        `arguments` go to the template, over the chat's own. Raises `Refusal`, also if the question would be lost,
        and `NotText` for what the model cannot read.
        """
        for message in messages:
            # A base model reads only the content, and a template may need none beside a tool call.
            if not isinstance(message, dict) or not (message.get("role") if self.templated else "content" in message):
                raise Refusal("each message needs a role and content")
            refuse_media(message)
        name = next(filter(None, map(image_name, messages)), None)
        processor = self.processor_for(name) if name else None
        if not self.templated:
            return "\n".join(text_of(message["content"]) for message in messages)
        arguments = (arguments or {}) | ({"tools": tools} if tools else {})
        if processor:
            return self._render_with_images(processor, messages, reply, arguments)
        text = self._template.render(messages, reply, arguments)
        if reply and self._loses_question(text, messages, arguments):
            raise Refusal("it leaves out the user's words")
        return text

    def _render_with_images(
        self, processor: ImageProcessor, messages: Sequence[Message], reply: bool, arguments: dict[str, Any]
    ) -> TextWithImages:
        messages, images = list(messages), []
        for turn, message in enumerate(messages):
            if image_name(message):
                parts = parts_of(message, Path())
                messages[turn] = with_content(message, parts)
                images += [part for part in parts if isinstance(part, Image)]
        written = self._image_template.render(messages, reply, arguments)
        if written.count(processor.placeholder) != len(images):
            raise Refusal(f"it must write {processor.placeholder} once for each image, and no text may hold that")
        text = TextWithImages(processor.expand(written, images))
        text.images = images
        return text

    @functools.cached_property
    def _image_template(self) -> Template:
        """A tokenizer's template may be for text alone. The processor then has another."""
        assert self.processor
        with contextlib.suppress(Refusal):
            if self.processor.placeholder in self._template.render([ASKED | {"content": [Image()]}], reply=True):
                return self._template
        return Template(self.tokenizer, self.arguments | {"chat_template": self.processor.processor.chat_template})

    def probe(self, messages: Sequence[Message], reply: bool = True, **arguments: Any) -> str:
        """Like `render`, for finding out what the template does. Empty if it refuses."""
        try:
            return self.render(messages, reply, arguments=arguments)
        except Refusal:
            return ""

    def _loses_question(self, text: str, messages: Sequence[Message], arguments: dict[str, Any]) -> bool:
        turn = max((turn for turn, message in enumerate(messages) if message["role"] == "user"), default=None)
        if turn is None:
            return False
        question = messages[turn].get("content")
        if isinstance(question, str) and len(question.strip()) > len(PROBE) and question.strip() in text:
            return False
        # A few letters may be the template's own, and a template may escape or trim words. Others must change its text.
        changed = [*messages[:turn], messages[turn] | {"content": PROBE + ANSWER}, *messages[turn + 1 :]]
        return text == self._template.render(changed, True, arguments)

    def encode(self, text: str, opening: bool = True) -> list[int]:
        """The tokens of a text. If it is the `opening` of a sequence, a base model's start token comes first."""
        if not opening:
            return self.encode_after("\n", text)
        tokens = self._tokenize(text, add_start_token=not self.templated)  # A template writes its own.
        return self.processor_for("image").attach(tokens, text.images) if isinstance(text, TextWithImages) else tokens

    def encode_after(self, context: str, text: str) -> list[int]:
        """The tokens with which `text` goes on from the tokens of `context`.

        Given the text alone, a SentencePiece tokenizer would start it with a space.
        """
        for before in dict.fromkeys([context[-CONTEXT_CHARACTERS:], "\n"]):
            known = self._tokenize(before)
            tokens = self._tokenize(before + text)
            if tokens[: len(known)] == known:  # or else a token spans the two
                return tokens[len(known) :]
        return self._tokenize(text)

    def _tokenize(self, text: str, add_start_token: bool = False) -> list[int]:
        try:
            text.encode()  # Bytes that were not UTF-8 have become lone surrogates, which fail here.
        except UnicodeEncodeError as error:
            near = text[max(0, error.start - 20) : error.end]
            raise UserError(f"The text is not UTF-8, at {near!a}. Give it as UTF-8.") from None
        return self.tokenizer(text, add_special_tokens=add_start_token, verbose=False).input_ids

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        """The text of some tokens, without the special ones unless `special`."""
        return self.tokenizer.decode(list(tokens), skip_special_tokens=not special)

    def prompt_tokens(self, prompt: Prompt) -> list[int]:
        """The tokens up to where the assistant starts to write. Token ids are taken as they are."""
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        # Token ids may be a tensor or an array.
        items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(items, Sequence):
            if all(isinstance(item, int) for item in items):
                return list(items)
            if all(isinstance(item, dict) for item in items):
                return self.encode(self.render(items, reply=True))
        raise UserError("A prompt is a string, a list of messages or a flat list of token ids.")

    def around_user_turn(self, system: str | None = None) -> tuple[str, str]:
        """The text before a first user message, and the text between it and the answer."""
        messages = [{"role": "system", "content": system}] if system else []
        before, _, after = self.render([*messages, ASKED], reply=True).partition(QUESTION)
        return before, after

    @functools.cached_property
    def answer_header(self) -> str:
        """What stands between a user's words and every answer, without any thought that a prompt opens."""
        opened = self.probe([ASKED]).partition(QUESTION)[2]
        finished = self.probe([ASKED, ANSWERED], reply=False).partition(QUESTION)[2]
        return opened[: shared_length(opened, finished)].removesuffix("<")

    def awaits_answer(self, prompt: Sequence[int]) -> bool:
        """Whether these tokens came from the template, and are not a text to continue."""
        marks = self.answer_header.split()
        return bool(marks) and marks[-1] in self.decode(prompt[-HEADER_TOKENS:], special=True)

    def with_end_of_turn(self, stops: set[int]) -> set[int]:
        """The model's stop tokens and, if none of them ends an answer or a call in the template, the token that does.

        A fine-tune often keeps the generation config of its base model, which never saw the template.
        """
        if self.end_of_turn is not None and stops.isdisjoint(self._closing):
            stops = stops | {self.end_of_turn}
        if stops.isdisjoint(self._after_calls):
            stops = stops | set(self._after_calls[:1])
        return stops

    @functools.cached_property
    def _after_calls(self) -> list[int]:
        """The special tokens between an answer's last tool call and its result, but for those that close each call."""
        calls = [
            {"id": f"call0000{number}", "type": "function", "function": {"name": "f", "arguments": {"x": value}}}
            for number, value in enumerate(("first-argument", "last-argument"))
        ]
        result = {"role": "tool", "name": "f", "tool_call_id": calls[0]["id"], "content": "tool-result"}
        text = self.probe([ASKED, {"role": "assistant", "tool_calls": calls}, result]) if self.templated else ""
        called, has_result, _ = text.partition("first-argument")[2].partition("tool-result")
        between_calls, _, after = called.rpartition("last-argument")
        added = self.tokenizer.added_tokens_decoder
        special = [token for token in self._tokenize(after) if token in added and added[token].special]
        inside = self._tokenize(between_calls)
        return [token for token in special if token not in inside] if has_result else []

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The first control token that the template writes after an answer, and never inside one."""
        # Some templates close a thought with the same token as the answer.
        thoughtful = self.probe([ASKED, ANSWERED | {"reasoning_content": PROBE}], reply=False)
        after_thought = self._tokenize(thoughtful.partition(PROBE)[2].partition(ANSWER)[0])
        added = self.tokenizer.added_tokens_decoder
        control = [token for token in self._closing if token in added and not added[token].content.isspace()]
        control = [token for token in control if token not in after_thought]
        special = [token for token in control if added[token].special]
        return next(iter(special or control), None)

    @functools.cached_property
    def _closing(self) -> list[int]:
        """The tokens that close an answer."""
        if not self.templated:
            return []
        last = self.probe([ASKED, ANSWERED], reply=False)
        earlier = self.probe([ASKED, ANSWERED, {"role": "user", "content": PROBE}], reply=False)
        at_the_end = self._tokenize(last.partition(ANSWER)[2].strip())
        in_between = self._tokenize(earlier.partition(ANSWER)[2].partition(PROBE)[0].strip())
        # What only the last answer has ends the text, not the turn. With no closing, the next turn's start ends it.
        shared = at_the_end[: shared_length(at_the_end, in_between)]
        return shared or at_the_end or in_between[:1]
