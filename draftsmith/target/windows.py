"""Attention windows that our masks cannot follow. The self-check is too short to reach them."""

import inspect
import re

from transformers import PreTrainedConfig

from draftsmith.errors import UserError

WINDOW_SETTING = re.compile(r"(window|window_size|attention_chunk_size)$")


def own_window(config: PreTrainedConfig) -> str | None:
    """The setting of a window that the model applies itself, as GPT-Neo does: by cache row, where trees need depth."""
    for name, size in config.to_dict().items():
        is_window = WINDOW_SETTING.search(name) and type(size) is int and size > 0
        if is_window and name != "sliding_window" and _is_declared(config, name):
            return name
    return None


def check_stray_window(config: PreTrainedConfig, prompt: list[int]) -> None:
    """With a `sliding_window` that its architecture lacks, transformers windows a model's answer but not its prompt."""
    text = config.get_text_config(decoder=True)
    window = getattr(text, "sliding_window", None)
    if isinstance(window, int) and 0 < window < len(prompt) and not _is_declared(text, "sliding_window"):
        raise UserError(
            f"The prompt has {len(prompt):,} tokens, and the config has sliding_window={window}, which a "
            f"{text.model_type} model applies only in part. Remove that key from config.json, or shorten the prompt."
        )


def _is_declared(config: PreTrainedConfig, name: str) -> bool:
    """A config keeps any key of its file, whether its architecture knows it or not."""
    kind = type(config)
    return hasattr(kind, name) or name in inspect.signature(kind.__init__).parameters
