"""Guess from the logits that verification has already paid for, as Token Recycling and LogitSpec do.

On a CPU, `kernel/csrc/lookup.h` writes and reads this memory.
"""

import torch
from torch import Tensor

from draftsmith.spec.drafters.base import Candidates, DraftInputs, Frontier
from draftsmith.spec.tree import PADDING

#: How many verified nodes each sequence remembers, and how many of the target's likeliest tokens after each.
REMEMBERED_NODES = 64
REMEMBERED_TOKENS = 8
#: The `nodes` have a token, the token before it, a position, and a serial number that rises with each one.
FIELDS = 4
#: More than any serial number.
CLOSER_MATCH = 2**40


class RecycledLogits:
    """A node gets three offers, each from the latest remembered node that has its token, position, or the one before.

    A rejected draft often comes back a token later. And the runners-up at one position hint at the next.
    """

    def __init__(self, sequences: int, device: torch.device) -> None:
        self.nodes = torch.full((sequences, REMEMBERED_NODES, FIELDS), -1).to(device)
        self.tokens = torch.zeros(sequences, REMEMBERED_NODES, REMEMBERED_TOKENS, dtype=torch.long).to(device)
        self.probabilities = torch.zeros(self.tokens.shape).to(device)

    def forget(self, index: int) -> None:
        self.nodes[index].fill_(-1)

    def remember(
        self, inputs: DraftInputs, tokens: Tensor, parents: Tensor, ancestors: Tensor, accepted: Tensor, top: Candidates
    ) -> None:
        """The trees and `accepted` are `[sequences, nodes]`. `top` has the target's best tokens after each node."""
        above = torch.cat([inputs.tokens_at(inputs.lengths - 1), tokens], dim=1)
        before = above.gather(1, parents + 1)
        positions = inputs.lengths + ancestors.sum(2) - 1

        # The accepted nodes count as the latest, and before them the likeliest. Padding comes last, and is left out.
        order = (~accepted).byte().argsort(dim=1, stable=True)[:, :REMEMBERED_NODES]
        is_node = tokens != PADDING
        latest = self.nodes[inputs.indices, :, -1].amax(2) + is_node.sum(1, keepdim=True)
        serials = latest - torch.arange(order.shape[1], device=order.device)
        places = (inputs.indices, serials % REMEMBERED_NODES)
        nodes = torch.stack([tokens, before, positions], dim=2).take_along_dim(order[..., None], dim=1)
        for memory, values in (
            (self.nodes, torch.cat([nodes, serials[..., None]], dim=2)),
            (self.tokens, top.tokens.take_along_dim(order[..., None], dim=1)),
            (self.probabilities, top.probabilities.take_along_dim(order[..., None], dim=1)),
        ):
            memory = memory[..., : values.shape[2]]
            memory[places] = values.where(is_node[:, : order.shape[1], None], memory[places])

    def begin(self, inputs: DraftInputs) -> None:
        self._inputs = inputs
        self._before = inputs.tokens_at(inputs.lengths - 1)

    def expand(self, frontier: Frontier) -> dict[str, Candidates]:
        indices = self._inputs.indices
        # Each is [sequences, 1, remembered].
        tokens, before, positions, serials = self.nodes[indices].unbind(3)
        position = (self._inputs.lengths + frontier.depth)[..., None]
        same_before = before == self._before.gather(1, frontier.parents)[..., None]
        self._before = frontier.tokens

        def best_of(matches: Tensor) -> Candidates:
            """From the node with the closest match, and of those the latest."""
            matches = matches.long().expand(-1, frontier.tokens.shape[1], -1)  # [sequences, width, remembered]
            node = (matches * CLOSER_MATCH + serials).argmax(2)
            match = matches.amax(2)
            probabilities = self.probabilities[indices, node] * (match > 0)[..., None]
            return Candidates(self.tokens[indices, node], probabilities, match)

        same_token = best_of((tokens == frontier.tokens[..., None]) * (1 + same_before + (positions == position)))
        earlier = best_of(positions == position - 1)
        runners_up = earlier.probabilities * (earlier.tokens != frontier.tokens[..., None])
        return {
            "same token": same_token,
            "same position": best_of(positions == position),
            "position before": earlier._replace(probabilities=runners_up),
        }
