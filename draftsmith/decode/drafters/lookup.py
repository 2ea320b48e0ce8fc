"""N-gram lookup: guess that the text goes on as it did before."""

from torch import Tensor

from draftsmith.decode.tree import Drafter, Guesses, Node

# Lookup's weight beside a head, by the length of its match. Fitted on answers to invented prompts, then smoothed.
TRUST = (0.0, 0.11, 0.38, 0.52, 0.6, 0.68, 0.74, 0.76, 0.78, 0.8, 0.82, 0.84, 0.88)
LONGEST = len(TRUST) - 1
MAX_MATCHES = 16
Matches = dict[int, int]  # for each place that follows an earlier occurrence, the length of the match


class LookupDrafter(Drafter):
    """Keeps an index that grows with the text, so a round costs the same at any length of context."""

    name = "lookup"
    depth = 32
    free = True

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.places: dict[tuple[int, ...], list[int]] = {}

    def _grams(self, end: int) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[end - size : end]) for size in (1, 3) if size <= end]

    def observe(self, tokens: list[int], features: Tensor) -> None:
        for token in tokens[len(self.tokens) :]:
            for gram in self._grams(len(self.tokens)):
                self.places.setdefault(gram, []).append(len(self.tokens))
            self.tokens.append(token)

    def rewind(self, length: int) -> None:
        while len(self.tokens) > length:
            self.tokens.pop()
            for gram in self._grams(len(self.tokens)):
                self.places[gram].pop()

    def _matches(self, node: Node) -> tuple[list[int], Matches]:
        tokens = self.tokens
        tail = [*node.parent.notes[self.name][0][1 - LONGEST :], node.token] if node.parent else tokens[-LONGEST:]
        matches = {}
        for place in (
            self.places.get(tuple(tail[-3:]), ())[-MAX_MATCHES:] or self.places.get((node.token,), ())[-MAX_MATCHES:]
        ):
            length, most = 1, min(len(tail), place)
            while length < most and tokens[place - 1 - length] == tail[-1 - length]:
                length += 1
            matches[place] = length
        return tail, matches

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        guesses = []
        for node in nodes:
            _, matches = node.notes[self.name] = self._matches(node)
            votes: dict[int, float] = {}
            for order, (place, length) in enumerate(matches.items()):
                # Longer matches count far more, and later ones a little more.
                votes[self.tokens[place]] = votes.get(self.tokens[place], 0.0) + 3.0**length * 1.1**order
            total = sum(votes.values())
            guesses.append(
                sorted(((token, vote / total) for token, vote in votes.items()), key=lambda g: -g[1])[:count]
            )
        return guesses

    def trust(self, node: Node) -> float:
        return TRUST[max(node.notes[self.name][1].values(), default=0)]
