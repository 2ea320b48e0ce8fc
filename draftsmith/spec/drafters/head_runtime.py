"""A head's weights, prepared for drafting."""

import torch
from torch import nn

from draftsmith.heads.base import Head, KernelLayers, TargetOutput, copy_head, readouts_of
from draftsmith.kernel.linear import fastest_linear, kernel_for
from draftsmith.kernel.stack import KernelStack
from draftsmith.ops.attention import PagedAttention
from draftsmith.spec.drafters.head import HeadDrafter
from draftsmith.spec.drafters.head_cpu import KernelHead
from draftsmith.spec.drafters.head_torch import TorchHead
from draftsmith.target.spec import SharedEmbeddings

DRAFT_WEIGHT_BITS = 8


class HeadRuntime:
    """A copy on the target's device, with 8-bit weights on a CPU. Rounding can change drafts, never the output."""

    def __init__(self, source: Head, frozen: SharedEmbeddings, exact: bool = False) -> None:
        """`exact` leaves the weights unrounded, for comparisons with training and with other engines."""
        device = frozen.embedding.device
        dtype = torch.float32 if device.type == "cpu" else frozen.embedding.dtype
        source.attach(frozen)
        self.head = copy_head(source).to(device, dtype).eval().requires_grad_(False)
        self.head.dtype = dtype

        bits = None if exact else DRAFT_WEIGHT_BITS
        self.kernel_layers = self.head.kernel_layers()
        self.stack = _pack(self.kernel_layers, bits) if self.kernel_layers else None
        self._replace_linears(bits)
        if self.stack:
            embedding = self.head.embedding_table
            self._embedding = (embedding if embedding.dtype == torch.float32 else embedding.bfloat16()).contiguous()

    def drafter(self, attention: type[PagedAttention] = PagedAttention) -> HeadDrafter:
        """A new drafter, for one engine. Outside the CPU kernel, it computes with `attention`."""
        if self.kernel_layers and self.stack:
            return KernelHead(self.head, self.kernel_layers, self.stack, self._embedding)
        return TorchHead(self.head, attention)

    def modules(self) -> list[nn.Module]:
        """All that holds its weights."""
        packed = self.stack.owned if self.stack else []
        return [self.head, *(part for part in packed if isinstance(part, nn.Module))]

    def _replace_linears(self, bits: int | None) -> None:
        """Drop the linear layers that the kernel has its own copy of, and give the others their fastest form."""
        head = self.head
        in_kernel: set[nn.Module] = set()
        if self.kernel_layers and self.stack:
            for layer in self.kernel_layers.layers:
                in_kernel.update(layer.attention.modules(), layer.mlp.modules())
        readouts = readouts_of(head)

        for name, module in list(head.named_modules()):
            if type(module) is nn.Linear and module in in_kernel:
                head.set_submodule(name, nn.Identity())
            elif type(module) is nn.Linear or (type(module) is TargetOutput and module in readouts):
                head.set_submodule(name, fastest_linear(module.weight.to(head.dtype), module.bias, bits))


def _pack(layers: KernelLayers, bits: int | None) -> KernelStack | None:
    """None where there is no kernel for the device, or it cannot take these sizes."""
    kernel = kernel_for(next(layers.layers[0].attention.parameters()))
    if kernel is None or not layers.sizes.fit(kernel):
        return None
    return KernelStack(kernel, layers.layers, layers.norm, layers.sizes, bits)
