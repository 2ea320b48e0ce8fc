"""Medusa: independent heads on the final state, one for each depth."""

from typing import Any, ClassVar

from torch import Tensor, nn

from draftsmith.errors import require_at_least, require_choice
from draftsmith.heads.base import Carry, Head
from draftsmith.heads.context import Context
from draftsmith.heads.layers import ResidualBlock
from draftsmith.target.spec import TargetSpec


class Medusa(Head):
    default_settings: ClassVar[dict[str, Any]] = {"head.vocab_size": "auto"}
    path_dependent = False

    def __init__(
        self, target: TargetSpec, depth: int = 4, blocks: int = 1, vocab_size: int | None = None, output: str = "shared"
    ) -> None:
        """`output` is one trained matrix (`shared`), one for each depth (`separate`), or the `target`'s."""
        outputs = {"shared": 1, "separate": depth, "target": 0}
        require_choice("head.output", output, outputs)
        super().__init__(target, [target.num_layers], depth, vocab_size if outputs[output] else None)
        require_at_least(1, {"head.blocks": blocks})
        width = target.hidden_size
        self.blocks = nn.ModuleList(nn.Sequential(*(ResidualBlock(width) for _ in range(blocks))) for _ in range(depth))
        self.lm_heads = nn.ModuleList(self.new_output() for _ in range(outputs[output]))

    def initialise(self, features: Tensor, final: Tensor) -> None:
        # At full size, the target's matrix would be sure of the root, which is not the token that is asked for.
        for output in self.lm_heads:
            output.get_parameter("weight").copy_(0.4 * self.frozen.unembedding[self.vocabulary])

    def step(self, carry: Carry, tokens: Tensor, depth: int, context: Context) -> tuple[Tensor, Carry]:
        return self.blocks[depth](carry[0]), carry

    def readout(self, depth: int) -> list[Any]:
        return [self.lm_heads[depth % len(self.lm_heads)] if self.lm_heads else self.target_output]
