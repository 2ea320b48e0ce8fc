"""EAGLE-3: fused features, a layer that feeds on its own output, and a reduced vocabulary."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from draftsmith.errors import require_at_least
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import Context
from draftsmith.heads.copying import SLOW_ROPE_THETA, attend_to_own_token, attend_to_what_followed
from draftsmith.heads.forecast import forecast_final_state
from draftsmith.heads.layers import (
    DecoderLayer,
    Rotary,
    Shape,
    modest_gain,
    remember_through,
    step_through,
    typical_size,
)
from draftsmith.target.spec import TargetSpec

TOKENS_TO_TRAIN_OUTPUT = 3_000_000


class FirstLayer(DecoderLayer):
    """Attention reads the token beside the state."""

    def __init__(self, shape: Shape, norm_before_residual: bool) -> None:
        super().__init__(shape, 0, inputs=2)
        self.hidden_norm, self.norm_before_residual = shape.norm(), norm_before_residual

    def split(self, state: Tensor, embedding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(state)
        return torch.cat(
            [self.input_layernorm(embedding), normed], dim=-1
        ), normed if self.norm_before_residual else state


class Eagle3(Head):
    """The defaults are the variant that vLLM, SGLang and llama.cpp all run alike."""

    default_settings: ClassVar[dict[str, Any]] = {"head.vocab_size": "auto", "head.shape": "auto"}
    fitted_lr_factor = 0.5
    input_scale: Tensor

    def __init__(
        self,
        target: TargetSpec,
        taps: list[int] | None = None,
        depth: int = 8,
        steps: int = 3,
        vocab_size: int | None = None,
        num_layers: int = 1,
        norm_before_residual: bool = False,
        norm_before_fc: bool = False,
        fc_norm: bool = False,
        norm_output: bool = False,
        shape: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(target, taps or target.default_taps, depth, vocab_size)
        require_at_least(1, {"head.steps": steps, "head.num_layers": num_layers})
        self.trained_depth, self.norm_output = steps, norm_output
        self.shape = sizes = Shape.like(target, shape)
        self.rotary, fused = Rotary(sizes, target.context), len(self.taps) * target.hidden_size
        self.input_norm = sizes.norm(len(self.taps)) if norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(sizes.norm() for _ in self.taps if fc_norm)
        self.fc = nn.Linear(fused, target.hidden_size, bias=False)
        later = [DecoderLayer(sizes, index) for index in range(1, num_layers)]
        self.layers = nn.ModuleList([FirstLayer(sizes, norm_before_residual), *later])
        self.norm, self.lm_head = sizes.norm(), self.new_output()
        self.register_buffer("input_scale", torch.ones(fused))

    @classmethod
    def freezes_output(cls, supervised_tokens: int | None) -> bool:
        return supervised_tokens is not None and supervised_tokens < TOKENS_TO_TRAIN_OUTPUT

    @classmethod
    def auto_shape(cls, target: TargetSpec, fitted_start: bool) -> dict[str, Any]:
        shape = super().auto_shape(target, fitted_start)
        if fitted_start:
            shape["rope_theta"] = SLOW_ROPE_THETA
        return shape

    def fit_start(self, features: Tensor, tokens: Tensor, final: Tensor) -> None:
        self.start_copying(features, tokens)
        self.start_forecasting(features, tokens, final)

    def _normed(self, features: Tensor) -> Tensor:
        fused = self.input_norm(features.flatten(1))
        if not self.fc_norm:
            return fused
        return torch.cat(
            [norm(part) for norm, part in zip(self.fc_norm, fused.chunk(len(self.taps), -1), strict=True)], -1
        )

    def initialise(self, features: Tensor, final: Tensor) -> None:
        super().initialise(features, final)
        # Layers and channels differ in size by orders of magnitude. Exports fold this scale into `fc`.
        self.input_scale.copy_(1 / typical_size(self._normed(features)))
        self.norm.weight.fill_(modest_gain(self.lm_head.weight))
        attend_to_own_token(self.layers[0].self_attn, self.shape)

    def start_copying(self, features: Tensor, tokens: Tensor) -> None:
        attend_to_what_followed(self, self._normed(features) * self.input_scale, tokens)

    def start_forecasting(self, features: Tensor, tokens: Tensor, final: Tensor) -> None:
        forecast_final_state(self, self._normed(features) * self.input_scale, tokens, final)

    def fuse(self, features: Tensor) -> Tensor:
        return self.fc(self._normed(features) * self.input_scale).to(features.dtype)

    def remember(self, features: Tensor, roots: Tensor, context: Context) -> Tensor:
        state = self.fuse(features)[:, None]
        return remember_through(self.layers, self.rotary, state, self.embed(roots)[:, None], context)

    def step(self, carry: Carry, tokens: Tensor, depth: int, context: Context) -> tuple[Tensor, Carry]:
        state, *own = step_through(self.layers, self.rotary, carry, self.embed(tokens)[:, None], depth, context)
        normed = self.norm(state)
        return normed[:, 0], (normed if self.norm_output else state, *own)
