"""What heads need to know of a target, without its layers."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

#: The name of a model object that does not say where it came from.
UNNAMED = "the model"


@dataclass(frozen=True)
class TargetSpec:
    """A target's identity and shapes. Heads and stores record it."""

    name: str
    model_type: str
    hidden_size: int
    vocab_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    context: int
    rope_theta: float
    norm_eps: float
    fingerprint: str = ""
    #: The adapter that is merged in. `name` then ends with it.
    adapter: str | None = None

    @classmethod
    def from_config(cls, name: str, config: Any, fingerprint: str = "") -> "TargetSpec":
        text = config.get_text_config(decoder=True)

        def read(*keys: str, default: Any) -> Any:
            return next((value for key in keys if isinstance(value := getattr(text, key, None), int | float)), default)

        heads = read("num_attention_heads", default=max(1, text.hidden_size // 64))
        rope = getattr(text, "rope_parameters", None) or {}
        rope = rope.get("full_attention", rope)
        context = read("max_position_embeddings", "max_seq_len", default=2**20)
        if rope.get("rope_type") == "longrope":
            # Past this point the model changes the frequencies of all earlier positions, which no cache survives.
            context = rope.get("original_max_position_embeddings", context)
        return cls(
            name=name,
            model_type=text.model_type,
            hidden_size=text.hidden_size,
            vocab_size=text.vocab_size,
            num_layers=text.num_hidden_layers,
            num_heads=heads,
            num_kv_heads=read("num_key_value_heads", default=heads),
            head_dim=read("head_dim", default=text.hidden_size // heads),
            intermediate_size=read("intermediate_size", default=4 * text.hidden_size),
            context=context,
            rope_theta=float(rope.get("rope_theta", 10_000.0)),
            norm_eps=read("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", default=1e-5),
            fingerprint=fingerprint,
        )

    @property
    def model(self) -> str:
        """The hub id or folder of the model, without its adapter."""
        return self.name.removesuffix(f" + {self.adapter}") if self.adapter else self.name

    @property
    def default_taps(self) -> tuple[int, ...]:
        """Inputs of an early, a middle and the last layer. Engines cannot tap later than that."""
        return tuple(sorted({min(2, self.num_layers // 4), self.num_layers // 2, self.num_layers - 1}))

    @property
    def shape(self) -> str:
        return f"width {self.hidden_size}, {self.num_layers} layers, vocabulary {self.vocab_size}"


@dataclass
class SharedEmbeddings:
    """The target's input embedding and output matrix, both `[vocabulary, width]`, which heads borrow."""

    embedding: Tensor
    unembedding: Tensor


def fingerprint(model: Any) -> str:
    """A hash of samples of every matrix, the same at any precision that the model is loaded in."""
    signs = hashlib.sha256()
    for parameter in model.parameters():
        if parameter.ndim > 1 and not parameter.is_meta:
            sample = parameter.detach().flatten()[:: max(1, parameter.numel() // 1024)].float()
            # Float16 cannot hold the smallest bfloat16 values, so those are left out.
            rounded = sample.bfloat16().float()
            signs.update(torch.where(rounded.abs() < 1e-3, 0, rounded).cpu().numpy().tobytes())
    return signs.hexdigest()[:16]
