"""The decoding loop: draft a tree, verify it in one pass, and keep the path that the target agrees with.

Each token is the target's own choice, so the output does not depend on what was drafted.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftsmith.decode.acceptance import AcceptanceRule
from draftsmith.decode.costs import clock
from draftsmith.decode.proposer import TreeProposer
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.decode.tree import TARGET, Tree
from draftsmith.target.backends.base import index_for
from draftsmith.target.chat import shared_length
from draftsmith.target.session import Session

# From a node, and the sequence up to and including it, to the next token.
Chooser = Callable[[int, list[int]], int]


@dataclass
class Round:
    """One pass of the target. The first pass reads the prompt, and has no drafts."""

    tokens: list[int]
    sources: list[str]
    """For each token, the name of the drafter that proposed it, or `target`."""
    tree: Tree
    path: list[int]
    """The node of `tree` at which each token was chosen."""
    seconds: float
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0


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
    def rounds(self) -> int:
        """Verification rounds. The first token comes from reading the prompt, which is not one."""
        return len(self.passes[1:])

    @property
    def acceptance_length(self) -> float:
        """Tokens for each verification round. Plain decoding has 1."""
        return (len(self.tokens) - 1) / self.rounds if self.rounds else 1.0


@torch.inference_mode()
def decode(
    session: Session, proposer: TreeProposer, prompt: list[int], sampler: Sampler, stop: Stop
) -> Iterator[Round]:
    """Continue `prompt` until `stop`. What `session` and `proposer` have already read of it is not read again."""
    start = clock(stop.device)
    tokens = list(prompt)

    # The last shared token is read again: its logits are needed, and a head pairs it with the token after it.
    session.rewind(max(0, shared_length(session.tokens, prompt) - 1))
    cached_length = len(session.tokens)
    proposer.start(cached_length)
    output = session.prefill(prompt[cached_length:])
    tree = Tree.root_only(prompt[-1])
    choose = _chooser(tree, output.logits, sampler, proposer.rule)
    path, sources, finished = _follow_tree(tree, choose, tokens, stop)
    proposer.observe(tokens, output.features)
    proposer.catch_up()
    yield Round(tokens[-1:], sources, tree, path, seconds=clock(stop.device) - start)

    # Reading the drafts and the target's choices already waits for the device, so these clocks need not.
    while not finished:
        # 1. Draft. A round adds a token of the target's own, which needs room too.
        start = time.perf_counter()
        room = stop.max_length - len(tokens) - 1
        proposal = proposer.propose(tokens[-1], room, sampler)
        tree = proposal.tree
        drafted_at = time.perf_counter()

        # 2. Verify all nodes in one pass, and accept a path.
        output = session.verify(tree.tokens, tree.parents)
        choose = _chooser(tree, output.logits, sampler, proposer.rule)
        path, sources, finished = _follow_tree(tree, choose, tokens, stop)
        verified_at = time.perf_counter()

        # 3. Commit that path to the caches.
        session.keep(path)
        path_features = output.features.index_select(0, index_for(output.features, path))
        proposer.observe(tokens, path_features)
        proposer.record(proposal, len(path))
        yield Round(
            tokens[-len(path) :],
            sources,
            tree,
            path,
            seconds=time.perf_counter() - start,
            draft_seconds=drafted_at - start,
            verify_seconds=verified_at - drafted_at,
        )


def _follow_tree(tree: Tree, choose: Chooser, tokens: list[int], stop: Stop) -> tuple[list[int], list[str], bool]:
    """Append the target's choices to `tokens` while they are in the tree, and the first that is not.

    Returns the nodes visited, the source of each new token, and whether the generation is over.
    """
    path = [0]
    sources = []
    while True:
        node = path[-1]
        token = choose(node, tokens)
        tokens.append(token)
        child = tree.children(node).get(token)
        sources.append(TARGET if child is None else tree.sources[child])
        finished = stop.reached(tokens)
        if finished or child is None:
            return path, sources, finished
        path.append(child)


def _chooser(tree: Tree, logits: Tensor, sampler: Sampler, rule: AcceptanceRule) -> Chooser:
    """How tokens are chosen in this pass. `logits` is `[nodes, vocabulary]`."""
    if sampler.sample:
        return lambda node, history: rule.choose(tree, node, sampler.scores(logits[node], history).softmax(-1), sampler)
    if sampler.processors:
        return lambda node, history: int(sampler.scores(logits[node], history).argmax())
    if logits.is_cpu:
        # Only the rows on the path are worth reading.
        rows = logits.float().numpy()
        return lambda node, history: int(rows[node].argmax())
    # One transfer from an accelerator beats one for each token.
    best = logits.argmax(-1).tolist()
    return lambda node, history: best[node]
