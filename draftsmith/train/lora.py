"""LoRA on a head's hidden matrices."""

from torch import nn

from draftsmith.heads.base import Head, readouts_of


def add_lora(head: Head, rank: int) -> None:
    """Freeze the head and add adapters. Its output matrix stays as it is."""
    from peft import LoraConfig, inject_adapter_in_model

    readouts = readouts_of(head)
    names = [name for name, module in head.named_modules() if isinstance(module, nn.Linear) and module not in readouts]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names), head)


def merge_lora(head: Head) -> None:
    for name, module in list(head.named_modules()):
        if hasattr(module, "base_layer"):
            module.merge()
            head.set_submodule(name, module.get_submodule("base_layer"))
