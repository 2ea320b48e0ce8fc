"""Matrix products with frozen weights, laid out for the device at hand."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.target.native import binding


class PanelLinear(nn.Module):
    """Float32 products in the CPU kernel. Weights that bfloat16 holds exactly are stored in it."""

    def __init__(self, kernel: ctypes.CDLL, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.kernel, lanes = kernel, kernel.draftsmith_lanes()
        self.outputs, inputs = weight.shape
        self.in_features = inputs
        padding = -self.outputs % (2 * lanes)
        panels = F.pad(weight.detach(), (0, 0, 0, padding)).view(-1, 2, lanes, inputs)
        narrow = torch.equal(panels.bfloat16().float(), panels.float())
        self.panels = (panels.bfloat16().permute(0, 3, 2, 1) if narrow else panels.permute(0, 3, 1, 2)).contiguous()
        self.bias = None if bias is None else F.pad(bias.detach().float(), (0, padding))
        self.matrix = binding.Matrix(self.panels.data_ptr(), address(self.bias), inputs, self.outputs + padding, narrow)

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
        # One float32 row is faster unpacked, and the compiler chooses its own layout.
        single = x.dtype == torch.float32 and x.numel() == x.shape[-1]
        if torch.compiler.is_compiling() or self.packed is None or single:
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


def fastest_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    kernel = kernel_for(weight)
    return PanelLinear(kernel, weight, bias) if kernel else FrozenLinear(weight, bias)
