"""From a request to the sequences that answer it. Whatever can be refused is refused here, before any is queued."""

import functools
import secrets
from http import HTTPStatus
from typing import Any

from draftsmith.engine.grammar import compiler_for
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.streaming import TextStream
from draftsmith.paths import without_folders
from draftsmith.serve.chat_prompt import ChatPrompter
from draftsmith.serve.config import ServeConfig
from draftsmith.serve.errors import ApiError, quoted
from draftsmith.serve.output import ChoiceOutput
from draftsmith.serve.protocol import ChatRequest, CompletionRequest, GenerationRequest
from draftsmith.serve.replies import ApiReply
from draftsmith.serve.response_format import ResponseFormat
from draftsmith.serve.tool_grammar import ToolGrammar
from draftsmith.serve.worker import ChoiceJob
from draftsmith.target.vision.spans import images_in

#: OpenAI's default for completions. A chat answer may fill the context.
COMPLETION_TOKENS = 16
#: These mean the same in a request and in `SamplingParams`.
SAME_FIELDS = {"seed", "stop", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"}
RECORDED_FIELDS = {"messages", "documents", "chat_template_kwargs", "reasoning_effort", "response_format", "regex"}
UNPARSED_TOOLS = (
    "No response template is known for this model, so its tool calls may come as plain content. "
    "Start the server with serve.response_template."
)


class ServedModel:
    """The model as the API presents it. Any thread may call it."""

    def __init__(self, llm: LLM, config: ServeConfig, context: int, markup: ResponseFormat) -> None:
        """`context` bounds a prompt with its answer: the model's context, or the whole cache if that is smaller."""
        self.llm = llm
        self.config = config
        self.context = context
        self.markup = markup
        self.chat = llm.target.chat
        self.prompter = ChatPrompter(self.chat, context, config.max_images)
        #: The target's hub id or path, followed by its adapter's. Clients are not shown a path.
        self.target_name = llm.target.spec.name
        self.name = config.model_name or "+".join(map(without_folders, self.target_name.split(" + ")))

    @functools.cached_property
    def tool_grammar(self) -> ToolGrammar:
        return ToolGrammar(compiler_for(self.llm.target), self.markup)

    def check_name(self, name: str | None) -> None:
        if name and name not in (self.name, self.target_name):
            message = f"The model {quoted(name)} is not served here. This server has only {self.name}."
            raise ApiError(message, HTTPStatus.NOT_FOUND, "model", "model_not_found")

    def prepare(self, request: GenerationRequest, arrived: float) -> ApiReply:
        warnings = [f"The field {quoted(name)} is unknown, and was ignored." for name in request.unknown_fields()]
        if request.store and not self.config.record:
            warnings.append("The field store was ignored, as the server was started without serve.record.")
        reply = ApiReply(self.name, request, warnings)
        if isinstance(request, ChatRequest):
            prompts = [self.prompter.tokens(request, warnings)]
            reply.outputs = self._chat_outputs(request, prompts[0], warnings)
        else:
            assert isinstance(request, CompletionRequest)
            prompts = [self._completion_tokens(request, prompt) for prompt in request.prompts]
            reply.outputs = [ChoiceOutput(stream) for stream in self._text_streams(request, continues=True)]
        if request.top_count is not None:
            reply.spell = compiler_for(self.llm.target).tokenizer.decode_bytes

        # A cache hit shows in `cached_tokens` and in the latency, so by default only a request's own choices share.
        salt = request.cache_salt or (None if self.config.share_cache else secrets.token_hex())
        for prompt in prompts:
            params = self._params(request, self._max_new_tokens(request, len(prompt)))
            row = self._recorded_row(request, prompt)
            for index in range(request.n or 1):
                sequence = self.llm.new_sequence(prompt, params.for_choice(index))
                sequence.cache_salt = salt
                job = ChoiceJob(sequence, len(reply.jobs), reply.updates, bool(request.stream), row, arrived)
                reply.jobs.append(job)
        return reply

    def _recorded_row(self, request: GenerationRequest, prompt: list[int]) -> dict[str, Any] | None:
        """A chat keeps its messages, so that a model with another template can answer it too."""
        # What follows the end of an answer is nothing that a head should learn.
        if not self.config.record or request.store is False or request.ignore_eos:
            return None
        row = request.model_dump(include=RECORDED_FIELDS, exclude_none=True, by_alias=True)
        if isinstance(request, ChatRequest) and request.starts_turn:
            return row | ({"tools": request.offered_tools} if request.offered_tools else {})
        if images_in(prompt):  # Text cannot hold them, so readers count the row and leave it out.
            return row | {"add_generation_prompt": False}
        row.pop("messages", None)
        return row | {"text": self.chat.decode(prompt, special=True)}

    def _completion_tokens(self, request: CompletionRequest, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        # No template writes the start token here, so the tokenizer does.
        add_special_tokens = request.add_special_tokens is not False
        return self.chat.tokenizer(prompt, add_special_tokens=add_special_tokens, verbose=False).input_ids

    def _chat_outputs(self, request: ChatRequest, prompt: list[int], warnings: list[str]) -> list[ChoiceOutput]:
        usual_tools = self.chat.arguments.get("tools") if request.tool_choice != "none" else None
        markup = self.tool_grammar.markup if request.constrains_calls else self.markup
        markup = markup.with_tools(request.offered_tools or usual_tools or [])
        if markup.tools and not self.markup.knows_tool_calls and not request.forces_call:
            warnings.append(UNPARSED_TOOLS)
        opening = ""
        if request.starts_turn:
            opening = markup.template.truncate_past_last_anchor(self.chat.decode(prompt, special=True))
        streams = self._text_streams(request, request.continues, special=bool(markup.hidden_tokens))
        return [ChoiceOutput(one, markup, opening, one_call=request.parallel_tool_calls is False) for one in streams]

    def _text_streams(self, request: GenerationRequest, continues: bool, special: bool = False) -> list[TextStream]:
        stream = functools.partial(TextStream, self.chat, request.stop, request.min_tokens or 0, special, continues)
        return [stream() for _ in range(request.choices)]

    def _max_new_tokens(self, request: GenerationRequest, prompt_length: int) -> int:
        is_chat = isinstance(request, ChatRequest)
        room = self.context - prompt_length
        asked = request.max_completion_tokens or request.max_tokens
        if (asked or 1) <= room:
            return asked or (room if is_chat else min(room, COMPLETION_TOKENS))
        # Clients know this error by its code and by its first words.
        message = f"This model's maximum context length is {self.context} tokens. The prompt has {prompt_length}"
        if room > 0:
            message += f", and max_tokens asks for {asked} more. Lower max_tokens to {room}, or shorten the prompt."
            param = "max_tokens"
        else:
            message += ". Shorten it."
            param = "messages" if is_chat else "prompt"
        raise ApiError(message, param=param, code="context_length_exceeded")

    def _params(self, request: GenerationRequest, max_new_tokens: int) -> SamplingParams:
        temperature = request.temperature
        if temperature is None:
            own = self.llm.target.generation_model.generation_config.temperature
            temperature = 1.0 if own is None else own
        grammar: dict[str, Any] = {"json_schema": request.answer_schema, "regex": request.regex or None}
        if isinstance(request, ChatRequest) and request.constrains_calls:
            grammar = {"lark": self.tool_grammar.rules(request)}
        return SamplingParams(
            max_new_tokens,
            # Sampling from the likeliest token alone is greedy decoding.
            temperature=0.0 if request.top_p == 0 else temperature,
            top_k=0 if request.top_k == -1 else request.top_k,
            top_p=request.top_p or None,
            min_new_tokens=request.min_tokens or 0,
            ignore_eos=bool(request.ignore_eos),
            logprobs=request.top_count,
            **grammar,
            **request.model_dump(include=SAME_FIELDS, exclude_none=True),
        )
