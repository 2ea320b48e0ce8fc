"""N-gram lookup (prompt lookup decoding): guess that the text goes on as it did before."""

from operator import itemgetter
from typing import NamedTuple

from torch import Tensor

from draftsmith.decode.tree import Drafter, Guesses, Node

# Lookup's weight beside a head, by the length of its match. Fitted on answers to invented prompts, then smoothed.
WEIGHT_BY_MATCH_LENGTH = (0.0, 0.11, 0.38, 0.52, 0.6, 0.68, 0.74, 0.76, 0.78, 0.8, 0.82, 0.84, 0.88)
LONGEST_MATCH = len(WEIGHT_BY_MATCH_LENGTH) - 1
# The index holds n-grams of this length, and single tokens for when none of those matches.
NGRAM_LENGTH = 3
# Only this many of the latest occurrences vote.
MAX_MATCHES = 16
# A vote grows by these factors with each token of the match, and from each occurrence to the next.
LENGTH_FACTOR = 3.0
RECENCY_FACTOR = 1.1


class _Note(NamedTuple):
    """What lookup keeps on a node that it has expanded."""

    suffix: list[int]  # the last tokens of the text, up to and including the node's
    longest_match: int


class LookupDrafter(Drafter):
    """Keeps an index that grows with the text, so a round costs the same at any length of context."""

    name = "lookup"
    depth = 32
    free = True

    def __init__(self) -> None:
        self.tokens: list[int] = []
        # For each n-gram, the positions of the tokens that have followed it, in order.
        self.index: dict[tuple[int, ...], list[int]] = {}

    def observe(self, tokens: list[int], features: Tensor) -> None:
        for position in range(len(self.tokens), len(tokens)):
            for ngram in self._ngrams_before(position):
                self.index.setdefault(ngram, []).append(position)
            self.tokens.append(tokens[position])

    def fork(self, length: int) -> Drafter:
        """It reads the whole text when it first observes, which costs no more than copying the index would."""
        return LookupDrafter()

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        guesses = []
        for node in nodes:
            suffix = self._suffix(node)
            matches = self._matches(suffix)
            node.notes[self.name] = _Note(suffix, max(matches.values(), default=0))
            guesses.append(self._vote(matches)[:count] if matches else [])
        return guesses

    def mixture_weight(self, node: Node) -> float:
        return WEIGHT_BY_MATCH_LENGTH[node.notes[self.name].longest_match]

    def _ngrams_before(self, position: int) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[position - size : position]) for size in (1, NGRAM_LENGTH) if size <= position]

    def _suffix(self, node: Node) -> list[int]:
        if node.parent is None:
            return self.tokens[-LONGEST_MATCH:]
        parent_suffix = node.parent.notes[self.name].suffix
        return [*parent_suffix, node.token][-LONGEST_MATCH:]

    def _matches(self, suffix: list[int]) -> dict[int, int]:
        """For each position that follows an earlier occurrence of the end of `suffix`, the length of that match."""
        positions = self.index.get(tuple(suffix[-NGRAM_LENGTH:])) or self.index.get((suffix[-1],), [])
        tokens = self.tokens
        matches = {}
        for position in positions[-MAX_MATCHES:]:
            longest = min(len(suffix), position)
            length = 1
            while length < longest and tokens[position - 1 - length] == suffix[-1 - length]:
                length += 1
            matches[position] = length
        return matches

    def _vote(self, matches: dict[int, int]) -> Guesses:
        """Each match votes for the token that followed it. Returns the tokens' shares of the votes, best first."""
        votes: dict[int, float] = {}
        for recency, (position, length) in enumerate(matches.items()):
            token = self.tokens[position]
            votes[token] = votes.get(token, 0.0) + LENGTH_FACTOR**length * RECENCY_FACTOR**recency
        total = sum(votes.values())
        shares = [(token, vote / total) for token, vote in votes.items()]
        return sorted(shares, key=itemgetter(1), reverse=True)
