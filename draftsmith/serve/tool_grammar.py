"""Grammars that force a tool call, or hold its arguments to their schema, in the model's own markup."""

import json
import re
from typing import Any

from draftsmith.engine.grammar import JSON_LAYOUT, GrammarCompiler, json_rule
from draftsmith.serve.errors import unsupported
from draftsmith.serve.protocol import ChatRequest, FunctionEntry
from draftsmith.serve.response_format import PROBE_CALL, ResponseFormat, parsed_calls, rendered_calls
from draftsmith.target.reasoning import TAG

NAME = PROBE_CALL["name"]
#: The arguments of `PROBE_CALL`, in any layout.
ARGUMENTS = re.compile(r"\s*".join(map(re.escape, re.findall(r'"[^"]*"|\S', json.dumps(PROBE_CALL["arguments"])))))
#: With these, an object may have more properties than it lists itself.
COMPOSING = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}


class ToolGrammar:
    """Learns from the chat template what stands before, between and after the arguments of calls."""

    def __init__(self, compiler: GrammarCompiler, markup: ResponseFormat) -> None:
        self.compiler = compiler
        self.stops = [compiler.chat.decode([token], special=True) for token in compiler.stops]
        #: What parses the calls of this grammar.
        self.markup = markup
        one, two = self._rendered(1), self._rendered(2)
        is_parsed = parsed_calls(markup, one) == [PROBE_CALL]
        #: Whether the model would begin a call with our opening by itself.
        self.knows_opening = is_parsed or not markup.knows_tool_calls
        if not is_parsed or not ARGUMENTS.search(one):
            # A schema describes JSON, so other markup keeps only its outer tags.
            tags = [tag for tag in TAG.findall(one) if is_parsed and tag not in self.stops]
            opening, closing = (tags[0], tags[-1]) if len(tags) > 1 else ("<tool_call>", "</tool_call>")
            self.markup = markup.with_json_calls(opening, closing, list(compiler.special))
            one = f"{opening}\n{json.dumps(PROBE_CALL)}\n{closing}"
            two = f"{one}\n{one}"
        self.before, self.after = ARGUMENTS.split(one)
        takes_several = parsed_calls(self.markup, two) == [PROBE_CALL] * 2
        self.between = ARGUMENTS.split(two)[1] if takes_several else None

    def rules(self, request: ChatRequest) -> str:
        """For `SamplingParams.lark`."""
        compiler = self.compiler
        functions = request.callable_functions
        rules = [f"arguments{index}: {json_rule(_schema(function))}" for index, function in enumerate(functions)]

        def any_call(before: str) -> str:
            start, _, end = before.rpartition(NAME)
            names = (compiler.literal(function["name"] + end) for function in functions)
            calls = " | ".join(f"{name} arguments{index}" for index, name in enumerate(names))
            return f"{compiler.literal(start)} ({calls})"

        # A call begins with its first tag, or if it has none, with all that precedes its name.
        start = self.before.rpartition(NAME)[0]
        opening = start[: tag.end()] if (tag := TAG.search(start)) else start
        is_single = request.parallel_tool_calls is False or isinstance(request.tool_choice, FunctionEntry)
        further = "" if is_single or self.between is None else f"({any_call(self.between)})*"
        rules.append(f"calls: {any_call(self.before.removeprefix(opening))} {further} {compiler.literal(self.after)}")

        if request.forces_call:
            rules.append(f"answer: {compiler.literal(opening)} calls")
        elif not self.knows_opening or not opening:
            advice = "The chat template does not show how a call begins, so add tool_choice=required."
            raise unsupported("strict tools, or tools beside response_format, for this model", advice)
        elif request.answer_schema is not None:
            rules.append(f"answer: {compiler.literal(opening)} calls | {json_rule(request.answer_schema)}")
        else:
            rules.append(compiler.text_or("answer", opening, "calls"))
        return "\n".join(rules)

    def _rendered(self, count: int) -> str:
        """So many calls, from after any empty thought through the stop token."""
        text = rendered_calls(self.compiler.chat, count)
        marks = self.compiler.marks
        if marks and marks.end in text.partition(NAME)[0]:
            text = text.partition(marks.end)[2]
        start, name, rest = text.rpartition(NAME)
        ends = [rest.index(stop) + len(stop) for stop in self.stops if stop in rest]
        return (start + name + rest[: min(ends, default=len(rest))]).strip("\n")


def _schema(function: dict[str, Any]) -> dict[str, Any]:
    """A function takes no argument that it does not list. Unless it is `strict`, unsupported keywords are ignored."""
    schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    if "properties" in schema and COMPOSING.isdisjoint(schema):
        schema.setdefault("additionalProperties", False)
    if not function.get("strict"):
        schema.setdefault("x-guidance", JSON_LAYOUT | {"lenient": True, "coerce_one_of": True})
    return schema
