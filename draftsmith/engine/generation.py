"""What decoding gives back: rounds, and the generation that they add up to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class Tree:
    """One sequence's draft tree, as lists. Node 0 is the root, and parents come before their children."""

    tokens: list[int]
    parents: list[int]
    """The index of each node's parent, and -1 for the root."""
    sources: list[str]

    @property
    def depth(self) -> int:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return max(depths)


class Logprobs(NamedTuple):
    """The log-probability of a chosen token, and those of the likeliest tokens in its place, best first."""

    chosen: float
    top: dict[int, float]


@dataclass
class Round:
    """One pass of the target. The first pass is the prefill, and has no drafts."""

    tokens: list[int]
    sources: list[str]
    """For each token, the name of the drafter that proposed it, or `target`."""
    tree: Tree
    path: list[int]
    """The node of `tree` at which each token was chosen."""
    seconds: float = 0.0
    """In a batch, the three times are those of the whole step."""
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    logprobs: list[Logprobs] = field(default_factory=list)
    """For each token, if they were asked for."""


def sourced_tokens(rounds: Iterable[Round]) -> Iterator[tuple[int, str]]:
    """Each token with its source, as the rounds come."""
    for round_ in rounds:
        yield from zip(round_.tokens, round_.sources, strict=True)


@dataclass
class Generation:
    """The answer to one prompt, and how it was made."""

    text: str
    passes: list[Round] = field(repr=False)

    @property
    def tokens(self) -> list[int]:
        """The new ids, with the stop token, or the tokens of the stop string, that ended them."""
        return [token for round_ in self.passes for token in round_.tokens]

    @property
    def sources(self) -> list[str]:
        """For each token, the name of the drafter that proposed it, or `target`."""
        return [source for round_ in self.passes for source in round_.sources]

    @property
    def logprobs(self) -> list[Logprobs]:
        """For each token, if they were asked for."""
        return [logprobs for round_ in self.passes for logprobs in round_.logprobs]

    @property
    def rounds(self) -> int:
        """Verification rounds. The first token comes from the prefill, which is not one."""
        return len(self.passes[1:])

    @property
    def acceptance_length(self) -> float:
        """Tokens for each verification round. Plain decoding has 1."""
        return (len(self.tokens) - 1) / self.rounds if self.rounds else 1.0
