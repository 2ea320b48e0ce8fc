"""How large a batch the device at hand can take."""

import torch

from draftsmith.decode.scheduler import Limits
from draftsmith.memory import free_memory
from draftsmith.target.cache import bytes_per_token
from draftsmith.target.target import Target

# A CPU is out of arithmetic at a few dozen rows, and a prompt's rows cost it as much as any.
CPU_LIMITS = Limits(sequences=32, prompt_rows=128)
ACCELERATOR_LIMITS = Limits(sequences=128)
# A cache grows by half, and holds its old blocks beside the new meanwhile: 2.5 times its size.
SHARE_OF_FREE_MEMORY = 1 / 3


def default_limits(target: Target) -> Limits:
    return CPU_LIMITS if target.device.type == "cpu" else ACCELERATOR_LIMITS


def tokens_that_fit(target: Target) -> int:
    """The tokens of KV cache that free memory allows, and at least one whole context."""
    free_bytes = free_memory(target.device)
    dtype = torch.float32 if target.device.type == "cpu" else target.dtype  # as in the CPU kernel
    tokens = int(free_bytes * SHARE_OF_FREE_MEMORY) // bytes_per_token(target.spec, dtype)
    return max(tokens, target.spec.context)
