"""Llama-style layers packed for the CPU kernel, which runs them all in one call."""

import array
import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from draftsmith.kernel import binding
from draftsmith.kernel.linear import PanelLinear
from draftsmith.kernel.packing import Packed, pack
from draftsmith.kernel.quantise import Weight, join, map_rows

#: Gives the cosines and sines of RoPE, each `[positions, head size]`, for a vector of positions.
Rotary = Callable[[Tensor], tuple[Tensor, Tensor]]
#: A layer's packed matrices, each with the part of the layer and the projections that it joins.
MATRICES = {
    "qkv": ("attention", ("q_proj", "k_proj", "v_proj")),
    "out": ("attention", ("o_proj",)),
    "gate_up": ("mlp", ("gate_proj", "up_proj")),
    "down": ("mlp", ("down_proj",)),
}


@dataclass
class LayerParts:
    """The modules of one pre-norm decoder layer. The norms are RMSNorms."""

    attention: nn.Module
    """Has `q_proj`, `k_proj`, `v_proj` and `o_proj`, and may have a `q_norm` and a `k_norm` over each head."""
    mlp: nn.Module
    """A SwiGLU, with `gate_proj`, `up_proj` and `down_proj`."""
    attention_norm: nn.Module
    """Norms the state before attention."""
    mlp_norm: nn.Module
    """Norms the state before the MLP."""
    side_norm: nn.Module | None = None
    """Norms a second input, if there is one. Attention then reads `[side, state]`, which is twice as wide."""
    window: int | None = None
    """The sliding window, in positions."""


class Sizes(NamedTuple):
    """The sizes that all layers of a stack share, and the epsilon of their norms."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    epsilon: float

    def fit(self, kernel: ctypes.CDLL) -> bool:
        """Whether the kernel can run these sizes. Its loops take whole panels, with no remainder."""
        panel = binding.panel_width(kernel)
        return all(size % panel == 0 for size in (self.width, self.head_dim, self.mlp_width))


def integers(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    """The values as a C array of `int64_t`."""
    # `array` converts a long list several times faster than ctypes does.
    return (ctypes.c_int64 * len(values)).from_buffer(array.array("q", values))


def pack_matrices(
    kernel: ctypes.CDLL, layer: LayerParts, bits: int | None, read: Callable[[nn.Linear], Weight] | None = None
) -> dict[str, Packed]:
    """A layer's `MATRICES`. `read` gives the weight of a projection that does not hold its own."""

    def interleave(gate_up: Tensor) -> Tensor:
        """Make each panel a vector of gate outputs and their up outputs, so that SwiGLU is applied in registers."""
        halves = gate_up.unflatten(0, (2, -1, kernel.draftsmith_lanes()))  # [gate or up, panels, lanes, ...]
        return halves.transpose(0, 1).reshape(gate_up.shape)  # [panels * 2 * lanes, ...]

    packed = {}
    for name, (part, projections) in MATRICES.items():
        linears = [getattr(getattr(layer, part), projection) for projection in projections]
        weight = join([read(linear) if read else linear.weight.data for linear in linears])
        bias = None if linears[0].bias is None else torch.cat([linear.bias.data for linear in linears])
        if name == "gate_up":
            weight = map_rows(weight, interleave)
            bias = None if bias is None else interleave(bias)
        packed[name] = pack(kernel, weight, bias, bits)
    return packed


class KernelStack:
    """A copy of some layers and their final norm in the kernel's layout.

    `bits` is as for `pack`. With `matrices`, which `pack_matrices` made for each layer, only the norms are read.
    """

    def __init__(
        self,
        kernel: ctypes.CDLL,
        layers: list[LayerParts],
        final_norm: nn.Module,
        sizes: Sizes,
        bits: int | None,
        matrices: list[dict[str, Packed]] | None = None,
    ) -> None:
        self.kernel = kernel
        self.sizes = sizes
        matrices = matrices or [pack_matrices(kernel, layer, bits) for layer in layers]
        # The kernel holds raw pointers into these, so they must live as long as the stack.
        self.owned: list[PanelLinear | Tensor] = []
        self._layers = (binding.Layer * len(layers))(*map(self._describe_layer, layers, matrices))
        self.model = binding.Model(
            layers=ctypes.addressof(self._layers),
            final_norm=self._pack_norm(final_norm),
            layer_count=len(layers),
            width=sizes.width,
            heads=sizes.heads,
            kv_heads=sizes.kv_heads,
            head_dim=sizes.head_dim,
            epsilon=sizes.epsilon,
        )

    def _describe_layer(self, layer: LayerParts, matrices: dict[str, Packed]) -> binding.Layer:
        attention = layer.attention
        linears = {name: PanelLinear(self.kernel, packed) for name, packed in matrices.items()}
        self.owned += linears.values()
        return binding.Layer(
            **{name: linear.matrix for name, linear in linears.items()},
            attention_norm=self._pack_norm(layer.attention_norm),
            mlp_norm=self._pack_norm(layer.mlp_norm),
            query_norm=self._pack_norm(getattr(attention, "q_norm", None)),
            key_norm=self._pack_norm(getattr(attention, "k_norm", None)),
            side_norm=self._pack_norm(layer.side_norm),
            window=layer.window or 0,
        )

    @property
    def storages(self) -> set[binding.Storage]:
        """The number formats of its matrices."""
        return {binding.Storage(part.matrix.storage) for part in self.owned if isinstance(part, PanelLinear)}

    def _pack_norm(self, norm: nn.Module | None) -> int | None:
        """The address of a norm's weight. None and `nn.Identity` give a null pointer."""
        weight = getattr(norm, "weight", None)
        if weight is None:
            return None
        weight = weight.detach().to(torch.float32, copy=True)
        self.owned.append(weight)
        return weight.data_ptr()
