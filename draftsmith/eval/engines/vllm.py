"""vLLM's OpenAI-compatible server."""

import json
import uuid
from collections.abc import Sequence

from draftsmith.eval.engines.base import NGRAMS, Answer, DraftCounts, ExportedHead, Setting, prometheus_totals
from draftsmith.eval.engines.client import Client

# vLLM takes the longest match of these lengths. Its default, exactly 5 tokens, seldom finds one.
NGRAM_SHORTEST_MATCH = 3
NGRAM_LONGEST_MATCH = 5


class Vllm:
    """The `Engine` for vLLM."""

    name = "vLLM"
    health_path = "/health"
    version_path = "/version"
    version_field = "version"
    draft_flags: tuple[str, ...] = ("--speculative-*", "--spec-*", "-sc", "-sc.*")
    counter_flags: tuple[str, ...] = ()

    def head_flags(self, head: ExportedHead, drafted: int) -> tuple[str, ...]:
        return _speculative_config(method=head.method, model=str(head.path), num_speculative_tokens=drafted)

    def levers(self, head: ExportedHead, drafted: Sequence[int]) -> list[Setting]:
        """Only n-grams alone: vLLM runs one drafter at a time, and has no least probability."""
        flags = _speculative_config(
            method="ngram",
            num_speculative_tokens=max(drafted),
            prompt_lookup_min=NGRAM_SHORTEST_MATCH,
            prompt_lookup_max=NGRAM_LONGEST_MATCH,
        )
        return [Setting(NGRAMS, max(drafted), flags, uses_head=False)]

    def complete(self, client: Client, prompt: Sequence[int], max_new_tokens: int) -> Answer:
        request = {
            "prompt": list(prompt),
            "max_tokens": max_new_tokens,
            "temperature": 0,
            "repetition_penalty": 1.0,  # or else the model's generation_config.json sets it
            "cache_salt": uuid.uuid4().hex,  # only requests with the same salt share cached prefixes
            "return_token_ids": True,
        }
        return Answer(client.post("/v1/completions", request, "choices", 0, "token_ids"))

    def detokenize(self, client: Client, tokens: Sequence[int]) -> str:
        return client.post("/detokenize", {"tokens": list(tokens)}, "prompt")

    def totals(self, client: Client) -> DraftCounts:
        return prometheus_totals(client.get_text("/metrics"), prefix="vllm")


def _speculative_config(**fields: str | int) -> tuple[str, ...]:
    return ("--speculative-config", json.dumps(fields))
