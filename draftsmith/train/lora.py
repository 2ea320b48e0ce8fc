"""LoRA (Hu et al., 2021) on a head's hidden matrices."""

from torch import nn

from draftsmith.heads.base import Head, readouts_of

ADAPTER_SCALE = 2  # alpha / rank, the factor on an adapter's output


def add_lora(head: Head, rank: int) -> None:
    """Freeze the head and add adapters. Its output matrix stays as it is."""
    from peft import LoraConfig, inject_adapter_in_model  # It is slow to import, and few runs need it.

    readouts = readouts_of(head)
    names = [name for name, module in head.named_modules() if isinstance(module, nn.Linear) and module not in readouts]
    config = LoraConfig(r=rank, lora_alpha=ADAPTER_SCALE * rank, target_modules=names)
    inject_adapter_in_model(config, head)


def merge_lora(head: Head) -> None:
    """Add any adapters into their matrices, which leaves a plain head with its original tensor names."""
    for name, module in list(head.named_modules()):
        # peft wraps each adapted layer, and keeps the original as base_layer.
        if hasattr(module, "base_layer"):
            module.merge()
            head.set_submodule(name, module.get_submodule("base_layer"))
