"""The families that the native runtimes compute, each by how it differs from Llama."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """What a layer does not tell. Its mixer follows from its type, and its feed-forward part from its modules."""

    #: Norms scale by 1 + weight.
    offset_norms: bool = False
    #: The outputs of the mixer and of the feed-forward part are normed too.
    sandwich_norms: bool = False
    #: Each head's query is followed by a gate on its output.
    gated_attention: bool = False
    #: Each type of layer has rotary frequencies of its own.
    rope_by_layer_type: bool = False
    #: Its rotary tables hold each frequency once, and not once for each half of a head.
    half_rope_tables: bool = False
    #: Attention scores pass through a tanh.
    capped_scores: bool = False


LLAMA = Family()
QWEN_HYBRID = Family(offset_norms=True, gated_attention=True)
GEMMA = Family(offset_norms=True, sandwich_norms=True)
GEMMA_4 = Family(sandwich_norms=True, rope_by_layer_type=True)

#: By the `model_type` of the text decoder.
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "qwen3_moe": LLAMA,
    "qwen2_vl_text": LLAMA,
    "qwen2_5_vl_text": LLAMA,
    "qwen3_vl_text": LLAMA,
    "qwen3_vl_moe_text": LLAMA,
    "qwen3_next": QWEN_HYBRID,
    "qwen3_5_text": QWEN_HYBRID,
    "qwen3_5_moe_text": QWEN_HYBRID,
    "gemma2": replace(GEMMA, capped_scores=True),
    "gemma3_text": replace(GEMMA, rope_by_layer_type=True),
    "gemma4_text": GEMMA_4,
    "gemma4_unified_text": GEMMA_4,
    "gpt_oss": Family(half_rope_tables=True),
}
#: The CPU kernel packs these straight from their files.
LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
#: It computes these, the others from a copy of the loaded model's weights.
KERNEL_FAMILIES = (*LLAMA_FAMILY, "gemma2", "gemma3_text", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_5_text")
