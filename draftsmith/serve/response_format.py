"""Which response template finds the reasoning and the tool calls in a model's answers."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from draftsmith.errors import UserError, explained
from draftsmith.files import read_json
from draftsmith.target.chat import ASKED, Chat
from draftsmith.target.reasoning import USUAL_MARKS, Reasoning
from draftsmith.target.template import QUESTION
from draftsmith.terminal import log

FAMILIES = yaml.safe_load(Path(__file__).with_name("response_templates.yaml").read_bytes())
#: Such as `</think>` or `[/THINK]`.
CLOSING_TAG = re.compile(r"</[^<>]+>|\[/\w+\]")
#: What the parser raises at markup that is malformed.
PARSE_ERRORS = (ValueError, LookupError, TypeError)

PROBE_CALL: dict[str, Any] = {"name": "probe", "arguments": {"count": 2, "text": " indented\n"}}
_PROPERTIES = {"count": {"type": "integer", "description": ""}, "text": {"type": "string", "description": ""}}
PROBE_FUNCTION = {"name": "probe", "parameters": {"type": "object", "properties": _PROPERTIES}}
PROBE_TOOL = {"type": "function", "function": PROBE_FUNCTION | {"description": ""}}


@dataclass(frozen=True)
class ResponseFormat:
    """The markup of one model's answers."""

    template: ResponseTemplate
    hidden_tokens: list[str]
    """The special tokens, if the parser needs to see them. They are kept from the client all the same."""
    knows_tool_calls: bool = True
    """False if the template only assumes the commonest markup."""
    tools: list[dict[str, Any]] | None = None
    """Their schemas give the types of arguments."""

    def with_tools(self, tools: list[dict[str, Any]]) -> "ResponseFormat":
        """Without any, whatever looks like a call is content."""
        fields = {name: field for name, field in self.template.fields.items() if tools or name != "tool_calls"}
        return replace(self, template=replace(self.template, fields=fields), tools=tools)

    def with_json_calls(self, opening: str, closing: str, special: list[str]) -> "ResponseFormat":
        """Each call is an object with `name` and `arguments`, between these tags, which may be `special` tokens."""
        tags = {"open_pattern": rf"\s{{0,8}}{re.escape(opening)}", "close": closing}
        calls = FAMILIES["hermes"]["tool_calls"] | tags
        fields = load_response_template({"start_anchor": opening, "fields": {"tool_calls": calls}}).fields
        return ResponseFormat(replace(self.template, fields=self.template.fields | fields), special)

    def new_parser(self) -> ResponseParser:
        return ResponseParser(self.template, prefix="", tools=self.tools)


def find_response_format(chat: Chat, file: str | None) -> ResponseFormat:
    """The template in `file`, or the tokenizer's, or ours for the markup that the chat template writes."""
    description = read_json(Path(file).expanduser()) if file else getattr(chat.tokenizer, "response_template", None)
    if description is None:
        return _built_in_format(chat)
    problem = f"transformers refuses the response template of {file or 'the tokenizer'}"
    with explained(problem, "Give a correct one as serve.response_template.", ValueError):
        template = load_response_template(description)
    prompt = chat.probe([ASKED])
    if template.start_anchor_re.search(prompt):
        return ResponseFormat(template, _special_tokens(chat))
    if file:
        raise UserError(
            f"The start_anchor of {file} is not in this model's prompts, which end with {prompt[-60:]!r}. "
            "Give the text that opens an answer."
        )
    return _built_in_format(chat)  # The tokenizer's has outlived the chat template that it was written for.


def markup_family(chat: Chat) -> str | None:
    """The entry of `FAMILIES` that parses a call as the chat template writes it."""
    answer = rendered_calls(chat, 1)
    formats = ((name, _format_of(chat, family, USUAL_MARKS.end)) for name, family in FAMILIES.items())
    return next((name for name, markup in formats if parsed_calls(markup, answer) == [PROBE_CALL]), None)


def _built_in_format(chat: Chat) -> ResponseFormat:
    name = markup_family(chat)
    family = FAMILIES[name or "hermes"]
    marks = Reasoning(chat).marks or USUAL_MARKS
    is_tag = CLOSING_TAG.fullmatch(marks.end)
    if not is_tag and "reasoning_content" not in family:
        log.warning("This model's reasoning will come as content. To split it off, give serve.response_template.")
    return replace(_format_of(chat, family, marks.end if is_tag else USUAL_MARKS.end), knows_tool_calls=bool(name))


def _format_of(chat: Chat, family: dict[str, Any], closing_tag: str) -> ResponseFormat:
    opening_tag = closing_tag.replace("/", "", 1)
    # A tag is ordinary text anywhere but at an answer's start.
    reasoning = {"open_pattern": rf"\A\s{{0,8}}{re.escape(opening_tag)}", "close": closing_tag}
    fields = {"reasoning_content": reasoning, "content": {}} | family
    # Of a prompt, the parser gets nothing but an opening of the reasoning at its very end.
    opening = fields["reasoning_content"].get("open", opening_tag)
    anchor = rf"\A.*?(?={re.escape(opening)}\s{{0,8}}\Z|\Z)"
    template = load_response_template({"start_anchor_pattern": anchor, "fields": fields})
    markup = json.dumps(fields, ensure_ascii=False).replace("\\", "")
    special = _special_tokens(chat)
    return ResponseFormat(template, special if any(token in markup for token in special) else [])


def _special_tokens(chat: Chat) -> list[str]:
    return [token.content for token in chat.tokenizer.added_tokens_decoder.values() if token.special]


def rendered_calls(chat: Chat, count: int) -> str:
    """An answer that makes `PROBE_CALL` so many times, as the chat template writes it."""
    calls = [{"id": f"call0000{number}", "type": "function", "function": PROBE_CALL} for number in range(count)]
    prompt = chat.probe([ASKED], tools=[PROBE_TOOL])
    text = chat.probe([ASKED, {"role": "assistant", "tool_calls": calls}], reply=False, tools=[PROBE_TOOL])
    if text.startswith(prompt):
        return text.removeprefix(prompt)
    return text.partition(QUESTION)[2].removeprefix(chat.answer_header)


def parsed_calls(markup: ResponseFormat, answer: str) -> list[dict[str, Any]]:
    """The functions that an answer calls. There are none if it is malformed."""
    parser = markup.with_tools([PROBE_TOOL]).new_parser()
    with suppress(*PARSE_ERRORS):
        events = [*parser.feed(answer), *parser.finalize()[1]]
        return [function for event in events for function in called_in(event)]
    return []


def called_in(event: dict[str, Any]) -> list[dict[str, Any]]:
    """The functions of the calls that a parser's event completes."""
    if (event["field"], event["type"]) != ("tool_calls", "region_close"):
        return []
    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
    return [call["function"] for call in calls]
