"""vLLM: a checkpoint in its flat layout or in that of the speculators library, and its OpenAI-compatible server."""

import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from draftsmith.heads.adapters.base import Adapter, HeadFiles
from draftsmith.heads.adapters.formats import EMBEDDING
from draftsmith.heads.base import Head
from draftsmith.integrations.base import NGRAMS, DraftCounts, DraftMode, ExportedHead, ServerIntegration, listed
from draftsmith.integrations.target import ExportTarget

# The model's class has the interface `SupportsEagle3`, which all heads that read hidden layers go through.
SUPPORTED = """
    afmoe apertus cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5 gemma gemma4_text gpt_neox
    gpt_oss gptj granite granitemoe kimi_linear llama llama4_text mimo_v2_flash minicpm3 minimax_m2 ministral3 mistral
    nemotron_h olmo2 olmoe phi phi3 qwen2 qwen2_5_vl_text qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe
    qwen3_next qwen3_vl_moe_text qwen3_vl_text smollm3 stablelm"""
UNSUPPORTED = """
    bloom cohere cohere2 dbrx ernie4_5_moe exaone4 falcon falcon_h1 gemma2 gemma3_text gemma3n_text glm4 glm4_moe gpt2
    granitemoehybrid idefics3 jamba lfm2 lfm2_moe mixtral nemotron opt qwen2_vl smolvlm"""
# vLLM takes the longest match of these lengths. Its default, exactly 5 tokens, seldom finds one.
NGRAM_MATCH = {"prompt_lookup_min": 3, "prompt_lookup_max": 5}

# The values that --max-lora-rank takes.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class Vllm(ServerIntegration):
    format = "vllm"
    engine = "vllm"
    title = "vLLM"
    checked_version = "vLLM 0.36.0"
    draft_model_method = "draft_model"
    version_field = ("/version", "version")
    draft_flag_patterns = ("--speculative-*", "--spec-*", "-sc", "-sc.*")
    metrics_prefix = "vllm"
    completion_path = "/v1/completions"
    detokenized_key = "prompt"
    tool_flag = "--enable-auto-tool-choice --tool-call-parser"
    tool_parsers: ClassVar[dict[str | None, str]] = {
        **{name: name for name in ("hermes", "qwen3_coder", "mistral", "gemma4")},
        **{"llama3": "llama3_json", "mistral_nemo": "mistral", "harmony": "openai"},
    }

    def requirements(self, adapter: Adapter[Head], target: ExportTarget) -> list[str]:
        if adapter.method == "medusa":  # whose caveat names the last version
            return []
        return [f"Use vLLM {'0.32.0' if adapter.method in ('eagle', 'eagle3') else '0.35.0'} or later."]

    def lora_flags(self, name: str, path: str, rank: int) -> tuple[list[str], str]:
        most = next((size for size in LORA_RANKS if size >= rank), rank)
        flags = ["--enable-lora", "--lora-modules", f"{name}={path}", "--max-lora-rank", str(most)]
        return flags, f"Requests must then name the model {name}. vLLM's own tests cover a LoRA with eagle3 heads."

    def exposes_layers(self, adapter: Adapter[Head]) -> bool | None:
        return listed(adapter, SUPPORTED, UNSUPPORTED)

    def plain_command(self, model: str, target: ExportTarget) -> list[str]:
        return ["vllm", "serve", model]

    def head_flags(self, head: ExportedHead, drafted: int) -> tuple[str, ...]:
        model = {"model": str(head.path)} if head.path else {}
        # Without `method`, vLLM would guess it, partly from the path.
        return _speculative_config(method=head.method, **model, num_speculative_tokens=drafted)

    def other_modes(self, head: ExportedHead, lengths: Sequence[int]) -> list[DraftMode]:
        """Only n-grams alone: vLLM runs one drafter at a time, and has no least probability."""
        flags = _speculative_config(method="ngram", num_speculative_tokens=max(lengths), **NGRAM_MATCH)
        return [DraftMode(NGRAMS, max(lengths), flags, uses_head=False)]

    def completion_request(self, prompt: list[int], max_new_tokens: int) -> dict[str, Any]:
        return {
            "prompt": prompt,
            "max_tokens": max_new_tokens,
            "temperature": 0,
            "repetition_penalty": 1.0,  # or else the model's generation_config.json sets it
            "cache_salt": uuid.uuid4().hex,  # only requests with the same salt share cached prefixes
            "return_token_ids": True,
        }

    def read_completion(self, reply: Any) -> tuple[list[int], DraftCounts]:
        return reply["choices"][0]["token_ids"], DraftCounts()


def _speculative_config(**fields: str | int) -> tuple[str, ...]:
    return ("--speculative-config", json.dumps(fields))


class Speculators(Vllm):
    format = "speculators"

    def head_files(self, adapter: Adapter[Head], target: ExportTarget) -> HeadFiles:
        config, tensors = super().head_files(adapter, target)
        config["speculators_config"] = {
            "algorithm": adapter.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": adapter.draft_tokens}],
            "verifier": {"name_or_path": target.shared, "architectures": [target.info.architecture]},
        }
        # Without an embedding in the file, speculators silently uses one that is not the target's.
        if EMBEDDING not in tensors:
            tensors[EMBEDDING] = target.info.raw_embedding
        return HeadFiles(config, tensors)

    def read_back(self, adapter: Adapter[Head], target: ExportTarget, folder: Path) -> Head:
        head = super().read_back(adapter, target, folder)
        head.attach(target.read_matrices())  # which drops the copies of them in the file
        return head
