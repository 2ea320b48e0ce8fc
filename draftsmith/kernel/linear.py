"""Matrix products with frozen weights, laid out for the device at hand."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.kernel import binding
from draftsmith.kernel.binding import Storage


def _integer_panels(weight: Tensor, lanes: int, bits: int) -> tuple[Tensor, Tensor]:
    """Pairs of inputs for a panel's outputs side by side, and what a unit is worth for each output."""
    # integers.h explains the limit on a row's length.
    units = torch.maximum(weight.norm(dim=1) / 64_000, weight.abs().amax(1) / (2 ** (bits - 1) - 1)).clamp_min(1e-30)
    integers = (weight / units[:, None]).round().to(torch.int16 if bits == 16 else torch.int8)
    return integers.view(-1, 2 * lanes, weight.shape[1] // 2, 2).transpose(1, 2).contiguous(), units


class PanelLinear(nn.Module):
    """Products in the CPU kernel. They are exact in float32, unless `bits` asks for 16-bit or 8-bit integer weights."""

    def __init__(self, kernel: ctypes.CDLL, weight: Tensor, bias: Tensor | None, bits: int | None = None) -> None:
        super().__init__()
        self.kernel, lanes = kernel, kernel.draftsmith_lanes()
        self.outputs, inputs = weight.shape
        self.in_features, self.units = inputs, None
        padding = -self.outputs % (2 * lanes)
        weight = F.pad(weight.detach().float(), (0, 0, 0, padding))
        panels = weight.view(-1, 2, lanes, inputs)
        if bits and inputs % 2 == 0 and kernel.draftsmith_fast_integers():
            self.panels, self.units = _integer_panels(weight, lanes, bits)
            storage = Storage.INT16 if bits == 16 else Storage.INT8
        elif bits or torch.equal(panels.bfloat16().float(), panels):
            self.panels, storage = panels.bfloat16().permute(0, 3, 2, 1).contiguous(), Storage.BFLOAT16
        else:
            self.panels, storage = panels.permute(0, 3, 1, 2).contiguous(), Storage.FLOAT32
        self.bias = None if bias is None else F.pad(bias.detach().float(), (0, padding))
        pointers = map(address, [self.panels, self.bias, self.units])
        self.matrix = binding.Matrix(*pointers, inputs, self.outputs + padding, storage)

    def forward(self, x: Tensor) -> Tensor:
        matrix, x = self.matrix, x.contiguous()
        if x.dtype != torch.float32 or x.shape[-1] != matrix.inputs:
            raise TypeError(f"Expected float32 rows of {matrix.inputs}, got {x.dtype} {tuple(x.shape)}.")
        output = x.new_empty((*x.shape[:-1], matrix.outputs))
        rows, threads = x.numel() // matrix.inputs, torch.get_num_threads()
        self.kernel.draftsmith_linear(ctypes.byref(matrix), x.data_ptr(), rows, output.data_ptr(), threads)
        return output if matrix.outputs == self.outputs else output[..., : self.outputs]


class FrozenLinear(nn.Module):
    """Products in torch, on weights prepacked for oneDNN where that is faster."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.in_features = weight.shape[1]
        packs = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and _onednn_has_bfloat16())
        self.packed = None
        if weight.device.type == "cpu" and packs and torch.backends.mkldnn.is_available():
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, 16)

    def forward(self, x: Tensor) -> Tensor:
        # One float32 row is faster unpacked.
        single = x.dtype == torch.float32 and x.numel() == x.shape[-1]
        if self.packed is None or single:
            return F.linear(x, self.weight, self.bias)
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def cpu_has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _onednn_has_bfloat16() -> bool:
    return cpu_has_bfloat16() and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def kernel_for(weight: Tensor) -> ctypes.CDLL | None:
    return binding.library() if weight.device.type == "cpu" and weight.dtype == torch.float32 else None


def fastest_linear(weight: Tensor, bias: Tensor | None, bits: int | None = None) -> nn.Module:
    kernel = kernel_for(weight)
    return PanelLinear(kernel, weight, bias, bits) if kernel else FrozenLinear(weight, bias)
