"""The families that the native runtimes compute, each by how it differs from Llama."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Family:
    """What a layer does not tell. Its mixer and its feed-forward part follow from its modules."""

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

    def gain(self, norm: nn.Module) -> Tensor:
        """What one of the model's norms multiplies by. In half precision, 1 + weight would round the weight away."""
        weight = norm.get_parameter("weight").data
        return 1 + weight.float() if self.offset_norms else weight


LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
QWEN_HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
#: Those that the CPU kernel computes.
KERNEL_FAMILIES = (*LLAMA_FAMILY, "gemma2", "gemma3_text", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_5_text")
#: By the `model_type` of the text decoder.
FAMILIES = {
    **dict.fromkeys([*LLAMA_FAMILY, "qwen3_moe"], Family()),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"], Family()),
    **dict.fromkeys(QWEN_HYBRIDS, Family(offset_norms=True, gated_attention=True)),
    "gemma2": Family(offset_norms=True, sandwich_norms=True, capped_scores=True),
    "gemma3_text": Family(offset_norms=True, sandwich_norms=True, rope_by_layer_type=True),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], Family(sandwich_norms=True, rope_by_layer_type=True)),
    "gpt_oss": Family(half_rope_tables=True),
}
