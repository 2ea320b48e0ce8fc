"""Choose the device and the precision that a model is loaded in."""

import torch
from transformers import PreTrainedConfig

from draftsmith.errors import UserError, first_line
from draftsmith.kernel import binding
from draftsmith.kernel.linear import cpu_has_bfloat16
from draftsmith.target.backends.llama_torch import FAMILY

#: The widest model that can spare the memory for the CPU kernel's copies of its weights.
KERNEL_WIDTH = 2048


def choose_device(name: str) -> torch.device:
    """The device that `target.device` names. `auto` is the accelerator, if there is one."""
    if name == "auto":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        name = accelerator.type if accelerator else "cpu"
    try:
        # Allocating proves that the device works, and turns `cuda` into `cuda:0`.
        return torch.empty(0, device=torch.device(name)).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"target.device={name} cannot be used here: {first_line(error)}. Try auto.") from error


def fast_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 instructions. Without them, bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return cpu_has_bfloat16()
    return True


def choose_dtype(name: str, device: torch.device, config: PreTrainedConfig) -> torch.dtype:
    """The dtype that `target.dtype` names. `auto` is the one that runs this model best on this device."""
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cpu":
        return torch.bfloat16 if fast_bfloat16(device) else torch.float16
    if not cpu_has_bfloat16():
        return torch.float32
    # The CPU kernel reads 16-bit weights in float32 too, and is exact. But it holds the model three times over.
    suits_kernel = config.model_type in FAMILY and config.hidden_size <= KERNEL_WIDTH
    if suits_kernel and binding.library():
        return torch.float32
    return torch.bfloat16
