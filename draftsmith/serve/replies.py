"""The JSON of replies, whole or as a stream of server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from draftsmith.engine.sequence import Sequence
from draftsmith.serve.errors import ApiError
from draftsmith.serve.logprobs import LogprobsWriter
from draftsmith.serve.output import ChoiceOutput
from draftsmith.serve.protocol import ChatRequest, GenerationRequest, StreamOptions
from draftsmith.serve.worker import TokenUpdate, Updates

Json = dict[str, Any]


class ApiReply:
    """The reply to one chat or completion request, made from the worker's updates."""

    def __init__(
        self,
        model: str,
        request: GenerationRequest,
        sequences: list[Sequence],
        outputs: list[ChoiceOutput],
        warnings: list[str],
    ) -> None:
        """Each choice has a sequence and an output. The `n` choices of one prompt lie together."""
        self.request = request
        self.is_chat = isinstance(request, ChatRequest)
        self.sequences = sequences
        self.outputs = outputs
        #: What the request has that had no effect.
        self.warnings = warnings
        #: One for each choice, if the request asks for them.
        self.logprobs: list[LogprobsWriter] = []
        #: For each choice that is to be recorded, its prompt as a row of data.
        self.rows: dict[int, Json] = {}
        self.updates = Updates()
        prefix = "chatcmpl" if self.is_chat else "cmpl"
        self.heading = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.completion_tokens = 0
        self.unfinished = len(sequences)
        self.begun: set[int] = set()

    async def whole(self) -> Json:
        choices = []
        while self.unfinished:
            # Detokenizing a long answer must not hold up the streams.
            choices.append(await asyncio.to_thread(self._choice, await self.next_update(), is_chunk=False))
        choices.sort(key=lambda choice: choice["index"])
        return self._body(choices, is_chunk=False) | self._usage() | self._warnings()

    async def events(self, update: TokenUpdate) -> AsyncIterator[str]:
        """The stream, from its first update on."""
        options = self.request.stream_options or StreamOptions()
        warnings = self._warnings()
        while True:
            if choice := self._choice(update, is_chunk=True):
                usage = self._usage() if options.continuous_usage_stats else {}
                yield _event(self._body([choice], is_chunk=True) | usage | warnings)
                warnings = {}
            if not self.unfinished:
                break
            try:
                update = await self.next_update()
            except ApiError as error:
                yield _event(error.body())
                return
        if options.include_usage:
            yield _event(self._body([], is_chunk=True) | self._usage())
        yield "data: [DONE]\n\n"

    async def next_update(self) -> TokenUpdate:
        update = await self.updates.get()
        if isinstance(update, ApiError):
            # Several requests may have been given this one, and raising it would tie all their frames to it.
            raise ApiError(str(update), update.status, update.param, update.code)
        return update

    def _choice(self, update: TokenUpdate, is_chunk: bool) -> Json:
        """Empty if the update adds nothing that the client may see yet."""
        output = self.outputs[update.choice]
        tokens = [token for round_ in update.rounds for token in round_.tokens]
        delta = output.add(tokens, last=update.finish_reason is not None)
        self.completion_tokens += len(tokens)
        self.unfinished -= update.finish_reason is not None
        is_first = update.choice not in self.begun
        self.begun.add(update.choice)
        if not (delta or is_first or update.finish_reason or self.logprobs):
            return {}

        reason = update.finish_reason and output.finish_reason(update.finish_reason)
        choice: Json = {"index": update.choice, "finish_reason": reason, "logprobs": None}
        if self.logprobs:
            logprobs = [one for round_ in update.rounds for one in round_.logprobs]
            choice["logprobs"] = self.logprobs[update.choice].write(tokens, logprobs)
        if not self.is_chat:
            return choice | {"text": delta.content}
        parts = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": delta.tool_calls}
        message: Json = {"role": "assistant", "content": ""} if is_first else {}
        if not is_chunk:
            for call in delta.tool_calls:
                del call["index"]  # which only a stream needs
            message["content"] = None if delta.tool_calls else ""
        message |= {name: part for name, part in parts.items() if part}
        return choice | {"delta" if is_chunk else "message": message}

    def _body(self, choices: list[Json], is_chunk: bool) -> Json:
        chat_object = "chat.completion.chunk" if is_chunk else "chat.completion"
        return self.heading | {"object": chat_object if self.is_chat else "text_completion", "choices": choices}

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        firsts = self.sequences[:: self.request.n]
        prompt_tokens = sum(sequence.prompt_length for sequence in firsts)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(sequence.cached_tokens for sequence in firsts)},
        }
        return {"usage": usage}

    def _warnings(self) -> Json:
        return {"warnings": self.warnings} if self.warnings else {}


def _event(content: Json) -> str:
    # In ASCII, no character of the text can pass for the end of a line with any client.
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"
