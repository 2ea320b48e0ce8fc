"""Drafting with a small language model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.decode.sampling import Sampler
from draftsmith.decode.tree import Drafter, Guesses, Node, Tree
from draftsmith.errors import UserError
from draftsmith.target.chat import Chat
from draftsmith.target.signals import topk_logprobs
from draftsmith.target.target import Target

# The model's own probabilities understate how often its first guess is the target's choice.
SHARPNESS = 2.0


def require_same_tokens(target: Chat, draft: Chat, target_name: str, draft_name: str) -> None:
    ours, theirs = target.tokenizer.get_vocab(), draft.tokenizer.get_vocab()
    # An instruction-tuned model may add a few special tokens to its base model's.
    if len(ours.items() ^ theirs.items()) > min(len(ours) // 100, 64):
        raise UserError(
            f"{draft_name} and {target_name} have different tokenizers, so the one cannot draft for the other. "
            "Choose a drafter.model of the same family, or train a head."
        )


class ModelDrafter(Drafter):
    name = "model"

    def __init__(self, model: Target, vocab_size: int) -> None:
        if model.backend is None:
            raise UserError(f"{model.spec.name} cannot grow trees. Choose a drafter.model with plain attention.")
        self.model, self.vocab_size, self.session = model, vocab_size, model.session()
        self.tokens: list[int] = []
        self.depth = 0

    def observe(self, tokens: list[int], features: Tensor) -> None:
        self.tokens, self.depth = tokens, max(0, min(8, self.model.spec.context - len(tokens)))

    def rewind(self, length: int) -> None:
        self.session.rewind(length)

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self.model.spec.vocab_size - 1) for token in tokens]

    def catch_up(self) -> None:
        self.session.keep([])
        if self.depth and (unread := self.tokens[len(self.session.tokens) : -1]):
            self.session.prefill(self._known(unread))

    def _logits(self, nodes: list[Node]) -> Tensor:
        session = self.session
        if nodes[0].parent is None:
            session.rewind(len(self.tokens) - 1)
            nodes[0].notes[self.name] = -1
            logits = session.prefill(self._known(self.tokens[len(session.tokens) :])).logits
        else:
            for index, node in enumerate(nodes, len(session.pending)):
                node.notes[self.name] = index
            parents = [node.parent.notes[self.name] for node in nodes if node.parent]
            logits = session.verify(self._known([node.token for node in nodes]), parents).logits
        return F.pad(logits, (0, self.vocab_size - logits.shape[1]), value=-torch.inf)

    def expand(self, nodes: list[Node], count: int) -> list[Guesses]:
        logprobs, ids = topk_logprobs(self._logits(nodes) * SHARPNESS, count)
        return [list(zip(*row, strict=True)) for row in zip(ids.tolist(), logprobs.exp().tolist(), strict=True)]

    def sample_chain(self, length: int, sampler: Sampler) -> Tree:
        """A chain drawn from the model's own distribution, as the min(1, p/q) rule requires."""
        nodes, proposals = [Node(self.tokens[-1])], []
        for _ in range(min(length, self.depth)):
            proposals.append(sampler.proposal(self._logits(nodes[-1:])[0]))
            nodes.append(Node(sampler.draw(proposals[-1]), nodes[-1], source=self.name))
        tree = Tree.of(nodes)
        tree.proposals = proposals
        return tree
