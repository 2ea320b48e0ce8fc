"""The JSON of replies, whole or as a stream of server-sent events."""

import asyncio
import itertools
import json
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any

from draftsmith.serve.errors import ApiError
from draftsmith.serve.output import ChoiceOutput
from draftsmith.serve.protocol import ChatRequest, GenerationRequest, StreamOptions
from draftsmith.serve.worker import ChoiceJob, TokenUpdate, Updates

Json = dict[str, Any]


class ApiReply:
    """The reply to one chat or completion request, made from the worker's updates."""

    def __init__(self, model: str, request: GenerationRequest, warnings: list[str]) -> None:
        self.request = request
        self.is_chat = isinstance(request, ChatRequest)
        #: What the request has that had no effect.
        self.warnings = warnings
        #: Each choice has a job and an output. The `n` choices of one prompt lie together.
        self.jobs: list[ChoiceJob] = []
        self.outputs: list[ChoiceOutput] = []
        #: Gives the bytes of tokens, if the request asks for log-probabilities.
        self.spell: Callable[[list[int]], bytes] | None = None
        self.updates = Updates()
        prefix = "chatcmpl" if self.is_chat else "cmpl"
        self.heading = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.unfinished = request.choices
        #: For each choice, its tokens so far, and the characters of those that had a log-probability.
        self.lengths = Counter[int]()
        self.offsets = Counter[int]()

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
            raise update
        return update

    def _choice(self, update: TokenUpdate, is_chunk: bool) -> Json:
        """Empty if the update adds nothing that the client may see yet."""
        output = self.outputs[update.choice]
        tokens = [token for round_ in update.rounds for token in round_.tokens]
        delta = output.add(tokens, last=update.finish_reason is not None)
        parts = {name: part for name, part in vars(delta).items() if part}
        is_first = update.choice not in self.lengths
        self.lengths[update.choice] += len(tokens)
        self.unfinished -= update.finish_reason is not None
        if not (parts or is_first or update.finish_reason or self.spell):
            return {}

        reason = update.finish_reason and output.finish_reason(update.finish_reason)
        choice = {"index": update.choice, "finish_reason": reason, "logprobs": self._logprobs(update)}
        if not self.is_chat:
            return choice | {"text": delta.content}
        if is_chunk:
            return choice | {"delta": ({"role": "assistant", "content": ""} if is_first else {}) | parts}
        for call in delta.tool_calls:
            del call["index"]  # which only a stream needs
        return choice | {"message": {"role": "assistant", "content": None if delta.tool_calls else ""} | parts}

    def _logprobs(self, update: TokenUpdate) -> Json | None:
        """Stop tokens are left out, as they are no part of the text."""
        if (spell := self.spell) is None:
            return None

        def entry(token: int, logprob: float) -> Json:
            spelled = spell([token])  # A token may hold only a part of a character, which its bytes show.
            return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": list(spelled)}

        entries = [
            entry(token, chosen) | {"top_logprobs": list(itertools.starmap(entry, top.items()))}
            for round_ in update.rounds
            for token, (chosen, top) in zip(round_.tokens, round_.logprobs, strict=True)
            if token not in self.jobs[update.choice].sequence.stop.tokens
        ]
        if self.is_chat:
            return {"content": entries, "refusal": None}
        texts = [one["token"] for one in entries]
        start = self.offsets[update.choice]
        *offsets, self.offsets[update.choice] = itertools.accumulate(map(len, texts), initial=start)
        # Of tokens that read the same, the likeliest is written last.
        tops = [{top["token"]: top["logprob"] for top in [one, *one["top_logprobs"][::-1]]} for one in entries]
        chosen = [one["logprob"] for one in entries]
        return {"tokens": texts, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets}

    def _body(self, choices: list[Json], is_chunk: bool) -> Json:
        chat_object = "chat.completion.chunk" if is_chunk else "chat.completion"
        return self.heading | {"object": chat_object if self.is_chat else "text_completion", "choices": choices}

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        firsts = [job.sequence for job in self.jobs[:: self.request.n]]
        prompt_tokens = sum(sequence.prompt_length for sequence in firsts)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.lengths.total(),
            "total_tokens": prompt_tokens + self.lengths.total(),
            "prompt_tokens_details": {"cached_tokens": sum(sequence.cached_tokens for sequence in firsts)},
        }
        return {"usage": usage}

    def _warnings(self) -> Json:
        return {"warnings": self.warnings} if self.warnings else {}


def _event(content: Json) -> str:
    # In ASCII, no character of the text can pass for the end of a line with any client.
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"
