"""From an answer's tokens to what a client sees: content, reasoning and tool calls."""

import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from draftsmith.decode.streaming import TextStream
from draftsmith.errors import UserError, first_line
from draftsmith.files import read_json
from draftsmith.target.source import ModelSource

#: The names that response templates give to a model's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def find_response_template(source: ModelSource, file: str | None) -> ResponseTemplate | None:
    """The description of the model's markup for tool calls and reasoning, if there is one."""
    # Slow to import. It knows the templates of the families whose tokenizers ship none.
    from transformers.cli.serving.utils import get_response_template

    # Older versions of transformers take a model here, and newer ones its config.
    model = SimpleNamespace(config=source.config, model_type=source.config.model_type)
    template = read_json(Path(file).expanduser()) if file else get_response_template(source.tokenizer, model)
    try:
        return None if template is None else load_response_template(template)
    except ValueError as error:
        raise UserError(
            f"transformers refuses the response template of {file or source.name}: {first_line(error)}. "
            "Give a correct one as serve.response_template."
        ) from error


@dataclass
class Delta:
    """What some tokens add to an answer."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)


class Answer:
    """An answer that is all content."""

    def __init__(self, text: TextStream) -> None:
        self.text = text
        self.tool_calls = 0

    def add(self, tokens: list[int], last: bool) -> Delta:
        """With `last`, nothing is held back any longer."""
        delta = Delta()
        for token in tokens:
            self._read(self.text.add(token), delta)
        if last:
            self._read(self.text.finish(), delta)
            self._read(None, delta)
        return delta

    def finish_reason(self, engines_reason: str) -> str:
        if engines_reason == "length" and not self.text.stopped:
            return "length"
        return "tool_calls" if self.tool_calls else "stop"

    def _read(self, text: str | None, delta: Delta) -> None:
        """None ends the answer."""
        delta.content += text or ""


class ParsedAnswer(Answer):
    """An answer that transformers' parser splits up. `text` must keep special tokens, as they mark the parts."""

    def __init__(self, text: TextStream, parser: ResponseParser, special_tokens: list[str], one_call: bool) -> None:
        super().__init__(text)
        self.parser: ResponseParser | None = parser
        self.special_tokens = special_tokens
        self.one_call = one_call
        #: Text that the parser has been given and the client has not, such as a tool call that is still open.
        self.unsent = ""
        self.begun: set[str] = set()

    def _read(self, text: str | None, delta: Delta) -> None:
        """From a call that is malformed or cut off on, the model's text is plain content."""
        self.unsent += text or ""
        if self.parser:
            try:
                for event in self.parser.finalize()[1] if text is None else self.parser.feed(text):
                    self._take(event, delta)
                return
            except (ValueError, LookupError, TypeError):
                self.parser = None
        delta.content += self._visible(self.unsent)
        self.unsent = ""

    def _take(self, event: dict[str, Any], delta: Delta) -> None:
        name = event["field"]
        if name == "tool_calls":
            if event["type"] == "region_close":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                for call in calls:
                    self._take_call(call["function"], delta)
                self.unsent = ""
        elif event["type"] == "region_chunk":
            self.unsent = self.unsent.partition(event["text"])[2]
            text = self._visible(event["text"])
            # The line breaks between the parts belong to the markup.
            text = text if name in self.begun else text.lstrip()
            if text:
                self.begun.add(name)
            if name in REASONING_FIELDS:
                delta.reasoning += text
            else:
                delta.content += text

    def _take_call(self, function: dict[str, Any], delta: Delta) -> None:
        if self.one_call and self.tool_calls:
            return
        arguments = function.get("arguments", {}) if isinstance(function, dict) else {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        called = {"name": function["name"], "arguments": arguments}
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        delta.tool_calls.append({"index": self.tool_calls, "id": call_id, "type": "function", "function": called})
        self.tool_calls += 1

    def _visible(self, text: str) -> str:
        for token in self.special_tokens:
            text = text.replace(token, "")
        return text
