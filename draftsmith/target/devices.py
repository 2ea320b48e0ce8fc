"""Choose the device and the precision that a model is loaded in."""

import torch
from transformers import PreTrainedConfig

from draftsmith.errors import explained
from draftsmith.kernel import binding
from draftsmith.kernel.linear import cpu_has_bfloat16
from draftsmith.target.backends.families import KERNEL_FAMILIES, LLAMA_FAMILY
from draftsmith.target.backends.native_cpu import sizes_of
from draftsmith.target.spec import comes_quantised

#: A wider model is too large for transformers to hold in float32, where bfloat16 is fast.
WIDEST_IN_FLOAT32 = 2048


def choose_device(name: str) -> torch.device:
    """The device that `target.device` names. `auto` is the accelerator, if there is one."""
    if name == "auto":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        name = accelerator.type if accelerator else "cpu"
    with explained(f"target.device={name} cannot be used here", "Try auto."):
        # Allocating proves that the device works, and turns `cuda` into `cuda:0`.
        return torch.empty(0, device=torch.device(name)).device


def fast_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 instructions. Without them, bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu" or cpu_has_bfloat16()


def kernel_runs(config: PreTrainedConfig) -> bool:
    """Whether there is a CPU kernel, and it runs a model of this family and these sizes."""
    if config.get_text_config(decoder=True).model_type not in KERNEL_FAMILIES or comes_quantised(config):
        return False
    kernel = binding.library()
    return kernel is not None and sizes_of(config).fit(kernel)


def choose_dtype(name: str, device: torch.device, config: PreTrainedConfig, whole: bool = False) -> torch.dtype:
    """The dtype that `target.dtype` names. `auto` is the one that runs this model best on this device.

    `whole` says that transformers must hold all of the model even where the CPU kernel can run it.
    """
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cpu":
        return torch.bfloat16 if fast_bfloat16(device) else torch.float16
    if not cpu_has_bfloat16():
        return torch.float32
    # The CPU kernel is exact in float32, and keeps a Llama's 16-bit weights in 16 bits all the same.
    if config.model_type not in LLAMA_FAMILY or not kernel_runs(config):
        return torch.bfloat16
    return torch.bfloat16 if whole and config.hidden_size > WIDEST_IN_FLOAT32 else torch.float32
