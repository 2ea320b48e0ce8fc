"""Settings that are `auto`, chosen from the machine, the target's size and the amount of data."""

from typing import Any

import torch

from draftsmith.target.loading import fast_bfloat16
from draftsmith.target.native import product
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import TOY_WIDTH
from draftsmith.train.config import TrainConfig

LARGEST_VOCABULARY = 32_000
TOKENS_FOR_EACH_ENTRY = 40
SMALL_WIDTH = 2048


def sized_options(options: dict[str, Any], target: TargetSpec, supervised_tokens: int | None) -> dict[str, Any]:
    sized = dict(options)
    if sized.get("vocab_size") == "auto":
        # An output row that the data hardly trains costs as much as any other.
        affordable = (supervised_tokens or 10**9) // TOKENS_FOR_EACH_ENTRY // 1024 * 1024
        sized["vocab_size"] = min(target.vocab_size, LARGEST_VOCABULARY, max(4096, affordable))
    if sized.get("shape") == "auto":
        # In a small target, grouped keys are too narrow a way in for the token, so the MLP gives up room for more.
        widened = {"num_kv_heads": target.num_heads, "intermediate_size": max(32, target.intermediate_size // 64 * 32)}
        sized["shape"] = widened if target.hidden_size < SMALL_WIDTH else None
    return sized


def sized_training(config: TrainConfig, device: torch.device, target: TargetSpec) -> TrainConfig:
    fastest = "bfloat16" if fast_bfloat16(device) else "float32"
    if fastest == "float32" and device.type == "cpu" and target.hidden_size >= TOY_WIDTH and product.available():
        fastest = "int16"
    return config.sized_for(device.type, fastest, target.hidden_size)
