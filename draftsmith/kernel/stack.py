"""Decoder layers packed for the CPU kernel, which runs them all in one call."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from draftsmith.kernel import binding
from draftsmith.kernel.linear import PanelLinear
from draftsmith.kernel.packing import Packed, pack
from draftsmith.kernel.quantise import Weight, join, map_rows

#: Gives the cosines and sines of RoPE for a vector of positions. Each is `[positions, rotated size]`, or a stack of
#: such tables.
Rotary = Callable[[Tensor], tuple[Tensor, Tensor]]
#: A layer's packed matrices, each with the part of the layer and the projections that it joins.
MATRICES = {
    "qkv": ("attention", ("q_proj", "k_proj", "v_proj")),
    "out": ("attention", ("o_proj",)),
    "gate_up": ("mlp", ("gate_proj", "up_proj")),
    "down": ("mlp", ("down_proj",)),
}
DELTA_NET_MATRICES = MATRICES | {
    "qkv": ("attention", ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")),
    "out": ("attention", ("out_proj",)),
}


@dataclass
class LayerParts:
    """The modules of one pre-norm decoder layer. The norms are RMSNorms."""

    attention: nn.Module
    """Has `q_proj`, `k_proj`, `v_proj` and `o_proj`, and may have a `q_norm` and a `k_norm` over each head.
    Or it is Qwen3.5's Gated DeltaNet."""
    mlp: nn.Module
    """A gated MLP, with `gate_proj`, `up_proj` and `down_proj`."""
    attention_norm: nn.Module
    """Norms the state before attention."""
    mlp_norm: nn.Module
    """Norms the state before the MLP."""
    side_norm: nn.Module | None = None
    """Norms a second input, if there is one. Attention then reads `[side, state]`, which is twice as wide."""
    window: int | None = None
    """The sliding window, in positions."""
    output_norms: tuple[nn.Module, nn.Module] | None = None
    """Norm what attention and the MLP add to the state."""
    rope_table: int = 0
    """Which of the stack's rotary tables it reads."""

    @property
    def is_recurrent(self) -> bool:
        return hasattr(self.attention, "conv1d")


class Sizes(NamedTuple):
    """What all layers of a stack share. The defaults are Llama's, and csrc/structures.h explains the fields."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    epsilon: float
    rotary_dim: int | None = None
    score_divisor: float | None = None
    score_cap: float | None = None
    gated_attention: bool = False
    gelu: bool = False
    #: Whether norms scale by 1 + weight.
    offset_norms: bool = False
    state: binding.StateShape | None = None

    def fit(self, kernel: ctypes.CDLL) -> bool:
        """Whether the kernel can run these sizes. Its loops take whole panels, with no remainder."""
        panel = binding.panel_width(kernel)
        state_sizes = (self.state.key_size, self.state.value_size) if self.state else ()
        return all(size % panel == 0 for size in (self.width, self.head_dim, self.mlp_width, *state_sizes))


def pack_matrices(
    kernel: ctypes.CDLL,
    layer: LayerParts,
    bits: int | None,
    read: Callable[[nn.Linear], Weight] | None = None,
    gated_attention: bool = False,
) -> dict[str, Packed]:
    """A layer's `MATRICES`. `read` gives the weight of a projection that does not hold its own."""

    def interleave(gate_up: Tensor) -> Tensor:
        """Make each panel a vector of gate outputs and their up outputs, so that SwiGLU is applied in registers."""
        halves = gate_up.unflatten(0, (2, -1, kernel.draftsmith_lanes()))  # [gate or up, panels, lanes, ...]
        return halves.transpose(0, 1).reshape(gate_up.shape)  # [panels * 2 * lanes, ...]

    def gates_last(qkv: Tensor) -> Tensor:
        """Qwen3.5 has each head's gate after its query."""
        attention: Any = layer.attention
        queries_gates, keys_values = qkv.tensor_split([attention.q_proj.out_features])
        queries, gates = queries_gates.unflatten(0, (-1, 2, attention.head_dim)).unbind(1)  # each [heads, size, ...]
        return torch.cat([queries.flatten(0, 1), keys_values, gates.flatten(0, 1)])

    reorderings: dict[str, Callable[[Tensor], Tensor]] = {"gate_up": interleave}
    if gated_attention and not layer.is_recurrent:
        reorderings["qkv"] = gates_last
    packed = {}
    for name, (part, projections) in (DELTA_NET_MATRICES if layer.is_recurrent else MATRICES).items():
        linears = [getattr(getattr(layer, part), projection) for projection in projections]
        weight = join([read(linear) if read else linear.weight.data for linear in linears])
        bias = None if linears[0].bias is None else torch.cat([linear.bias.data for linear in linears])
        if reorder := reorderings.get(name):
            weight = map_rows(weight, reorder)
            bias = None if bias is None else reorder(bias)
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
        matrices = matrices or [pack_matrices(kernel, layer, bits, None, sizes.gated_attention) for layer in layers]
        # The kernel holds raw pointers into these, so they must live as long as the stack.
        self.owned: list[PanelLinear | Tensor] = []
        self.layers = (binding.Layer * len(layers))(*map(self._describe_layer, layers, matrices))
        kinds = [layer.is_recurrent for layer in layers]
        for index, described in enumerate(self.layers):
            described.place = kinds[:index].count(kinds[index])
        self.attention_layers = kinds.count(False)
        self.model = binding.Model(
            layers=ctypes.addressof(self.layers),
            final_norm=self._pack_norm(final_norm),
            layer_count=len(layers),
            width=sizes.width,
            heads=sizes.heads,
            kv_heads=sizes.kv_heads,
            head_dim=sizes.head_dim,
            epsilon=sizes.epsilon,
            rotary_dim=sizes.rotary_dim or sizes.head_dim,
            score_divisor=sizes.score_divisor or sizes.head_dim,
            score_cap=sizes.score_cap or 0,
            gated_attention=sizes.gated_attention,
            gelu=sizes.gelu,
            # Beside 8-bit activations its rounding is small, and a batch reads more of the cache than of the weights.
            half_cache=bool(self.storages & {binding.Storage.GROUPED8, binding.Storage.GROUPED4}),
            state=sizes.state or binding.StateShape(),
        )

    def _describe_layer(self, layer: LayerParts, matrices: dict[str, Packed]) -> binding.Layer:
        attention = layer.attention
        linears = {name: PanelLinear(self.kernel, packed) for name, packed in matrices.items()}
        self.owned += linears.values()
        attention_output_norm, mlp_output_norm = layer.output_norms or (None, None)
        return binding.Layer(
            **{name: linear.matrix for name, linear in linears.items()},
            attention_norm=self._pack_norm(layer.attention_norm),
            mlp_norm=self._pack_norm(layer.mlp_norm),
            query_norm=self._pack_norm(getattr(attention, "q_norm", None)),
            key_norm=self._pack_norm(getattr(attention, "k_norm", None)),
            side_norm=self._pack_norm(layer.side_norm),
            attention_output_norm=self._pack_norm(attention_output_norm),
            mlp_output_norm=self._pack_norm(mlp_output_norm),
            delta_net=self._describe_delta_net(attention) if layer.is_recurrent else binding.DeltaNet(),
            window=layer.window or 0,
            rope_table=layer.rope_table,
        )

    def _describe_delta_net(self, module: Any) -> binding.DeltaNet:
        return binding.DeltaNet(
            convolution=self._own(module.conv1d.weight[:, 0].T),  # [taps, channels]
            decay_rates=self._own(-module.A_log.float().exp()),
            decay_biases=self._own(module.dt_bias),
            norm=self._own(module.norm.weight),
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
        return self._own(1 + weight.float() if self.sizes.offset_norms else weight)

    def _own(self, values: Tensor) -> int:
        """The address of a copy in float32."""
        copy = values.detach().to(torch.float32, copy=True).contiguous()
        self.owned.append(copy)
        return copy.data_ptr()
