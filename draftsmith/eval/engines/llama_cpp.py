"""llama.cpp's `llama-server`. Its draft length is fixed when it starts: a request cannot set it."""

from collections.abc import Sequence

from draftsmith.eval.engines.base import NGRAMS, Answer, DraftCounts, ExportedHead, Setting, prometheus_totals
from draftsmith.eval.engines.client import Client

# A draft ends at the first token whose share of the head's ten likeliest is below this.
LEAST_PROBABILITY = 0.5
# llama.cpp's defaults, a match of 12 tokens and a draft of 48, suit only long verbatim copies.
NGRAM_MATCHED = 3
NGRAM_DRAFTED = 4
# Of its n-gram drafters, this one looks only at the request itself, so that sending a prompt again gains nothing.
NGRAM_TYPE = "ngram-simple"
NGRAM_SIZES = ("--spec-ngram-simple-size-n", str(NGRAM_MATCHED), "--spec-ngram-simple-size-m", str(NGRAM_DRAFTED))


class LlamaCpp:
    """The `Engine` for llama.cpp."""

    name = "llama.cpp"
    health_path = "/health"
    version_path = "/props"
    version_field = "build_info"
    draft_flags: tuple[str, ...] = ("--spec-*", "--*draft*", "-md", "-hfd", "-hfrd")
    counter_flags: tuple[str, ...] = ("--metrics",)

    def head_flags(self, head: ExportedHead, drafted: int) -> tuple[str, ...]:
        return _head_flags(head, drafted)

    def levers(self, head: ExportedHead, drafted: Sequence[int]) -> list[Setting]:
        longest = max(drafted)
        shortest = min(drafted)
        ngram_flags = ("--spec-type", NGRAM_TYPE, *NGRAM_SIZES)
        # With both, a round takes the n-grams' draft if there is one, and else the head's.
        both_flags = (*_head_flags(head, shortest), *ngram_flags)
        return [
            Setting(
                f"head, least probability {LEAST_PROBABILITY}", longest, _head_flags(head, longest, LEAST_PROBABILITY)
            ),
            Setting(NGRAMS, NGRAM_DRAFTED, ngram_flags, uses_head=False),
            Setting("head and n-grams", max(shortest, NGRAM_DRAFTED), both_flags),
        ]

    def complete(self, client: Client, prompt: Sequence[int], max_new_tokens: int) -> Answer:
        request = {
            "prompt": list(prompt),
            "n_predict": max_new_tokens,
            "temperature": 0,
            "repeat_penalty": 1.0,
            "cache_prompt": False,
            "return_tokens": True,
        }
        return Answer(client.post("/completion", request, "tokens"))

    def detokenize(self, client: Client, tokens: Sequence[int]) -> str:
        return client.post("/detokenize", {"tokens": list(tokens)}, "content")

    def totals(self, client: Client) -> DraftCounts:
        return prometheus_totals(client.get_text("/metrics"), prefix="llamacpp")


def _head_flags(head: ExportedHead, drafted: int, least_probability: float = 0.0) -> tuple[str, ...]:
    return (
        *("-md", str(head.path)),
        *("--spec-type", f"draft-{head.method}"),
        *("--spec-draft-n-max", str(drafted)),
        *("--spec-draft-p-min", f"{least_probability:g}"),  # always given: its default has changed between releases
        # Where llama.cpp picks draft tokens inside the head's graph, only one request of a batch gets sound drafts.
        "--no-spec-draft-backend-sampling",
    )
