"""A head defined outside draftsmith. Train it with:

PYTHONPATH=examples draftsmith train target.name=<model> head._target_=gated_head.GatedHead head.depth=3
"""

from torch import Tensor, nn

import draftsmith


class GatedHead(draftsmith.Head):
    """A recurrent cell that starts from the target's final state and reads each drafted token."""

    def __init__(self, target, depth: int = 4, vocab_size: int = 4096) -> None:
        # The last tap is the final state. The default `remember` and `begin` hand it to `step` as the first carry.
        super().__init__(target, taps=[target.num_layers], depth=depth, vocab_size=vocab_size)
        self.token_norm = nn.RMSNorm(target.hidden_size)
        self.cell = nn.GRUCell(target.hidden_size, target.hidden_size)
        self.lm_head = self.new_output()  # the default `readout` turns a state into logits with this

    def step(self, carry: tuple[Tensor, ...], tokens: Tensor, depth: int, context) -> tuple[Tensor, tuple[Tensor, ...]]:
        (previous,) = carry  # [rows, width]
        state = self.cell(self.token_norm(self.embed(tokens)), previous)
        return state, (state,)
