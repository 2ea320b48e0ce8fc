"""Train draft heads and decode with them: faster generation, the same output."""

import importlib
from typing import TYPE_CHECKING, Any

from draftsmith.errors import UserError

if TYPE_CHECKING:
    from draftsmith.decode.decoder import Decoder, load
    from draftsmith.decode.loop import Generation
    from draftsmith.heads.base import Head

__version__ = "0.1.0"
__all__ = ["Decoder", "Generation", "Head", "UserError", "load"]

# Imported on first use, so that `--help` and mistyped keys do not wait for torch.
_HOMES = {"Decoder": "decode.decoder", "load": "decode.decoder", "Generation": "decode.loop", "Head": "heads.base"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'draftsmith' has no attribute {name!r}")
    return getattr(importlib.import_module(f"draftsmith.{_HOMES[name]}"), name)
