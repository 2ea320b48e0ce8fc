"""A head prepared for drafting."""

import torch
from torch import nn

from draftsmith.decode.drafters.head import HeadDrafter
from draftsmith.decode.drafters.head_beam import BeamDrafter
from draftsmith.decode.drafters.head_cpu import KernelDrafter, pack_layers
from draftsmith.heads.base import Head, TargetOutput, copy_head, readouts_of
from draftsmith.kernel.linear import fastest_linear
from draftsmith.target.spec import SharedEmbeddings


class HeadRuntime:
    """A copy on the target's device, with 8-bit weights on a CPU. Rounding can change drafts, never the output."""

    def __init__(self, source: Head, frozen: SharedEmbeddings, exact: bool = False) -> None:
        device = frozen.embedding.device
        dtype = torch.float32 if device.type == "cpu" else frozen.embedding.dtype
        source.attach(frozen)
        self.head = head = copy_head(source).to(device, dtype).eval().requires_grad_(False)
        head.dtype = dtype
        readouts, bits = readouts_of(head), None if exact else 8
        self.stack = pack_layers(head, bits)
        for name, module in list(head.named_modules()):
            if self.stack and name.startswith("layers.") and type(module) is nn.Linear:
                head.set_submodule(name, nn.Identity())
            elif type(module) is nn.Linear or (type(module) is TargetOutput and module in readouts):
                head.set_submodule(name, fastest_linear(module.weight.to(dtype), module.bias, bits))

    def drafter(self) -> HeadDrafter:
        if self.stack:
            return KernelDrafter(self.head, self.stack)
        return HeadDrafter(self.head) if self.head.vocabulary.is_cpu else BeamDrafter(self.head)

    def modules(self) -> list[nn.Module]:
        """All that holds its weights."""
        return [self.head, *(part for part in (self.stack.owned if self.stack else []) if isinstance(part, nn.Module))]
