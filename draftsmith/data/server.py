"""Answers from an OpenAI-compatible server. Prompts go as token ids, so the server's own template plays no part."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from typing import Any

from draftsmith.data.answers import NumberedPrompt
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.connection import Connection
from draftsmith.data.document import Document, stop_length
from draftsmith.data.readers.formats import Dropped
from draftsmith.data.synthesis import MIN_CANDIDATES, PROMPT_TEMPERATURE, Synthesizer, row_rng
from draftsmith.errors import UserError
from draftsmith.http_client import RequestFailure
from draftsmith.target.info import TargetInfo
from draftsmith.terminal import log

#: These are about the address, the key or the model's name, and not about one prompt.
FATAL_STATUSES = (301, 302, 307, 308, 401, 403, 404, 405)
SEED_BITS = 31  # fits a signed 32-bit integer
CLOCK_SECONDS = 0.1  # between looks at the deadline
#: However short the budget, the first answer is waited for this long.
FIRST_ANSWER_SECONDS = 3.0
#: After so many failed rows and no other, the fault is not the rows'.
MOST_FAILURES_AT_FIRST = 200
BANNED = -100  # as a bias on a logit, in OpenAI's API
MOST_BANNED_TOKENS = 300
PROMPT_END_TOKENS = 24  # name a row in a message


class ServerAnswerer:
    """Writes documents through a server's `/v1/completions`. They come without signals."""

    def __init__(
        self, target: TargetInfo, config: ResolvedDataConfig, seed: int, drop: Callable[[int, Dropped], None]
    ) -> None:
        """`drop` is told of each row that the server fails on while it answers others."""
        self.chat = target.chat
        self.stops = target.stop_tokens
        self.spec = target.spec
        self.config = config
        self.seed = seed
        self.drop = drop
        self.synthesizer = Synthesizer(self.chat, self.stops, config)
        self.connection = Connection(config.server)

    def answer(self, prompts: Iterator[NumberedPrompt], out_of_time: Callable[[], bool]) -> Iterator[Document]:
        """Yield documents as they finish. When time is out, the requests that are under way are given up."""
        running: dict[Future[Document], int] = {}
        patient_until = time.monotonic() + FIRST_ANSWER_SECONDS
        answers = 0
        failures = 0
        with closing(self.connection):
            while not out_of_time() or (not answers and time.monotonic() < patient_until):
                for row, prompt in itertools.islice(prompts, self.config.server.concurrency - len(running)):
                    running[self.connection.submit(self._document(row, prompt))] = row
                if not running:
                    return
                finished, _ = wait(running, CLOCK_SECONDS, return_when=FIRST_COMPLETED)
                # Failures go last, so that the rows that finished with them are kept.
                for future in sorted(finished, key=lambda future: future.exception() is not None):
                    row = running.pop(future)
                    error = future.exception()
                    if isinstance(error, Dropped):
                        failures += 1
                        if not answers and failures >= MOST_FAILURES_AT_FIRST:
                            raise self._no_answer(str(error.__cause__))
                        self.drop(row, error)
                    else:
                        answers += 1
                        yield future.result()
        if running and not answers:
            log.warning("The server at %s gave no answer before the time ran out.", self.connection.address)

    async def _document(self, row: int, prompt: list[int] | None) -> Document:
        rng = row_rng(self.seed, row)
        *spans, answer = self.synthesizer.spans(prompt, rng)
        document = Document(row, [], [])
        try:
            for given, most, least in spans:
                document.add(given, supervised=False)
                words = await self._sample_words(document.tokens, least, rng, may_end=False) if least else []
                if len(words) < most:
                    words += await self._sample_words(document.tokens + words, most - len(words), rng, may_end=True)
                document.add(words, supervised=True)
            document.add(answer.given, supervised=False)
            room = min(answer.most, self.config.max_length - len(document.tokens))
            document.add(await self._complete(document.tokens, room, self.config.temperature, rng), supervised=True)
        except RequestFailure as failure:
            if failure.status in FATAL_STATUSES or not await self._answers_others(rng):
                raise self._no_answer(str(failure)) from None
            end = self.chat.decode(document.tokens[-PROMPT_END_TOKENS:]).strip()
            detail = f"the server failed on a prompt of {len(document.tokens):,} tokens that ends {end!r} ({failure})."
            raise Dropped(f"failed at the server: {failure.kind}", detail) from failure
        return document

    async def _answers_others(self, rng: random.Random) -> bool:
        """Tells a row's fault from the server's, by the smallest request there is."""
        try:
            await self._complete(self.synthesizer.opening[:1], room=1, temperature=0.0, rng=rng, retry=False)
        except RequestFailure:
            return False
        return True

    def _no_answer(self, problem: str) -> UserError:
        return UserError(
            f"The server at {self.connection.address} gave no answer ({problem}). Check data.server.url, .model, "
            ".api_key_env and .timeout. Finished rows are kept, and the same command goes on from them."
        )

    async def _sample_words(self, prompt: list[int], room: int, rng: random.Random, may_end: bool) -> list[int]:
        ends = [*sorted(self.stops), *sorted(self.synthesizer.end_tokens - self.stops)]
        banned = [token for token in ends if token < self.spec.vocab_size][:MOST_BANNED_TOKENS]
        bias = {} if may_end else {"logit_bias": {str(token): BANNED for token in banned}}
        sampled = await self._complete(prompt, room, PROMPT_TEMPERATURE, rng, retry=True, **bias)
        return list(itertools.takewhile(lambda token: token not in self.synthesizer.end_tokens, sampled))

    async def _complete(
        self, prompt: list[int], room: int, temperature: float, rng: random.Random, retry: bool = True, **fields: Any
    ) -> list[int]:
        """Up to `room` tokens after the prompt, with the stop token if the model wrote one."""
        request = {
            "model": self.config.server.model or self.spec.model,
            "prompt": prompt,
            "max_tokens": room,
            "seed": rng.getrandbits(SEED_BITS),
            "stop_token_ids": sorted(self.stops),
            # As the local target samples. Left out, these would be the server's own defaults or the model's.
            "temperature": temperature,
            "top_k": max(self.config.top_k, MIN_CANDIDATES),
            "top_p": 1.0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            # vLLM returns the ids when asked for them, and llama.cpp inside the log-probabilities.
            "return_token_ids": True,
            "logprobs": 1,
            "skip_special_tokens": False,
        }
        reply, _ = await self.connection.complete(request | fields, retry=retry)
        try:
            choice = reply["choices"][0]
            tokens = self._tokens_of(choice)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RequestFailure("a reply that is not an OpenAI completion") from None
        # Some servers do not know the template's end of turn. Some leave out the stop token, which a head must learn.
        if length := stop_length(tokens, self.stops):
            tokens = tokens[:length]
        elif choice.get("finish_reason") == "stop" and self.stops:
            known = (self.chat.end_of_turn, self.chat.tokenizer.eos_token_id, *sorted(self.stops))
            tokens.append(next(token for token in known if token in self.stops))
        return tokens[:room]

    def _tokens_of(self, choice: dict[str, Any]) -> list[int]:
        """The ids that the server reports, if they spell its text. Otherwise its text, tokenised."""
        text = choice["text"]
        logprobs = choice.get("logprobs") or {}
        entries = logprobs.get("content") or []
        reported = choice.get("token_ids") or [entry["id"] for entry in entries if "id" in entry]
        if not all(type(token) is int and 0 <= token < self.spec.vocab_size for token in reported):
            raise RequestFailure("token ids outside the vocabulary", "it may serve another model")
        spelled = self.chat.decode(reported, special=True).strip()
        if reported and spelled.startswith(text.strip()):
            return list(reported)
        return self.chat.encode(text, opening=False)
