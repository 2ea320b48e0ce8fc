"""The one decoding loop. Each token is the target's own choice, so it is lossless for any tree."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from draftsmith.decode.pacing import clock
from draftsmith.decode.proposer import TreeProposer
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.decode.tree import Tree
from draftsmith.target.backends.base import index_for
from draftsmith.target.chat import shared_length
from draftsmith.target.session import Session


@dataclass
class Round:
    """One pass of the target. The first pass reads the prompt, and has no drafts."""

    tokens: list[int]
    sources: list[str]
    tree: Tree
    path: list[int]
    seconds: float
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0


def sourced_tokens(rounds: Iterable[Round]) -> Iterator[tuple[int, str]]:
    return (pair for one in rounds for pair in zip(one.tokens, one.sources, strict=True))


@dataclass
class Generation:
    """`tokens` are the new ids, the stop token included. `sources` names the drafter of each, or `target`."""

    text: str
    passes: list[Round] = field(repr=False)

    @property
    def tokens(self) -> list[int]:
        return [token for one in self.passes for token in one.tokens]

    @property
    def sources(self) -> list[str]:
        return [source for one in self.passes for source in one.sources]

    @property
    def rounds(self) -> int:
        """Verification rounds. The first token comes from reading the prompt, which is not one."""
        return len(self.passes[1:])

    @property
    def acceptance_length(self) -> float:
        return (len(self.tokens) - 1) / self.rounds if self.rounds else 1.0


def _walk(
    tree: Tree, logits: torch.Tensor, tokens: list[int], sampler: Sampler, stop: Stop
) -> tuple[list[int], list[str], bool]:
    """Extend `tokens` while the target's choices are in the tree. Returns the path, sources, and if it is over."""
    choose, path, sources = sampler.chooser(tree, logits), [0], []
    while True:
        tokens.append(choose(path[-1], tokens))
        child = tree.children(path[-1]).get(tokens[-1])
        sources.append("target" if child is None else tree.sources[child])
        if (done := stop.reached(tokens)) or child is None:
            return path, sources, done
        path.append(child)


@torch.inference_mode()
def decode(
    session: Session, drafting: TreeProposer, prompt: list[int], sampler: Sampler, stop: Stop
) -> Iterator[Round]:
    start, tokens = clock(stop.device), list(prompt)
    # The last shared token is read again: its logits are needed, and a head pairs it with the token after it.
    session.rewind(max(0, shared_length(session.tokens, prompt) - 1))
    drafting.rewind(len(session.tokens))
    output, tree = session.prefill(prompt[len(session.tokens) :]), Tree([prompt[-1]], [-1], ["target"])
    path, sources, done = _walk(tree, output.logits, tokens, sampler, stop)
    drafting.observe(tokens, output.features)
    drafting.catch_up()
    yield Round(tokens[-1:], sources, tree, path, clock(stop.device) - start)
    # Reading the drafts and the target's choices already waits for the device, so these clocks need not.
    while not done:
        start = time.perf_counter()
        tree = drafting.propose(tokens[-1], stop.max_length - len(tokens) - 1, sampler)
        drafted = time.perf_counter()
        output = session.verify(tree.tokens, tree.parents)
        path, sources, done = _walk(tree, output.logits, tokens, sampler, stop)
        verified = time.perf_counter()
        session.keep(path)
        drafting.observe(tokens, output.features.index_select(0, index_for(output.features, path)))
        drafting.record(tree, len(path))
        seconds = time.perf_counter() - start
        yield Round(tokens[-len(path) :], sources, tree, path, seconds, drafted - start, verified - drafted)
