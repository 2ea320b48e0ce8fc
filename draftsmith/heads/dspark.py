"""DSpark: DFlash's block, corrected token by token with a Markov head, and a confidence for each token."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from draftsmith.errors import require_at_least
from draftsmith.heads.base import Carry
from draftsmith.heads.context import Context
from draftsmith.heads.dflash import DFlash
from draftsmith.target.spec import TargetSpec


class DSpark(DFlash):
    default_settings: ClassVar[dict[str, Any]] = DFlash.default_settings | {
        "train.loss.soft": 0.0,
        "train.loss.lk_hybrid": 1.0,
    }
    path_dependent = True
    first_slot = 0

    def __init__(
        self,
        target: TargetSpec,
        taps: list[int] | None = None,
        block_size: int = 4,
        num_layers: int = 1,
        mask_token_id: int | None = None,
        markov_rank: int = 64,
        confidence: bool = True,
        shape: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(target, taps, block_size, num_layers, mask_token_id, shape)
        require_at_least(1, {"head.markov_rank": markov_rank})
        table, back = (
            nn.Embedding(target.vocab_size, markov_rank),
            nn.Linear(markov_rank, target.vocab_size, bias=False),
        )
        self.markov_head = nn.ModuleDict({"markov_w1": table, "markov_w2": back})
        self.confidence_head = nn.ModuleDict(
            {"proj": nn.Linear(target.hidden_size + markov_rank, 1)} if confidence else {}
        )
        nn.init.zeros_(back.weight)

    def step(self, carry: Carry, tokens: Tensor, depth: int, context: Context) -> tuple[Tensor, Carry]:
        return torch.cat([carry[0][:, depth], self.markov_head["markov_w1"](tokens)], dim=-1), carry

    def readout(self, depth: int) -> list[Any]:
        return [self.target_output, self.markov_head["markov_w2"]]

    def confidence(self, state: Tensor) -> Tensor | None:
        return self.confidence_head["proj"](state)[:, 0] if self.confidence_head else None
