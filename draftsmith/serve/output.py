"""From a choice's tokens to what a client sees: content, reasoning and tool calls."""

import json
import secrets
import string
from dataclasses import dataclass, field
from typing import Any

from draftsmith.engine.streaming import TextStream
from draftsmith.serve.response_format import PARSE_ERRORS, ResponseFormat, called_in

#: The names that response templates give to a model's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
#: Mistral's chat templates take back no other id than nine letters or digits.
CALL_ID_LENGTH = 9


@dataclass
class Delta:
    """What some tokens add to a choice, under the API's names."""

    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class ChoiceOutput:
    """One choice's text, split up by transformers' parser. From a malformed or cut-off call on, all is content."""

    def __init__(
        self, text: TextStream, markup: ResponseFormat | None = None, opening: str = "", one_call: bool = False
    ) -> None:
        """Without `markup`, all is content. `opening` is what the prompt has written of it, such as `<think>`."""
        self.text = text
        self.one_call = one_call
        self.tool_calls = 0
        self.parser = markup.new_parser() if markup else None
        self.call_field = markup.template.fields.get("tool_calls") if markup else None
        self.hidden_tokens = markup.hidden_tokens if markup else []
        #: Text that the parser has been given and the client has not, such as a tool call that is still open.
        self.unsent = ""
        self.begun: set[str] = set()
        self.has_markup = False
        self._read(opening, Delta())
        self.unsent = ""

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
        """None ends the text."""
        self.unsent += text or ""
        if self.parser:
            try:
                for event in self.parser.finalize()[1] if text is None else self.parser.feed(text):
                    self._take(event, delta)
                return
            except PARSE_ERRORS:
                self.parser = None
                call = self.call_field and self.call_field.open_re and self.call_field.open_re.search(self.unsent)
                self.unsent = self.unsent[call.start() if call else 0 :]
        delta.content += self._visible(self.unsent)
        self.unsent = ""

    def _take(self, event: dict[str, Any], delta: Delta) -> None:
        name = event["field"]
        self.has_markup |= name != "content"
        if name == "tool_calls":
            if event["type"] == "region_close":
                self._check_closed()
                for function in called_in(event):
                    self._take_call(function, delta)
                self.unsent = ""
        elif event["type"] == "region_chunk":
            self.unsent = self.unsent.partition(event["text"])[2]
            text = self._visible(event["text"])
            if self.has_markup and name not in self.begun:
                text = text.lstrip()  # the line breaks between the parts belong to the markup
            if text:
                self.begun.add(name)
            if name in REASONING_FIELDS:
                delta.reasoning_content += text
            else:
                delta.content += text

    def _check_closed(self) -> None:
        """JSON shows by itself that it was cut off. A list of tags would only lack its last arguments."""
        markup = self.call_field
        if markup and markup.content == "xml-inline" and markup.close_re and not markup.close_re.search(self.unsent):
            raise ValueError("The call is cut off.")

    def _take_call(self, function: dict[str, Any], delta: Delta) -> None:
        if self.one_call and self.tool_calls:
            return
        called = {"name": function["name"], "arguments": function.get("arguments", {})}
        if not isinstance(called["arguments"], str):
            called["arguments"] = json.dumps(called["arguments"], ensure_ascii=False)
        # JSON can spell half of a surrogate pair, which no reply can hold. Like a name that is no text, it raises here.
        (called["name"] + called["arguments"]).encode()
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
        delta.tool_calls.append({"index": self.tool_calls, "id": call_id, "type": "function", "function": called})
        self.tool_calls += 1

    def _visible(self, text: str) -> str:
        for token in self.hidden_tokens:
            text = text.replace(token, "")
        return text
