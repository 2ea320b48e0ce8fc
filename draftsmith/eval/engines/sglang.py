"""SGLang's native HTTP interface. Written from the source of SGLang 1.0.1, and never run against a real server."""

import uuid
from collections.abc import Sequence

from draftsmith.eval.engines.base import Answer, DraftCounts, ExportedHead, Setting
from draftsmith.eval.engines.client import Client, ServerError


class Sglang:
    """The `Engine` for SGLang."""

    name = "SGLang"
    health_path = "/health"
    version_path = "/server_info"
    version_field = "version"
    draft_flags: tuple[str, ...] = ("--speculative-*",)
    counter_flags: tuple[str, ...] = ()

    def head_flags(self, head: ExportedHead, drafted: int) -> tuple[str, ...]:
        flags = (
            *("--speculative-algorithm", head.method.upper()),
            *("--speculative-draft-model-path", str(head.path)),
            *("--speculative-num-draft-tokens", str(drafted + 1)),  # SGLang counts the round's root too
        )
        if head.block_overhead is not None:
            return (*flags, f"--speculative-{head.method}-block-size", str(drafted + head.block_overhead))
        one_chain = ("--speculative-num-steps", str(drafted), "--speculative-eagle-topk", "1")
        return (*flags, *one_chain)

    def levers(self, head: ExportedHead, drafted: Sequence[int]) -> list[Setting]:
        """None. SGLang's n-grams remember earlier answers, so prompts that are sent again would flatter them."""
        return []

    def complete(self, client: Client, prompt: Sequence[int], max_new_tokens: int) -> Answer:
        request = {
            "input_ids": list(prompt),
            "sampling_params": {"max_new_tokens": max_new_tokens, "temperature": 0, "repetition_penalty": 1.0},
            "cache_salt": uuid.uuid4().hex,  # only requests with the same salt share cached prefixes
        }
        match client.post("/generate", request):
            case {"output_ids": list(tokens), "meta_info": dict(meta)}:
                counts = DraftCounts(
                    rounds=meta.get("spec_verify_ct", 0),
                    proposed=meta.get("spec_num_proposed_drafts", 0),
                    accepted=meta.get("spec_num_correct_drafts", 0),
                )
                return Answer(tokens, counts)
            case _:
                raise ServerError(f"{client.address}/generate gave no output_ids. Use SGLang 1.0 or later.")

    def detokenize(self, client: Client, tokens: Sequence[int]) -> str:
        return client.post("/detokenize", {"tokens": list(tokens)}, "text")

    def totals(self, client: Client) -> DraftCounts:
        return DraftCounts()
