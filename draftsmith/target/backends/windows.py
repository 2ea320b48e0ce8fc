"""Attention windows: which layers have one, those that our masks cannot follow, and narrowing them for a check."""

import contextlib
import inspect
import re
from collections.abc import Iterator

from transformers import PreTrainedConfig, PreTrainedModel

from draftsmith.errors import UserError
from draftsmith.target.backends.base import Backend

WINDOW_SETTING = re.compile(r"(window|window_size|attention_chunk_size)$")
#: transformers reads these whenever it makes a mask or a cache, so they can be changed on a loaded model.
LIVE_SETTINGS = ("sliding_window", "attention_chunk_size")
#: The self-check's prompt is longer than this.
NARROW_WINDOW = 5


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's sliding window, or None for full attention."""
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return [window] * config.num_hidden_layers
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]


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


@contextlib.contextmanager
def narrowed(model: PreTrainedModel, backend: Backend | None = None) -> Iterator[None]:
    """Meanwhile, the model's windows are `NARROW_WINDOW` long. So a few tokens reach past what may be thousands."""
    config = model.config.get_text_config(decoder=True)
    with contextlib.ExitStack() as undo:

        def change(holder: object, name: str, value: object) -> None:
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)

        for name in LIVE_SETTINGS:
            size = getattr(config, name, None)
            if _is_declared(config, name) and isinstance(size, int) and size > NARROW_WINDOW:
                for holder in (config, *model.modules()):  # Attention modules keep copies of the config's value.
                    if getattr(holder, name, None) == size:
                        change(holder, name, NARROW_WINDOW)
                if backend:
                    change(backend, "windows", [window and min(window, NARROW_WINDOW) for window in backend.windows])
        yield
