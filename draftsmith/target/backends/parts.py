"""A transformers model of one of `FAMILIES`, taken apart for the native runtimes in torch and in the CPU kernel."""

import re

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from draftsmith.kernel.stack import LayerParts
from draftsmith.target.backends.families import FAMILIES
from draftsmith.target.backends.fused import is_plain
from draftsmith.target.backends.windows import layer_windows
from draftsmith.target.spec import is_quantised

#: The operator for each of transformers' activations.
GATES = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu"}
#: These kinds of RoPE change their frequencies with the length of the text.
LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}
PROJECTION = re.compile(r"(_proj|in_proj_[a-z]+)$")


def why_not_native(model: PreTrainedModel) -> str | None:
    """Why no native runtime can run this model, or None if one can."""
    config = model.config.get_text_config(decoder=True)
    if config.model_type not in FAMILIES:
        return f"there is no native one for {config.model_type}"
    rope = config.rope_parameters
    rope_types = {part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)}
    if not gate_of(config) or rope_types & LENGTH_DEPENDENT_ROPE:
        return "its activation or rotary scaling is unusual"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is spread over several devices"
    if not has_plain_projections(model) and not is_quantised(model):
        return "its projections are wrapped"
    return None


def has_plain_projections(model: PreTrainedModel) -> bool:
    return all(is_plain(module) for name, module in model.get_decoder().named_modules() if PROJECTION.search(name))


def gate_of(config: PreTrainedConfig) -> str:
    """Its entry of `GATES`. Empty if it has none."""
    return GATES.get(getattr(config, "hidden_activation", None) or config.hidden_act, "")


def layer_parts(model: PreTrainedModel) -> list[LayerParts]:
    config = model.config.get_text_config(decoder=True)
    rope_types = Rotary(model).layer_types
    layers = []
    for index, (layer, window) in enumerate(zip(model.get_decoder().layers, layer_windows(config), strict=True)):
        mixer = getattr(layer, "linear_attn", None) or layer.self_attn
        parts = LayerParts(mixer, layer.mlp, layer.input_layernorm, layer.post_attention_layernorm, window=window)
        if FAMILIES[config.model_type].sandwich_norms:
            parts.mlp_norm = layer.pre_feedforward_layernorm
            parts.output_norms = (layer.post_attention_layernorm, layer.post_feedforward_layernorm)
        if rope_types:
            parts.rope_table = rope_types.index(config.layer_types[index])
        layers.append(parts)
    return layers


class Rotary:
    """The model's own rotary embedding."""

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config(decoder=True)
        self.module: nn.Module = model.get_decoder().rotary_emb
        #: The types of layer that have a table of their own, in the order of the tables.
        self.layer_types = sorted(set(config.layer_types)) if FAMILIES[config.model_type].rope_by_layer_type else []

    def tables(self, positions: Tensor, like: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each `rope_table`, cosines and sines `[1, rows, size]`, with the dtype and the device of `like`."""
        if positions.ndim == 2:
            ids = positions.T[:, None]  # [3, 1, rows]
        else:  # With M-RoPE, a text's position is the same on all three axes.
            ids = positions.expand(3, 1, -1) if hasattr(self.module, "mrope_section") else positions[None]
        return [self.module(like, ids, layer_type) for layer_type in self.layer_types] or [self.module(like, ids)]
