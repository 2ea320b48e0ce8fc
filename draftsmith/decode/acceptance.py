"""The values of `tree.rule`: how a sampled token is chosen at a node of the tree.

Decoding follows the tree for as long as the chosen token is a child of the node. Greedy decoding needs no rule.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from draftsmith.decode.drafters.model import ModelDrafter
from draftsmith.decode.sampling import Sampler
from draftsmith.decode.tree import Drafter, Tree
from draftsmith.errors import UserError

# Medusa's defaults: a draft is plausible above min(threshold, alpha * exp(-entropy)).
TYPICAL_THRESHOLD = 0.09
TYPICAL_ALPHA = 0.3


class AcceptanceRule(ABC):
    """A rule holds no state, so one object serves every sequence."""

    lossy = False
    """Whether sampled output departs from the target's distribution."""

    @abstractmethod
    def choose(self, tree: Tree, node: int, probabilities: Tensor, sampler: Sampler) -> int:
        """The token after `node`, given the target's `probabilities` there."""

    def check_drafters(self, names: list[str]) -> None:  # noqa: B027
        """Refuse a mix of drafters that the rule cannot work with."""

    def sample_draft(self, drafters: list[Drafter], max_depth: int, sampler: Sampler) -> Tree | None:
        """The draft, for a rule that must draw its own. None if any tree will do."""
        return None


class ExactMatch(AcceptanceRule):
    """Draws each token from the target, so a seed gives the same text whatever was drafted."""

    def choose(self, tree: Tree, node: int, probabilities: Tensor, sampler: Sampler) -> int:
        return sampler.draw(probabilities)


class RejectionSampling(AcceptanceRule):
    """Speculative sampling (Leviathan et al., Chen et al.): a token drawn from q is kept with probability p / q."""

    def choose(self, tree: Tree, node: int, probabilities: Tensor, sampler: Sampler) -> int:
        if node >= len(tree.draft_distributions):
            return sampler.draw(probabilities)
        drafted = tree.tokens[node + 1]
        draft_probabilities = tree.draft_distributions[node].to(probabilities.device)
        uniform = torch.rand((), generator=sampler.generator, device=probabilities.device)
        if uniform * draft_probabilities[drafted] < probabilities[drafted]:
            return drafted
        residual = (probabilities - draft_probabilities).clamp_min(0)
        # If the two distributions are equal, only rounding can have rejected the draft.
        return sampler.draw(residual) if residual.any() else drafted

    def check_drafters(self, names: list[str]) -> None:
        if names != [ModelDrafter.name]:
            raise UserError("tree.rule=rejection needs drafter.model alone. Set drafter.lookup=false and give no head.")

    def sample_draft(self, drafters: list[Drafter], max_depth: int, sampler: Sampler) -> Tree:
        (drafter,) = drafters
        assert isinstance(drafter, ModelDrafter)
        return drafter.sample_chain(max_depth, sampler)


class TypicalAcceptance(AcceptanceRule):
    """Medusa's typical acceptance: keeps the best draft that the target finds plausible."""

    lossy = True

    def choose(self, tree: Tree, node: int, probabilities: Tensor, sampler: Sampler) -> int:
        entropy = torch.special.entr(probabilities).sum()
        threshold = min(TYPICAL_THRESHOLD, TYPICAL_ALPHA * float(torch.exp(-entropy)))
        for token in tree.children(node):
            if probabilities[token] > threshold:
                return token
        return sampler.draw(probabilities)


RULES: dict[str, AcceptanceRule] = {
    "exact": ExactMatch(),
    "rejection": RejectionSampling(),
    "typical": TypicalAcceptance(),
}
