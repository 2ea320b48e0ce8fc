"""Answers from an OpenAI-compatible server. Prompts go as token ids, so the server's own template plays no part."""

import itertools
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import httpx

from draftsmith.data.answers import NumberedPrompt
from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document
from draftsmith.data.invent import PROMPT_TEMPERATURE, Invention, row_rng
from draftsmith.errors import UserError, first_line
from draftsmith.target.chat import Chat

RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
FIRST_RETRY_SECONDS = 0.5  # each further retry waits twice as long
MAX_RETRY_SECONDS = 30.0
SEED_BITS = 31  # fits a signed 32-bit integer


class ServerAnswerer:
    """Writes documents through a server's `/v1/completions`. They come without signals."""

    def __init__(self, chat: Chat, stops: set[int], config: DataConfig, model: str, seed: int) -> None:
        assert config.max_length and config.max_new_tokens, "The lengths come from DataConfig.sized_for."
        self.chat = chat
        self.stops = stops
        self.config = config
        self.seed = seed
        self.max_length = config.max_length
        self.max_new_tokens = config.max_new_tokens
        self.invention = Invention(chat, stops, min(self.max_length, self.max_new_tokens))
        self.model = config.server.model or model
        base_url = str(config.server.url).rstrip("/").removesuffix("/v1")
        self.url = f"{base_url}/v1/completions"
        self.headers = _authorization(config.server.api_key_env)

    def answer(self, prompts: Iterator[NumberedPrompt], out_of_time: Callable[[], bool]) -> Iterator[Document]:
        """Yield documents as they finish. When time is out, requests that are under way are waited for."""
        server = self.config.server
        limits = httpx.Limits(max_connections=server.concurrency)
        pool = ThreadPoolExecutor(server.concurrency)
        running: set[Future[Document]] = set()
        any_finished = False
        try:
            with httpx.Client(headers=self.headers, timeout=server.timeout, limits=limits) as client:
                while True:
                    while len(running) < server.concurrency:
                        # However short the budget, the first rows are answered.
                        if any_finished and out_of_time():
                            break
                        prompt = next(prompts, None)
                        if prompt is None:
                            break
                        running.add(pool.submit(self._document, client, *prompt))
                    if not running:
                        return
                    finished, running = wait(running, return_when=FIRST_COMPLETED)
                    any_finished = True
                    # Failures go last, so that the rows that finished with them are kept.
                    for future in sorted(finished, key=lambda future: future.exception() is not None):
                        yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _document(self, client: httpx.Client, row: int, prompt: list[int] | None) -> Document:
        rng = row_rng(self.seed, row)
        if prompt is None:
            prompt = self._invent_prompt(client, rng)
        room = min(self.max_new_tokens, self.max_length - len(prompt))
        answer = self._complete(client, prompt, room, self.config.temperature, rng)
        loss_mask = [False] * len(prompt) + [True] * len(answer)
        return Document(row, prompt + answer, loss_mask)

    def _invent_prompt(self, client: httpx.Client, rng: random.Random) -> list[int]:
        invention = self.invention
        start = invention.start(rng)
        sampled = self._complete(client, start, invention.room(start), PROMPT_TEMPERATURE, rng)
        kept = itertools.takewhile(lambda token: not invention.is_end(token), sampled)
        return [*start, *kept, *invention.closing]

    def _complete(
        self, client: httpx.Client, prompt: list[int], room: int, temperature: float, rng: random.Random
    ) -> list[int]:
        """Up to `room` tokens after the prompt, with the stop token if the model wrote one."""
        max_tokens = max(1, room)  # servers refuse a request for no tokens
        request = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": rng.getrandbits(SEED_BITS),
            # vLLM returns the ids when asked for them, and llama.cpp inside the log-probabilities.
            "return_token_ids": True,
            "logprobs": 1,
            "skip_special_tokens": False,
        }
        response = self._post(client, request)
        try:
            choice = response.json()["choices"][0]
            tokens = self._tokens_of(choice)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise UserError(f"The reply from {self.url} is not an OpenAI completion. Check data.server.url.") from error

        # Some servers leave out the stop token, which a head must learn too.
        stop_token = self.chat.tokenizer.eos_token_id
        has_stop_token = bool(tokens) and tokens[-1] in self.stops
        if choice.get("finish_reason") == "stop" and not has_stop_token and stop_token is not None:
            tokens.append(stop_token)
        return tokens[:max_tokens]

    def _tokens_of(self, choice: dict[str, Any]) -> list[int]:
        """The ids that the server reports, if they spell its text. Otherwise its text, tokenised."""
        text = choice["text"]
        logprobs = choice.get("logprobs") or {}
        entries = logprobs.get("content") or []
        reported = choice.get("token_ids") or [entry["id"] for entry in entries if "id" in entry]
        if reported and self.chat.decode(reported, special=True).strip().startswith(text.strip()):
            return reported
        return self.chat.encode(text, opening=False)

    def _post(self, client: httpx.Client, request: dict[str, Any]) -> httpx.Response:
        """Send a request, and retry with exponential backoff where the fault may pass."""
        delay = FIRST_RETRY_SECONDS
        for attempt in range(self.config.server.retries + 1):
            if attempt:
                time.sleep(delay)
                delay = min(2 * delay, MAX_RETRY_SECONDS)
            try:
                response = client.post(self.url, json=request)
            except httpx.TransportError as error:
                problem = f"{type(error).__name__}: {first_line(error)}"
                continue
            if response.is_success:
                return response
            problem = f"status {response.status_code}: {response.text[:200]}"
            if response.status_code not in RETRIED_STATUSES:
                break
        raise UserError(
            f"The server at {self.url} gave no answer ({problem}). Check data.server.url, .model and .timeout. "
            "Finished rows are kept, and the same command goes on from them."
        )


def _authorization(variable: str | None) -> dict[str, str]:
    """The header that carries the key in an environment variable, if one is named."""
    if not variable:
        return {}
    if variable not in os.environ:
        raise UserError(f"data.server.api_key_env names {variable}, which is not set. Export the key in it.")
    return {"Authorization": f"Bearer {os.environ[variable]}"}
