"""Answers from an OpenAI-compatible server. Prompts go as token ids, so the server's own template plays no part."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import httpx

from draftsmith.data.answers import Job
from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document
from draftsmith.data.invent import Invention
from draftsmith.errors import UserError, first_line
from draftsmith.target.chat import Chat

RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)


class ServerAnswerer:
    def __init__(self, chat: Chat, stops: set[int], config: DataConfig, model: str, seed: int) -> None:
        assert config.max_length and config.max_new_tokens
        self.chat, self.stops, self.config, self.seed = chat, stops, config, seed
        self.max_length, self.max_new_tokens = config.max_length, config.max_new_tokens
        self.invention = Invention(chat, stops, min(self.max_length, self.max_new_tokens))
        self.model = config.server.model or model
        self.url = str(config.server.url).rstrip("/").removesuffix("/v1") + "/v1/completions"
        variable = config.server.api_key_env
        if variable and variable not in os.environ:
            raise UserError(f"data.server.api_key_env names {variable}, which is not set. Export the key in it.")
        self.headers = {"Authorization": f"Bearer {os.environ[variable]}"} if variable else {}

    def _post(self, client: httpx.Client, request: dict[str, Any]) -> Any:
        for attempt in range(self.config.server.retries + 1):
            time.sleep(min(30.0, 0.25 * 2**attempt) if attempt else 0)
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

    def _complete(
        self, client: httpx.Client, prompt: list[int], limit: int, temperature: float, seed: int
    ) -> list[int]:
        request = {"model": self.model, "prompt": prompt, "max_tokens": limit, "temperature": temperature, "seed": seed}
        # vLLM returns the ids when asked for them, and llama.cpp inside the log-probabilities.
        response = self._post(client, request | {"return_token_ids": True, "logprobs": 1, "skip_special_tokens": False})
        try:
            choice = response.json()["choices"][0]
            text, entries = choice["text"], (choice.get("logprobs") or {}).get("content") or []
            tokens = choice.get("token_ids") or [entry["id"] for entry in entries if "id" in entry]
            if not tokens or not self.chat.decode(tokens, special=True).strip().startswith(text.strip()):
                tokens = self.chat.encode(text, opening=False)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise UserError(f"The reply from {self.url} is not an OpenAI completion. Check data.server.url.") from error
        stop = self.chat.tokenizer.eos_token_id
        if choice.get("finish_reason") == "stop" and stop is not None and not self.stops & set(tokens[-1:]):
            tokens.append(stop)
        return tokens[:limit]

    def _document(self, client: httpx.Client, row: int, prompt: list[int] | None) -> Document:
        chance, invention = self.invention.chance(self.seed, row), self.invention
        if prompt is None:
            prompt = invention.start(chance)
            room = max(1, invention.longest + len(invention.opening) - len(prompt))
            words = self._complete(client, prompt, room, 1.0, chance.getrandbits(31))
            end = next((index for index, token in enumerate(words) if token in invention.enders), len(words))
            prompt += words[:end] + invention.closing
        limit = max(1, min(self.max_new_tokens, self.max_length - len(prompt)))
        answer = self._complete(client, prompt, limit, self.config.temperature, chance.getrandbits(31))
        return Document(row, prompt + answer, [False] * len(prompt) + [True] * len(answer))

    def answer(self, jobs: Iterator[Job], out_of_time: Callable[[], bool]) -> Iterator[Document]:
        server, waiting = self.config.server, set[Future[Document]]()
        limits = httpx.Limits(max_connections=server.concurrency)
        pool, answered = ThreadPoolExecutor(server.concurrency), False
        try:
            with httpx.Client(headers=self.headers, timeout=server.timeout, limits=limits) as client:
                while True:
                    while len(waiting) < server.concurrency and not (answered and out_of_time()):
                        if not (job := next(jobs, None)):
                            break
                        waiting.add(pool.submit(self._document, client, *job))
                    if not waiting:
                        return
                    (finished, waiting), answered = wait(waiting, return_when=FIRST_COMPLETED), True
                    for future in sorted(finished, key=lambda future: future.exception() is not None):
                        yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
