"""The bodies of requests. Each field is honoured, refused, or named in the reply's `warnings`."""

import json
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from draftsmith.serve.errors import ApiError, unsupported
from draftsmith.target.chat import Message

# Stop strings are searched for on the engine's thread, where one request's time is everybody's.
MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1024
#: Of a client's own words, this much is quoted back to it.
QUOTED_CHARACTERS = 80

NO_GRAMMARS = "It has no constrained decoding, so ask for the format in the prompt."
#: Fields that promise a reply of another shape. Each has the values that ask for nothing, and what to do instead.
REFUSED: dict[str, tuple[list[Any], str]] = {
    "logprobs": ([False], "Leave it out."),
    "top_logprobs": ([0], "Leave it out."),
    "prompt_logprobs": ([], "Leave it out."),
    "echo": ([False], "Leave it out."),
    "suffix": ([""], "Put the model's own fill-in tokens in the prompt."),
    "best_of": ([1], "Ask for several answers with n."),
    "use_beam_search": ([False], "Leave it out."),
    "functions": ([[]], "Use tools."),
    "function_call": (["none", "auto"], "Use tools."),
    "modalities": ([["text"]], "It writes only text."),
    "audio": ([], "It writes only text."),
    "response_format": ([{"type": "text"}, {}], NO_GRAMMARS),
    "structured_outputs": ([{}], NO_GRAMMARS),
    "json_schema": ([{}], NO_GRAMMARS),
    "grammar": ([""], NO_GRAMMARS),
    "guided_json": ([], NO_GRAMMARS),
    "guided_regex": ([], NO_GRAMMARS),
    "guided_choice": ([], NO_GRAMMARS),
    "guided_grammar": ([], NO_GRAMMARS),
}
#: Labels for a provider's own books, which ask nothing of the answer.
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}

Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenIds = list[StrictInt]


class Body(BaseModel):
    """A JSON object. Fields that it does not declare are kept, so that they can be reported."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    def undeclared(self) -> dict[str, Any]:
        """Clients send null for what they leave open."""
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}


class StreamOptions(Body):
    """Where a stream reports its usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(Body):
    """What chat and completions share: OpenAI's fields, and from `top_k` on, those that vLLM adds."""

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Count | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    store: bool | None = None
    stop: str | list[str] | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    ignore_eos: bool | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            raise _invalid(error) from None
        request.refuse_unsupported()
        return request

    def refuse_unsupported(self) -> None:
        for name, value in self.undeclared().items():
            if name in REFUSED:
                harmless, advice = REFUSED[name]
                # In Python 0 equals False, but `logprobs: 0` asks for the chosen tokens' log-probabilities.
                if not any(value == other and type(value) is type(other) for other in harmless):
                    raise unsupported(name, advice)
        stop = self.stop_strings
        if len(stop) > MOST_STOP_STRINGS or any(len(string) > LONGEST_STOP_STRING for string in stop):
            limits = f"{MOST_STOP_STRINGS} strings of up to {LONGEST_STOP_STRING} characters"
            raise ApiError(f"stop takes up to {limits}.", param="stop")

    def ignored(self) -> list[str]:
        """The names of the fields that have no effect."""
        names = [name for name in self.undeclared() if name not in REFUSED and name not in LABELS]
        if self.stream_options:
            names += [f"stream_options.{name}" for name in self.stream_options.undeclared()]
        return [name[:QUOTED_CHARACTERS] for name in names]

    @property
    def answers(self) -> int:
        return self.n or 1

    @property
    def stop_strings(self) -> list[str]:
        """Clients send an empty string for none."""
        strings = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [string for string in strings if string]


class CompletionRequest(GenerationRequest):
    """The body of `POST /v1/completions`."""

    prompt: str | TokenIds | list[str] | list[TokenIds]

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if is_batch else [prompt]

    @property
    def answers(self) -> int:
        return len(self.prompts) * super().answers


class ContentPart(Body):
    """A piece of a message."""

    type: str
    text: str = ""


class FunctionCall(Body):
    """The function that an earlier answer called."""

    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Body):
    """One call in an earlier answer."""

    function: FunctionCall


class ChatMessage(Body):
    """One turn. Its other fields, such as `name` and `tool_call_id`, go to the chat template as they are."""

    role: Annotated[str, Field(pattern="^(system|developer|user|assistant|tool|function)$")]
    content: str | list[ContentPart] | None = None
    tool_calls: list[ToolCall] | None = None

    def for_template(self) -> Message:
        """Templates take text where the API has parts, and a mapping where it has arguments as JSON text."""
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text for part in self.content)
        message.setdefault("content", "")
        for call in message.get("tool_calls", []):
            function = call["function"]
            function["arguments"] = function.get("arguments") or {}
            if isinstance(function["arguments"], str):
                with suppress(ValueError, RecursionError):  # a model may have written them so
                    function["arguments"] = json.loads(function["arguments"])
        return message


class Function(Body):
    """A function that the model may call. The chat template gets its other fields too."""

    name: str


class Tool(Body):
    """An entry of `tools`."""

    type: Annotated[str, Field(pattern="^function$")] = "function"
    function: Function


class ChatRequest(GenerationRequest):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    tools: list[Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if self.tool_choice not in (None, "auto", "none"):
            raise unsupported("tool_choice", "It cannot force a call, so use auto or none.")
        for message in self.messages:
            if isinstance(message.content, list) and any(part.type != "text" for part in message.content):
                raise ApiError("This server reads only text. Leave out other parts of messages.", param="messages")

    def ignored(self) -> list[str]:
        strict = any(tool.function.undeclared().get("strict") for tool in self.tools or [])
        return super().ignored() + (["tools.function.strict"] if strict else [])

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        if self.tool_choice == "none":
            return []
        return [tool.model_dump(exclude_none=True) for tool in self.tools or []]

    @property
    def template_arguments(self) -> dict[str, Any]:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return effort | (self.chat_template_kwargs or {})


def _invalid(error: ValidationError) -> ApiError:
    """Of the alternatives of a union, the one that matched furthest tells the most."""
    fault = max(error.errors(include_url=False, include_input=False), key=lambda fault: len(fault["loc"]))
    if not fault["loc"]:
        return ApiError(f"The body must be a JSON object. {fault['msg']}.")
    # pydantic names a union's alternative, such as `list[str]`, as if it were a field.
    steps = [str(step) for step in fault["loc"] if "[" not in str(step) and step != "str"]
    place = ".".join(steps)[:QUOTED_CHARACTERS]
    return ApiError(f"{place}: {fault['msg']}.", param=steps[0])
