"""The bodies of requests. A field that would change the prompt or the answer is honoured or refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from draftsmith.engine.params import MAX_LOGPROBS
from draftsmith.serve.errors import QUOTED_CHARACTERS, ApiError, quoted, unsupported
from draftsmith.target.messages import Message, is_image, listed, parts_of, with_parts
from draftsmith.target.vision.image import source_in

# Stop strings are searched for on the engine's thread, where one request's time is everybody's.
MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1024

#: The fields of OpenAI, vLLM, SGLang and llama.cpp that would change the prompt or the answer, by what to do instead.
_UNSUPPORTED_BY_ADVICE = {
    "Use response_format or regex.": (
        "structured_outputs structural_tag json_schema grammar ebnf "
        "guided_json guided_regex guided_choice guided_grammar"
    ),
    "Use logprobs, which covers the answer.": "top_logprobs prompt_logprobs logprob_token_ids n_probs",
    "It writes text, and reads text and image parts.": "modalities audio images image_data mm_payload prompt_embeds",
    "Use tools, in a chat request.": "functions function_call tools tool_choice",
    "Use messages in a chat request, and prompt in a completion.": "messages prompt system input input_ids",
    "Ask for several answers with n.": "best_of use_beam_search n_cmpl",
    "Use max_tokens.": "max_new_tokens max_output_tokens n_predict t_max_predict_ms",
    "Use min_tokens.": "min_new_tokens",
    "Use stop.": "stop_token_ids stop_regex stop_sequences include_stop_str_in_output no_stop_trim n_indent",
    "Use logit_bias.": "allowed_token_ids bad_words logits_processors custom_logit_processor",
    "Use temperature, top_p, top_k, min_p and the penalties.": (
        "mirostat typical_p top_n_sigma top_a xtc_probability dry_multiplier dynatemp_range samplers min_keep "
        "repeat_penalty repeat_last_n length_penalty repetition_detection watermark watermarking"
    ),
    "Use reasoning_effort or chat_template_kwargs.": (
        "reasoning thinking enable_thinking verbosity thinking_token_budget thinking_budget_tokens "
        "reasoning_budget_tokens reasoning_format include_reasoning separate_reasoning"
    ),
    "Shorten the prompt yourself.": "truncate_prompt_tokens",
    "Put the model's own fill-in tokens in the prompt.": "suffix",
    "Start the server with target.adapter.": "lora lora_path",
    "Leave it out.": (
        "echo chat_template add_special_tokens skip_special_tokens spaces_between_special_tokens documents "
        "continue_final_message web_search_options session_params"
    ),
}
UNSUPPORTED = {name: advice for advice, names in _UNSUPPORTED_BY_ADVICE.items() for name in names.split()}
#: The values with which these ask for nothing. For all others, that is false, 0 or anything empty.
NEUTRAL: dict[str, list[Any]] = {
    "modalities": [["text"]],
    "function_call": ["none", "auto"],
    "tool_choice": ["none", "auto"],
    "n_predict": [-1],
    "top_n_sigma": [-1],
    "reasoning_format": ["auto", "deepseek"],
    **{name: [1] for name in ("best_of", "n_cmpl", "typical_p", "repeat_penalty", "length_penalty")},
    **{name: [True] for name in ("skip_special_tokens", "spaces_between_special_tokens")},
    **{name: [True] for name in ("include_reasoning", "separate_reasoning")},
    **{name: [] for name in ("enable_thinking", "thinking", "web_search_options", "prompt_logprobs")},
    **{name: [-1] for name in ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")},
}
#: Labels for a provider's bookkeeping, which do not affect the answer.
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}

Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenIds = list[StrictInt]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
StopString = Annotated[str, Field(max_length=LONGEST_STOP_STRING)]


def _stop_list(stop: object) -> list[object]:
    """Clients send a list or one string, and null or an empty string for none."""
    return [one for one in (stop if isinstance(stop, list) else [stop]) if one not in (None, "")]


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


class NamedSchema(Body):
    """The answer keeps to it whether or not it is `strict`."""

    schema_: dict[str, Any] = Field(alias="schema")


class AnswerFormat(Body):
    """The value of `response_format`. llama.cpp's clients give a `json_object` its schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class GenerationRequest(Body):
    """What chat and completions share: OpenAI's fields, and from `top_k` on, those that vLLM and SGLang add."""

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Count | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    store: bool | None = None
    stop: Annotated[list[StopString], Field(max_length=MOST_STOP_STRINGS), BeforeValidator(_stop_list)] = []
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: AnswerFormat | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    regex: str | None = None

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
            is_neutral = value in NEUTRAL[name] if name in NEUTRAL else not value
            if name in UNSUPPORTED and not is_neutral:
                raise unsupported(name, UNSUPPORTED[name])
        form = self.response_format
        if form and (form.type == "json_schema") != (form.json_schema is not None):
            message = 'A response_format with a schema is {"type": "json_schema", "json_schema": {"schema": ...}}.'
            raise ApiError(message, param="response_format")

    def unknown_fields(self) -> list[str]:
        names = [name for name in self.undeclared() if name not in UNSUPPORTED and name not in LABELS]
        if self.stream_options:
            names += [f"stream_options.{name}" for name in self.stream_options.undeclared()]
        return names

    @property
    def choices(self) -> int:
        return self.n or 1

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        form = self.response_format or AnswerFormat(schema=None)
        if form.json_schema:
            return form.json_schema.schema_
        return form.schema_ or ({"type": "object"} if form.type == "json_object" else None)

    @property
    def is_constrained(self) -> bool:
        return self.answer_schema is not None or bool(self.regex)

    @property
    def top_count(self) -> int | None:
        """How many of the likeliest tokens are reported with each chosen one. None reports no log-probability."""
        raise NotImplementedError


class CompletionRequest(GenerationRequest):
    """The body of `POST /v1/completions`."""

    prompt: str | TokenIds | list[str] | list[TokenIds]
    add_special_tokens: bool | None = None
    logprobs: StrictBool | TopCount | None = None

    @property
    def top_count(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if is_batch else [prompt]

    @property
    def choices(self) -> int:
        return len(self.prompts) * super().choices


class Function(Body):
    """A function that the model may call, or has called. The chat template gets its other fields too."""

    name: str
    arguments: str | dict[str, Any] | None = None


class FunctionEntry(Body):
    """An entry of `tools`, or of a message's `tool_calls`."""

    type: Literal["function"] | None = "function"
    function: Function


class ChatMessage(Body):
    """One turn. Its other fields, such as `name` and `tool_call_id`, go to the chat template as they are."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[FunctionEntry] | None = None

    def for_template(self) -> Message:
        """Its images come only from the request itself: with no folder, no path is opened."""
        message = self.model_dump(exclude_none=True)
        return with_parts(message, parts_of(message, folder=None))


class ChatRequest(GenerationRequest):
    """The body of `POST /v1/chat/completions`."""

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    tools: list[FunctionEntry] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionEntry | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if self.forces_call and not self.callable_functions:
            wanted = quoted(self.tool_choice.function.name) if isinstance(self.tool_choice, FunctionEntry) else "a call"
            raise ApiError(f"tool_choice asks for {wanted}, but tools has no such function.", param="tool_choice")
        if not all(isinstance(function.get("parameters") or {}, dict) for function in self.callable_functions):
            raise ApiError("A function's parameters must be a JSON schema, as an object.", param="tools")
        if self.regex and self.offered_tools:
            raise ApiError("No tool call could match the regex. Leave one of them out.", param="regex")
        if self.continues and self.is_constrained:
            message = "A grammar is for a whole answer, so it cannot go on with a message. Leave one of them out."
            raise ApiError(message, param="continue_final_message")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if any("function_call" in message.undeclared() for message in self.messages):
            raise unsupported("messages.function_call", "Use tool_calls.")
        if self.continues and self.add_generation_prompt:
            message = "continue_final_message goes on with a turn, and add_generation_prompt starts one. Choose one."
            raise ApiError(message, param="add_generation_prompt")

    @property
    def image_bytes(self) -> int:
        """The most that its images take of the body. Some clients escape each slash."""
        parts = [part for message in self.messages for part in listed(message.content) if is_image(part)]
        text = str([*map(source_in, parts), *(message.undeclared().get("images") for message in self.messages)])
        return len(text) + text.count("/")

    @property
    def continues(self) -> bool:
        """Mistral's and DeepSeek's clients ask for this with `prefix` on the message, and Kimi's with `partial`."""
        last = self.messages[-1].undeclared()
        return bool(self.continue_final_message or last.get("prefix") or last.get("partial"))

    @property
    def starts_turn(self) -> bool:
        return not self.continues and self.add_generation_prompt is not False

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        if self.tool_choice == "none":
            return []
        return [tool.model_dump(exclude_none=True) for tool in self.tools or []]

    @property
    def callable_functions(self) -> list[dict[str, Any]]:
        functions = [tool["function"] for tool in self.offered_tools]
        if isinstance(self.tool_choice, FunctionEntry):
            return [function for function in functions if function["name"] == self.tool_choice.function.name]
        return functions

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def constrains_calls(self) -> bool:
        functions = self.callable_functions
        is_strict = any(function.get("strict") for function in functions)
        return bool(functions) and (self.forces_call or is_strict or self.answer_schema is not None)

    @property
    def is_constrained(self) -> bool:
        return super().is_constrained or self.constrains_calls

    @property
    def top_count(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


def _invalid(error: ValidationError) -> ApiError:
    """Of the alternatives of a union, the one that matched furthest tells the most."""
    fault = max(error.errors(include_url=False, include_input=False), key=lambda fault: len(fault["loc"]))
    if not fault["loc"]:
        return ApiError(f"The body must be a JSON object. {fault['msg']}.")
    # pydantic names a union's alternative, such as `list[str]`, as if it were a field.
    steps = [str(step) for step in fault["loc"] if "[" not in str(step) and step != "str"]
    place = ".".join(steps)[:QUOTED_CHARACTERS]
    return ApiError(f"{place}: {fault['msg']}.", param=steps[0])
