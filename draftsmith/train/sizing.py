"""Settings that are `auto`, chosen from the machine, the target's size and the amount of data."""

from dataclasses import replace
from typing import Any

import torch

from draftsmith.heads.eagle3 import Eagle3
from draftsmith.heads.eagle3.induction import SLOW_ROPE_THETA
from draftsmith.heads.folder import head_class
from draftsmith.kernel import product
from draftsmith.target.source import fast_bfloat16
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import TOY_WIDTH
from draftsmith.train.config import TrainConfig

LARGEST_VOCABULARY = 32_000
TOKENS_FOR_EACH_ENTRY = 40
SMALL_WIDTH = 2048
SMALL_VOCABULARY = 16_384  # drafting reads the whole output matrix, which is large beside a small target
TOKENS_TO_TRAIN_OUTPUT = 3_000_000


def _freezes_output(config: TrainConfig, kind: type, supervised_tokens: int | None) -> bool:
    scarce = supervised_tokens is not None and supervised_tokens < TOKENS_TO_TRAIN_OUTPUT
    return kind is Eagle3 and scarce if config.freeze_output is None else config.freeze_output


def sized_options(
    options: dict[str, Any], target: TargetSpec, supervised_tokens: int | None, config: TrainConfig
) -> dict[str, Any]:
    sized, kind, small = dict(options), head_class(options["_target_"]), target.hidden_size < SMALL_WIDTH
    if sized.get("vocab_size") == "auto":
        # An output row that the data hardly trains costs as much as any other. A frozen one costs next to nothing.
        size = max(4096, (supervised_tokens or 10**9) // TOKENS_FOR_EACH_ENTRY // 1024 * 1024)
        if _freezes_output(config, kind, supervised_tokens):
            size = SMALL_VOCABULARY if small else LARGEST_VOCABULARY
        sized["vocab_size"] = min(target.vocab_size, LARGEST_VOCABULARY, size)
    if sized.get("shape") == "auto":
        # In a small target, grouped keys are too narrow a way in for the token, so the MLP gives up room for more.
        widened = {"num_kv_heads": target.num_heads, "intermediate_size": max(32, target.intermediate_size // 64 * 32)}
        slowed = {"rope_theta": SLOW_ROPE_THETA} if kind is Eagle3 and config.fitted_start else {}
        sized["shape"] = (widened if small else {}) | slowed or None
    return sized


def sized_training(
    config: TrainConfig,
    device: torch.device,
    target: TargetSpec,
    kind: type = Eagle3,
    supervised_tokens: int | None = None,
) -> TrainConfig:
    fastest = "bfloat16" if fast_bfloat16(device) else "float32"
    if fastest == "float32" and device.type == "cpu" and target.hidden_size >= TOY_WIDTH and product.available():
        fastest = "int16"
    sized = config.sized_for(device.type, fastest, target.hidden_size, kind is Eagle3 and config.fitted_start)
    return replace(sized, freeze_output=_freezes_output(config, kind, supervised_tokens))
