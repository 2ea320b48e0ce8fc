"""EAGLE-1: one layer that estimates the target's next final state. With a dynamic tree it is EAGLE-2."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from draftsmith.errors import require_at_least
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import Context
from draftsmith.heads.layers import DecoderLayer, Rotary, Shape, remember_through, step_through, typical_size
from draftsmith.target.spec import TargetSpec


class Eagle(Head):
    default_settings: ClassVar[dict[str, Any]] = {
        "head.shape": "auto",
        "train.feature_noise": 0.1,
        "train.loss.features": 1.0,
        "train.loss.soft": 0.1,
    }
    input_scale: Tensor

    def __init__(
        self,
        target: TargetSpec,
        depth: int = 6,
        steps: int = 1,
        bias: bool = False,
        shape: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(target, [target.num_layers], depth)
        require_at_least(1, {"head.steps": steps})
        self.trained_depth, self.shape = steps, Shape.like(target, shape)
        self.rotary = Rotary(self.shape, target.context)
        self.fc = nn.Linear(2 * target.hidden_size, target.hidden_size, bias=bias)
        self.layers = nn.ModuleList([DecoderLayer(self.shape, 0, input_norm=False)])
        self.register_buffer("input_scale", torch.ones(2 * target.hidden_size))

    def initialise(self, features: Tensor, final: Tensor) -> None:
        self.input_scale.copy_(1 / torch.cat([typical_size(self.frozen.embedding), typical_size(final)]))

    def _fuse(self, state: Tensor, tokens: Tensor) -> Tensor:
        return self.fc(torch.cat([self.embed(tokens)[:, None], state], dim=-1) * self.input_scale).to(state.dtype)

    def remember(self, features: Tensor, roots: Tensor, context: Context) -> Tensor:
        return remember_through(self.layers, self.rotary, self._fuse(features, roots), None, context)

    def step(self, carry: Carry, tokens: Tensor, depth: int, context: Context) -> tuple[Tensor, Carry]:
        carry = (self._fuse(carry[0], tokens), *carry[1:]) if depth else carry
        carry = step_through(self.layers, self.rotary, carry, None, depth, context)
        return carry[0][:, 0], carry

    def readout(self, depth: int) -> list[Any]:
        return [self.target_output]
