"""The engine: each step drafts a tree for every sequence, verifies all in one pass, and keeps what the target accepts.

Each token is the target's own choice, so a sequence's output depends neither on what was drafted nor on its company.
Decoding, serving, evaluating and writing training data are all clients of `add`, `step` and `abort`.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftsmith.decode.generation import Round
from draftsmith.decode.proposer import TreeProposer, Wish
from draftsmith.decode.sampling import PassLogits
from draftsmith.decode.scheduler import Chunk, Limits, Scheduler
from draftsmith.decode.sequence import Capture, Sequence
from draftsmith.decode.tree import TARGET, Tree
from draftsmith.errors import UserError
from draftsmith.target.backends.base import Output
from draftsmith.target.backends.graphs import steady_clock
from draftsmith.target.cache import index_for
from draftsmith.target.session import Feed, SessionPool
from draftsmith.target.signals import TargetSignals, with_untaught_start


class Commit(NamedTuple):
    """What a step added to one sequence."""

    sequence: Sequence
    round: Round


@dataclass(slots=True)
class _Part:
    """One sequence's part in a step."""

    sequence: Sequence
    feed: Feed
    start: int  # the position of its first row
    tree: Tree | None  # None for a chunk that does not end its prompt
    round: Round | None = None
    #: The rows of the pass that it keeps, and those of them that have logits, counted among the logits.
    rows: list[int] | range = range(0)
    logit_rows: list[int] | range = range(0)


class Engine:
    """Steps a ragged batch of sequences, each with its own tree. It is for one thread at a time.

    `pool` must give the drafters' taps and the captured layers. If `step` raises, the engine is of no more use.
    """

    def __init__(
        self, pool: SessionPool, proposer: TreeProposer, limits: Limits | None = None, capture: Capture | None = None
    ) -> None:
        self.pool = pool
        self.proposer = proposer
        self.limits = limits or Limits()
        self.capture = capture
        self.scheduler = Scheduler(pool, proposer, self.limits)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def tokens_held(self) -> int:
        return self.pool.tokens_held

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence whose prompt has been checked."""
        # The last token is never read.
        needed = sequence.stop.max_length - 1
        if self.limits.tokens is not None and needed > self.limits.tokens:
            raise UserError(
                f"The prompt and its answer may take {needed:,} tokens, and the cache holds {self.limits.tokens:,}. "
                "Shorten the prompt, or ask for fewer new tokens."
            )
        self.scheduler.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        """End a sequence now, whether it waits or runs. One that has finished stays as it is."""
        if not sequence.finished:
            sequence.finish_reason = "abort"
            self.scheduler.retire(sequence)

    def run(self, sequences: list[Sequence]) -> Iterator[Commit]:
        """Add the sequences, and step until none is left. The error of any is raised."""
        for sequence in sequences:
            self.add(sequence)
        while self.busy:
            for commit in self.step():
                if commit.sequence.error:
                    raise commit.sequence.error
                yield commit

    @torch.inference_mode()
    def step(self) -> list[Commit]:
        """One pass of the target. A sequence whose prompt is not yet read to its end gets no commit."""
        # Reading the drafts and the target's choices already waits for the device, so these clocks need not.
        started_at = steady_clock()
        decoding, chunks = self.scheduler.schedule()
        if not decoding and not chunks:
            return []

        # 1. Draft.
        prompt_rows = sum(chunk.end - chunk.start for chunk in chunks)
        proposals = self.proposer.propose([_wish(sequence) for sequence in decoding], prompt_rows)
        trees = [_tree_part(sequence, proposal.tree) for sequence, proposal in zip(decoding, proposals, strict=True)]
        prompts = [_prompt_part(chunk) for chunk in chunks]
        parts = trees + prompts
        drafted_at = steady_clock()

        # 2. Verify all nodes in one pass, and accept a path in each tree.
        output = self.pool.run([part.feed for part in parts])
        logits = self._logits_of(output)
        self._accept(parts, logits)
        verified_at = steady_clock()

        # 3. Commit those paths to the caches.
        self.pool.keep([(part.sequence.session, part.round.path) for part in trees if part.round])
        sound = [part for part in parts if not part.sequence.error]
        self._observe(sound, output.features)
        if logits.features is not None:
            for part in sound:
                part.sequence.capture(_signals(part, logits), part.start)
        for part, proposal in zip(trees, proposals, strict=True):
            part.sequence.drafting.record(proposal, len(part.rows))
        if prompts and self.proposer.runs_networks(self.scheduler.load):
            for part in prompts:
                part.sequence.drafting.catch_up()

        seconds = steady_clock() - started_at
        for part in prompts:
            part.sequence.reading_seconds += seconds
        commits = [Commit(part.sequence, part.round) for part in parts if part.round]
        for sequence, round_ in commits:
            if sequence.decoding:
                round_.seconds = seconds
                round_.draft_seconds = drafted_at - started_at
                round_.verify_seconds = verified_at - drafted_at
            else:
                round_.seconds = sequence.reading_seconds
                sequence.reading_seconds = 0.0
                sequence.decoding = True
            if sequence.finished:
                self.scheduler.retire(sequence)
        return commits

    def _logits_of(self, output: Output) -> PassLogits:
        if self.capture is None:
            return PassLogits(output.logits)
        layers, top_k = self.capture
        return PassLogits(output.logits, top_k, self._layers(output.features, layers) if layers else None)

    def _accept(self, parts: list[_Part], logits: PassLogits) -> None:
        """Choose each sequence's new tokens, and note the rows of the pass that it keeps."""
        first_row = 0
        first_logit = 0
        for part in parts:
            feed = part.feed
            part.rows = range(first_row, first_row + len(feed.tokens))
            if part.tree:
                part.round = self._follow_tree(part.sequence, part.tree, logits, first_logit)
                part.logit_rows = [first_logit + node for node in part.round.path]
                if feed.parents is not None:
                    part.rows = [first_row + node for node in part.round.path]
            first_row += len(feed.tokens)
            first_logit += feed.logit_rows

    def _follow_tree(self, sequence: Sequence, tree: Tree, logits: PassLogits, first_logit: int) -> Round:
        """Append the target's choices while they are in the tree, and the first that is not."""
        tokens = sequence.tokens
        sampler = sequence.sampler
        round_ = Round(tokens=[], sources=[], tree=tree, path=[], seconds=0.0)
        node: int | None = 0
        try:
            while node is not None and not sequence.finished:
                draw = functools.partial(self.proposer.rule.choose, tree, node, sampler=sampler)
                token = sampler.choose(logits, first_logit + node, tokens, draw)
                tokens.append(token)
                round_.tokens.append(token)
                round_.path.append(node)
                node = tree.children(node).get(token)
                round_.sources.append(TARGET if node is None else tree.sources[node])
                sequence.finish_reason = sequence.stop.reason(tokens)
        except Exception as error:  # One request's sampler or criteria must not end the others.
            sequence.error = error
            sequence.finish_reason = "error"
        return round_

    def _observe(self, parts: list[_Part], features: Tensor) -> None:
        """Give the features of the kept rows to the drafters."""
        if not parts or not self.proposer.drafters:
            return
        kept_rows = [row for part in parts for row in part.rows]
        if len(kept_rows) < len(features):
            features = features.index_select(0, index_for(features, kept_rows))
        counts = [len(part.rows) for part in parts]

        for part, its_features in zip(parts, self._layers(features, self.proposer.taps).split(counts), strict=True):
            tokens = part.sequence.tokens
            # Drafters take the text up to the token after their newest position.
            text = tokens if part.tree else tokens[: part.start + len(part.rows) + 1]
            part.sequence.drafting.observe(text, its_features)

    def _layers(self, features: Tensor, layers: tuple[int, ...]) -> Tensor:
        """Some of the pool's layers, from `features` `[rows, layers, width]`."""
        if layers == self.pool.layers:
            return features
        return features.index_select(1, index_for(features, [self.pool.layers.index(layer) for layer in layers]))


def _wish(sequence: Sequence) -> Wish:
    # A round adds a token of the target's own, which needs room too.
    room = sequence.stop.max_length - len(sequence.tokens) - 1
    return Wish(sequence.drafting, sequence.tokens[-1], room, sequence.sampler)


def _tree_part(sequence: Sequence, tree: Tree) -> _Part:
    feed = Feed(sequence.session, tree.tokens, len(tree.tokens), tree.parents)
    return _Part(sequence, feed, start=len(sequence.tokens) - 1, tree=tree)


def _prompt_part(chunk: Chunk) -> _Part:
    sequence = chunk.sequence
    feed = Feed(sequence.session, sequence.tokens[chunk.start : chunk.end], logit_rows=int(chunk.is_last))
    return _Part(sequence, feed, chunk.start, tree=Tree.root_only(sequence.tokens[-1]) if chunk.is_last else None)


def _signals(part: _Part, logits: PassLogits) -> TargetSignals:
    """Copies of its rows, so that a long sequence does not keep every batch's alive."""
    ids, logprobs, features = logits.captured
    taught = index_for(ids, part.logit_rows)
    kept = features.index_select(0, index_for(features, part.rows))
    return with_untaught_start(kept, ids.index_select(0, taught), logprobs.index_select(0, taught))
