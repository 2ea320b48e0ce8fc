"""Drafting with a small language model."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.decode.sampling import Sampler
from draftsmith.decode.tree import BatchedDrafter, Drafter, Guesses, Node, Tree, split_rows
from draftsmith.errors import UserError
from draftsmith.target.chat import Chat
from draftsmith.target.session import Feed, SessionPool
from draftsmith.target.signals import topk_logprobs
from draftsmith.target.target import Target

MAX_DEPTH = 8
# Logits are multiplied by this: the model's own probabilities understate how often its first guess is the target's.
SHARPNESS = 2.0
# An instruction-tuned model may add a few special tokens to its base model's: at most this many, and one in a hundred.
MAX_DIFFERING_TOKENS = 64


def require_same_tokens(target: Chat, draft: Chat, target_name: str, draft_name: str) -> None:
    """Refuse a draft model whose token ids mean something else than the target's."""
    target_vocabulary = target.tokenizer.get_vocab()
    draft_vocabulary = draft.tokenizer.get_vocab()
    differing = target_vocabulary.items() ^ draft_vocabulary.items()
    if len(differing) > min(len(target_vocabulary) // 100, MAX_DIFFERING_TOKENS):
        raise UserError(
            f"{draft_name} and {target_name} have different tokenizers, so the one cannot draft for the other. "
            "Choose a drafter.model of the same family, or train a head."
        )


class ModelDrafter(BatchedDrafter):
    """Runs the draft model over each level of the tree. A node's note is its index among the pending nodes."""

    name = "model"

    def __init__(self, model: Target, vocab_size: int, pool: SessionPool | None = None) -> None:
        """`vocab_size` is the target's. The two models may pad their vocabularies to different sizes."""
        if not model.verifies_trees:
            raise UserError(f"{model.spec.name} cannot grow trees. Choose a drafter.model that can, such as a Qwen.")
        self.model = model
        self.vocab_size = vocab_size
        self.session = (pool or model.pool()).open()
        self.tokens: list[int] = []
        self.depth = 0

    def observe(self, tokens: list[int], features: Tensor) -> None:
        self.tokens = tokens
        # Its context may end before the target's.
        room = self.model.spec.context - len(tokens)
        self.depth = max(0, min(MAX_DEPTH, room))

    def fork(self, length: int) -> Drafter:
        fork = ModelDrafter(self.model, self.vocab_size, self.session.pool)
        fork.session.inherit(self.session, length)
        return fork

    def catch_up(self) -> None:
        self.session.keep([])
        # The root is read when it is expanded, as its logits are needed then.
        unread = self.tokens[len(self.session.tokens) : -1]
        if self.depth and unread:
            self.session.prefill(self._clamp_ids(unread))
            self.session.expect_branch(len(self.session.tokens))

    @classmethod
    def expand_all(cls, drafters: Sequence[Self], levels: list[list[Node]], count: int) -> list[list[Guesses]]:
        feeds = [drafter._feed(nodes) for drafter, nodes in zip(drafters, levels, strict=True)]
        logprobs, ids = topk_logprobs(drafters[0]._logits(feeds) * SHARPNESS, count)
        rows = zip(ids.tolist(), logprobs.exp().tolist(), strict=True)
        guesses = [list(zip(tokens, probabilities, strict=True)) for tokens, probabilities in rows]
        return split_rows(guesses, [len(nodes) for nodes in levels])

    def sample_chain(self, length: int, sampler: Sampler) -> Tree:
        """A chain drawn from the model's own distribution, as rejection sampling requires."""
        nodes = [Node(self.tokens[-1])]
        distributions = []
        for _ in range(min(length, self.depth)):
            (logits,) = self._logits([self._feed(nodes[-1:])])
            distribution = sampler.draft_distribution(logits)
            distributions.append(distribution)
            nodes.append(Node(sampler.draw(distribution), parent=nodes[-1], source=self.name))
        chain = Tree.of(nodes)
        chain.draft_distributions = distributions
        return chain

    def _logits(self, feeds: list[Feed]) -> Tensor:
        """`[nodes, the target's vocabulary]`"""
        logits = self.session.pool.run(feeds).logits
        # A negative amount of padding cuts off the ids that the target lacks.
        return F.pad(logits, (0, self.vocab_size - logits.shape[1]), value=-torch.inf)

    def _feed(self, nodes: list[Node]) -> Feed:
        """What the draft model reads for one level."""
        session = self.session
        if nodes[0].parent is None:
            # Drop the last round's tree, and commit the tokens that were accepted since, the root last.
            session.rewind(len(self.tokens) - 1)
            nodes[0].notes[self.name] = -1
            return Feed(session, self._clamp_ids(self.tokens[len(session.tokens) :]), logit_rows=1)

        for index, node in enumerate(nodes, start=len(session.pending)):
            node.notes[self.name] = index
        parents = [node.parent.notes[self.name] for node in nodes if node.parent]
        return Feed(session, self._clamp_ids([node.token for node in nodes]), len(nodes), parents)

    def _clamp_ids(self, tokens: list[int]) -> list[int]:
        """An id that the draft model lacks is read as its last one, which can only spoil a guess."""
        last = self.model.spec.vocab_size - 1
        return [min(token, last) for token in tokens]
