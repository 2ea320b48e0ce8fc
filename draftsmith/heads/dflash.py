"""DFlash: a whole block of tokens drafted in one pass, from mask tokens."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from draftsmith.errors import UserError, require_at_least
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import Context
from draftsmith.heads.layers import DecoderLayer, Rotary, Shape, modest_gain, typical_size
from draftsmith.target.spec import TargetSpec


class DFlash(Head):
    default_settings: ClassVar[dict[str, Any]] = {
        "head.shape": "auto",
        "train.anchor_share": 0.5,
        "train.loss.features": 5.0,
    }
    path_dependent = False
    #: The slot that predicts the token after the root. DFlash's slots predict their own position.
    first_slot = 1
    input_scale: Tensor

    def __init__(
        self,
        target: TargetSpec,
        taps: list[int] | None = None,
        block_size: int = 5,
        num_layers: int = 1,
        mask_token_id: int | None = None,
        shape: dict[str, Any] | None = None,
    ) -> None:
        require_at_least(2, {"head.block_size": block_size})
        require_at_least(1, {"head.num_layers": num_layers})
        super().__init__(target, taps or target.default_taps, block_size - self.first_slot)
        self.block_size, self.shape = block_size, Shape.like(target, shape)
        self.mask_token_id = target.vocab_size - 1 if mask_token_id is None else mask_token_id
        if not 0 <= self.mask_token_id < target.vocab_size:
            raise UserError(f"head.mask_token_id must be a token of the target, below {target.vocab_size}.")
        self.rotary, fused = Rotary(self.shape, target.context), len(self.taps) * target.hidden_size
        self.fc = nn.Linear(fused, target.hidden_size, bias=False)
        self.hidden_norm, self.norm = self.shape.norm(), self.shape.norm()
        self.layers = nn.ModuleList(DecoderLayer(self.shape, index, head_norms=True) for index in range(num_layers))
        self.register_buffer("input_scale", torch.ones(fused))

    def initialise(self, features: Tensor, final: Tensor) -> None:
        self.input_scale.copy_(1 / typical_size(features.flatten(1)))
        self.norm.weight.fill_(modest_gain(self.frozen.unembedding[:4096]))

    def remember(self, features: Tensor, roots: Tensor, context: Context) -> Tensor:
        fused = self.hidden_norm(self.fc(features.flatten(1) * self.input_scale).to(features.dtype))[:, None]
        turn = self.rotary(context.positions[:, None])
        layers: Any = self.layers
        for layer in layers:
            context.store(layer.index, layer.self_attn.keys_values(fused, turn))
        return fused[:, 0, :0]  # a block reads the past through attention alone

    def begin(self, summary: Tensor, roots: Tensor, context: Context) -> Carry:
        block = roots.new_full((len(roots), self.block_size), self.mask_token_id)
        block[:, 0] = roots
        state = self.embed(block)
        turn = self.rotary(context.positions[:, None] + 1 + torch.arange(self.block_size, device=roots.device))
        layers: Any = self.layers
        for layer in layers:
            x, residual = layer.split(state)
            state = layer(x, residual, turn, context, layer.self_attn.keys_values(x, turn))
        return (self.norm(state[:, self.first_slot :]),)

    def step(self, carry: Carry, tokens: Tensor, depth: int, context: Context) -> tuple[Tensor, Carry]:
        return carry[0][:, depth], carry

    def readout(self, depth: int) -> list[Any]:
        return [self.target_output]
