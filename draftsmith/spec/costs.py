"""What verifying and drafting cost on this machine. `engine/profiling.py` measures it."""

from dataclasses import dataclass, field, replace

import numpy as np

# Before any tuning, a draft model rests beside a head if one of its depths costs more plain steps than this.
UNTUNED_MODEL_COST = 0.25
# Otherwise the head rests if it is not much the cheaper.
UNTUNED_MODEL_SHARE = 0.7


@dataclass
class Costs:
    """What a round costs, and the tree size to aim for. The fields are keys of `tuning.json`."""

    sizes: list[int]
    verify: list[float]
    """Seconds to verify a tree of each of `sizes`."""
    level: float
    """Seconds for one pass of drafting: a depth in the CPU kernel, and in torch a whole tree."""
    nodes: int
    """The largest tree to grow."""
    model_share: float = 0.5
    """The draft model's part of `level`, where a head drafts too."""
    resting: list[str] = field(default_factory=list)
    """A head or a draft model that would only slow the other down. `level` is without it."""

    def with_resting(self, network: str) -> "Costs":
        """These are of a head and a draft model. Without one of them."""
        share = self.model_share if network == "head" else 1 - self.model_share
        return replace(self, level=self.level * share, resting=[network])

    def untuned(self, depths: int) -> "Costs":
        """These are of a head and a draft model, and `level` is of so many depths. Without one that seems too dear."""
        if self.level * self.model_share / depths > UNTUNED_MODEL_COST * self.verify[0]:
            return self.with_resting("model")
        return self.with_resting("head") if self.model_share < UNTUNED_MODEL_SHARE else self

    def verifying(self, rows: int) -> float:
        """Seconds to verify any number of rows, by interpolation."""
        beyond = rows - self.sizes[-1]
        if beyond <= 0:
            return float(np.interp(rows, self.sizes, self.verify))
        half = self.sizes[-1] // 2
        seconds_per_row = (self.verify[-1] - self.verifying(half)) / (self.sizes[-1] - half)
        return self.verify[-1] + beyond * seconds_per_row


@dataclass
class BatchCosts:
    """What a round costs with several sequences. It is measured when it is needed, and not stored."""

    rows: Costs
    """By the rows of a pass, in as few sequences as may be."""
    sequence: float = 0.0
    """Seconds that a further sequence adds to a pass of the same rows: its cache must be read too."""
    draft_row: float = 0.0
    """Seconds that a further node adds to one pass of drafting."""
    pads_trees: bool = False
    """Whether every tree costs as much as the largest."""
    depths: int = 1
    """How many depths a pass of drafting has."""
