import copy

from draftsmith.decode.engine import Engine
from draftsmith.decode.generation import Generation
from draftsmith.decode.sequence import Sequence
from draftsmith.decode.tree import Drafter


def decode(target, proposer, prompt, sampler, stop):
    """One generation, on an engine of its own."""
    engine = Engine(target.pool(proposer.taps), proposer)
    return Generation("", [round_ for _, round_ in engine.run([Sequence(prompt, sampler, stop)])])


class Oracle(Drafter):
    """Knows the text, and puts its next token at `rank` among wrong ones. With no rank it is always wrong."""

    name = "head"
    depth = 64

    def __init__(self, text, rank=0):
        self.text = text
        self.rank = rank
        self.length = 0

    def observe(self, tokens, features):
        self.length = len(tokens)

    def fork(self, length):
        return copy.copy(self)

    def expand(self, nodes, count):
        guesses = []
        for node in nodes:
            right = self.text[min(self.length + node.depth, len(self.text) - 1)]
            tokens = [(right + offset) % 256 for offset in (1, 2, 3)]
            if self.rank is not None:
                tokens[self.rank] = right
            probabilities = (0.4, 0.3, 0.3) if self.rank else (0.99, 0.001, 0.001)
            guesses.append(list(zip(tokens, probabilities, strict=True))[:count])
        return guesses
