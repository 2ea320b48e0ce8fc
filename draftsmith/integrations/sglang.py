"""SGLang: a checkpoint in the flat layout, and its native server. Written from its source, and never run in it.

Its n-grams are not measured: they remember earlier answers, so prompts that are sent again would flatter them.
"""

import uuid
from typing import Any, ClassVar

from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.integrations.base import DraftCounts, ExportedHead, ServerIntegration, listed
from draftsmith.integrations.target import ExportTarget

# The model's class has a method `set_..._layers_to_capture`: one for autoregressive heads, and one for block heads.
FOR_BOTH = """
    deepseek_v2 deepseek_v3 deepseek_v32 gemma4_text gpt_oss llama llama4_text ministral3 mistral phi3 qwen3
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl_moe_text qwen3_vl_text"""
FOR_AUTOREGRESSIVE = "apertus gemma3_text glm4_moe minimax_m2 qwen2 qwen2_5_vl_text qwen2_moe"
FOR_BLOCKS = "lfm2 lfm2_moe mimo_v2_flash nemotron_h"
FOR_NEITHER = """
    afmoe arcee cohere cohere2 dbrx ernie4_5_moe exaone4 falcon_h1 gemma gemma2 gemma3n_text glm4 gpt2 gpt_bigcode gptj
    granite granitemoe granitemoehybrid mixtral olmo olmo2 olmoe opt phi stablelm starcoder2"""
COUNTERS = {"rounds": "spec_verify_ct", "proposed": "spec_num_proposed_drafts", "accepted": "spec_num_correct_drafts"}


class SGLang(ServerIntegration):
    format = "sglang"
    engine = "sglang"
    title = "SGLang"
    checked_version = "SGLang 1.0.1"
    draft_model_method = "standalone"
    version_field = ("/server_info", "version")
    draft_flag_patterns = ("--speculative-*",)
    completion_path = "/generate"
    detokenized_key = "text"
    tool_parsers: ClassVar[dict[str | None, str]] = {
        **{name: name for name in ("qwen3_coder", "llama3", "mistral", "gemma4")},
        **{"hermes": "qwen", "mistral_nemo": "mistral", "harmony": "gpt-oss"},
    }

    def lora_flags(self, name: str, path: str, rank: int) -> tuple[list[str], str]:
        return ["--enable-lora", "--lora-paths", f"{name}={path}"], f"Requests must then set lora_path to {name}."

    def exposes_layers(self, adapter: Adapter[Head]) -> bool | None:
        own, other = (FOR_AUTOREGRESSIVE, FOR_BLOCKS) if adapter.unrolls else (FOR_BLOCKS, FOR_AUTOREGRESSIVE)
        return listed(adapter, f"{FOR_BOTH} {own}", f"{FOR_NEITHER} {other}")

    def plain_command(self, model: str, target: ExportTarget) -> list[str]:
        # Left to itself, SGLang picks a precision for each of the two models, and casts nothing between them.
        # Its attention kernels want half precision.
        dtype = "float16" if target.stored_dtype == "float16" else "bfloat16"
        return ["python", "-m", "sglang.launch_server", "--model-path", model, "--dtype", dtype]

    def head_flags(self, head: ExportedHead, drafted: int) -> tuple[str, ...]:
        flags = ["--speculative-algorithm", head.method.upper()]
        if head.path:
            flags += ["--speculative-draft-model-path", str(head.path)]
        flags += ["--speculative-num-draft-tokens", str(drafted + 1)]  # SGLang counts the root too
        if head.block_overhead is not None:
            return (*flags, f"--speculative-{head.method}-block-size", str(drafted + head.block_overhead))
        return (*flags, "--speculative-num-steps", str(drafted), "--speculative-eagle-topk", "1")  # a chain

    def completion_request(self, prompt: list[int], max_new_tokens: int) -> dict[str, Any]:
        return {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": max_new_tokens, "temperature": 0, "repetition_penalty": 1.0},
            "cache_salt": uuid.uuid4().hex,  # only requests with the same salt share cached prefixes
        }

    def read_completion(self, reply: Any) -> tuple[list[int], DraftCounts]:
        counts = DraftCounts({key: reply["meta_info"].get(name, 0) for key, name in COUNTERS.items()})
        return reply["output_ids"], counts
