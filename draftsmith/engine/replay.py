"""Run the real engine and drafters against a stored answer, with no target. For greedy answers it is exact."""

import numpy as np
import torch
from torch import Tensor

from draftsmith.engine.engine import Engine
from draftsmith.engine.generation import Round
from draftsmith.engine.limits import Limits
from draftsmith.engine.sequence import Sampling, Sequence, Stop
from draftsmith.ops.batch import ForwardBatch, Output, ancestors_of
from draftsmith.ops.kv_cache import Cache, CacheSize
from draftsmith.spec.drafters.base import DraftBatch
from draftsmith.spec.proposer import Proposer
from draftsmith.spec.tree import DraftTree
from draftsmith.target.backends.base import Backend, Caches
from draftsmith.target.vision.spans import without_images
from draftsmith.transfers import send


def replay(proposer: Proposer, tokens: list[int], answer: range, features: Tensor) -> list[Round]:
    """The verification rounds that write the positions `answer` of `tokens`. `features` hold the drafters' taps."""
    engine = Engine(_ReplayBackend(tokens, features), proposer, Limits(sequences=1, tokens=answer.stop))
    sequence = Sequence(without_images(tokens[: answer.start]), Sampling(), Stop(max_length=answer.stop))
    _, *rounds = (round_ for _, round_ in engine.run([sequence]))
    return rounds


def draft_after(proposer: Proposer, tokens: list[int], features: Tensor) -> DraftTree[np.ndarray]:
    """The tree whose root is the last of `tokens`, with `features` for those before it."""
    room = len(tokens) + proposer.shape.size
    engine = Engine(_ReplayBackend(tokens, features), proposer, Limits(sequences=1, tokens=room))
    engine.add(Sequence(without_images(tokens[:-1]), Sampling(), Stop(max_length=room)))
    while not engine.step():
        pass
    layout = engine.scheduler.schedule().layout
    with torch.inference_mode():
        batch = DraftBatch(layout.indices, layout.block_tables, layout.starts)
        engine.history.write(
            "tokens", send(layout.addresses, engine.device), send(np.array(tokens[-1:]), engine.device)
        )
        return proposer.propose(batch, max_depths=np.array([proposer.shape.size])).trees


class _ReplayBackend(Backend):
    """Answers each position of one sequence with the stored next token and features.

    For a node off the stored text that answer is wrong, but the engine never reaches such a node.
    """

    def __init__(self, text: list[int], features: Tensor) -> None:
        self.text = np.array(text)
        self.features = features
        self.device = features.device

    def new_cache(self, size: CacheSize) -> Cache:
        return Cache()

    def forward(self, batch: ForwardBatch, caches: Caches, layers: tuple[int, ...]) -> Output:
        positions = batch.layout.columns
        if batch.parents is not None:
            positions = positions[0] + ancestors_of(batch.parents)[0].sum(1).numpy() - 1
        next_tokens = self.text[positions[batch.layout.logit_rows] + 1]
        # One-hot, and only as wide as these tokens need.
        logits = torch.zeros(len(next_tokens), int(next_tokens.max(initial=0)) + 1)
        logits.numpy()[np.arange(len(logits)), next_tokens] = 1
        return Output(logits, self.features.index_select(0, send(positions, self.device)))
