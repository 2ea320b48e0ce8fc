"""Matrix products with frozen weights, laid out for the device at hand."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.kernel import binding
from draftsmith.kernel.binding import Storage, address

#: The most that the length (L2 norm) of one output's integer weights may be. csrc/integers.h explains the limit.
MAX_INTEGER_NORM = 64_000
#: The number of input rows that oneDNN is told to expect, which is that of a typical tree.
ONEDNN_ROWS = 16


def fuse(*linears: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of several projections of one input, as one."""
    first = linears[0]
    if len(linears) == 1:
        return first.weight.data, first.bias
    weight = torch.cat([linear.weight.data for linear in linears])
    if first.bias is None:
        return weight, None
    return weight, torch.cat([linear.bias.data for linear in linears])


class PanelLinear(nn.Module):
    """Products in the CPU kernel. They are exact in float32, unless `bits` asks for 16-bit or 8-bit integer weights.

    The weight is cut into panels of `2 * lanes` outputs. Each is stored input by input, in the order that the kernel
    reads it; `Matrix` in csrc/structures.h has the layouts. Without fast integers, `bits` rounds to bfloat16.
    """

    def __init__(self, kernel: ctypes.CDLL, weight: Tensor, bias: Tensor | None, bits: int | None = None) -> None:
        super().__init__()
        self.kernel = kernel
        self.out_features, self.in_features = weight.shape
        lanes = kernel.draftsmith_lanes()
        padding = -self.out_features % binding.panel_width(kernel)
        weight = F.pad(weight.detach().float(), (0, 0, 0, padding))
        self.bias = None if bias is None else F.pad(bias.detach().float(), (0, padding))
        self.scales = None

        panels = weight.view(-1, 2, lanes, self.in_features)  # [panels, low or high vector, lanes, inputs]
        if bits and self.in_features % 2 == 0 and kernel.draftsmith_fast_integers():
            storage = Storage.INT16 if bits == 16 else Storage.INT8
            integers, self.scales = _quantise(weight, bits)
            pairs = integers.view(-1, 2 * lanes, self.in_features // 2, 2)  # [panels, outputs, pairs of inputs, 2]
            self.panels = pairs.transpose(1, 2).contiguous()  # [panels, pairs of inputs, outputs, 2]
        elif bits or torch.equal(panels.bfloat16().float(), panels):
            storage = Storage.BFLOAT16
            self.panels = panels.bfloat16().permute(0, 3, 2, 1).contiguous()  # [panels, inputs, lanes, low or high]
        else:
            storage = Storage.FLOAT32
            self.panels = panels.permute(0, 3, 1, 2).contiguous()  # [panels, inputs, low or high, lanes]
        self.matrix = binding.Matrix(
            panels=address(self.panels),
            bias=address(self.bias),
            scales=address(self.scales),
            inputs=self.in_features,
            outputs=self.out_features + padding,
            storage=storage,
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32 or x.shape[-1] != self.in_features:
            raise TypeError(f"Expected float32 rows of {self.in_features}, got {x.dtype} {tuple(x.shape)}.")
        x = x.contiguous()
        matrix = self.matrix
        rows = x.numel() // self.in_features
        output = x.new_empty((*x.shape[:-1], matrix.outputs))
        threads = torch.get_num_threads()
        self.kernel.draftsmith_linear(ctypes.byref(matrix), x.data_ptr(), rows, output.data_ptr(), threads)
        if matrix.outputs == self.out_features:
            return output
        return output[..., : self.out_features]


def _quantise(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Symmetric quantisation for each output: integers `[outputs, inputs]`, and what one is worth, `[outputs]`."""
    largest_integer = 2 ** (bits - 1) - 1
    scale_for_sums = weight.norm(dim=1) / MAX_INTEGER_NORM
    scale_for_values = weight.abs().amax(1) / largest_integer
    scales = torch.maximum(scale_for_sums, scale_for_values).clamp_min(1e-30)  # A row may be all zeros.
    integers = (weight / scales[:, None]).round()
    return integers.to(torch.int16 if bits == 16 else torch.int8), scales


class FrozenLinear(nn.Module):
    """Products in torch, on weights prepacked for oneDNN where that is faster."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.in_features = weight.shape[1]
        self.packed = None
        if _onednn_packs(weight):
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, ONEDNN_ROWS)

    def forward(self, x: Tensor) -> Tensor:
        one_float32_row = x.dtype == torch.float32 and x.numel() == x.shape[-1]  # which is faster unpacked
        if self.packed is None or one_float32_row:
            return F.linear(x, self.weight, self.bias)
        # The last three arguments say that no activation is fused in.
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def cpu_has_bfloat16() -> bool:
    """Whether the processor has instructions for bfloat16 products, on x86 or on ARM."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _onednn_packs(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return cpu_has_bfloat16() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def kernel_for(weight: Tensor) -> ctypes.CDLL | None:
    """The CPU kernel, if there is one and it can stand in for products with this weight."""
    if weight.is_cpu and weight.dtype == torch.float32:
        return binding.library()
    return None


def fastest_linear(weight: Tensor, bias: Tensor | None, bits: int | None = None) -> nn.Module:
    """A frozen linear layer: in the CPU kernel where that can run it, else in torch, which ignores `bits`."""
    kernel = kernel_for(weight)
    return PanelLinear(kernel, weight, bias, bits) if kernel else FrozenLinear(weight, bias)
