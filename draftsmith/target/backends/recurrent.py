"""The runtime for models that cannot verify a tree: those with recurrent layers, or with ALiBi."""

import torch
from transformers import DynamicCache, PreTrainedModel

from draftsmith.target.backends.base import Output
from draftsmith.target.backends.generic import call_model
from draftsmith.target.session import Feed, Session, SessionPool


class ChainSession(Session):
    """Verifies one chain at a time, through the model's own cache and masks."""

    def __init__(self, pool: "ChainPool") -> None:
        super().__init__(pool)
        self.model = pool.model
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.tokens = []
        self.pending = []
        self.cache = DynamicCache(config=self.model.config)
        # Whether the cache keeps the state after each token, so that it can return to one.
        self.recording = False

    def run(self, feed: Feed) -> Output:
        tokens = feed.tokens
        if feed.parents is None:
            self.tokens += tokens
        elif self.pending or feed.parents != list(range(-1, len(tokens) - 1)):
            raise ValueError("This model verifies one chain at a time.")
        else:
            self.cache.activate_past_recording(recurrent_states_to_keep=len(tokens))
            self.recording = True
            self.pending = list(tokens)
        output = call_model(self.model, torch.tensor([tokens]), self.cache, self.pool.layers, feed.logit_rows)
        if self.recording and not self.pending:
            self.cache.crop(0)  # This removes no token, and drops the recorded states.
        return output

    def keep(self, path: list[int]) -> None:
        rejected = len(self.pending) - len(path)
        self.cache.crop(-rejected)
        self.tokens += self.pending[: len(path)]
        self.pending = []

    def rewind(self, length: int) -> None:
        # A recurrent state cannot be wound back.
        if self.pending or length < len(self.tokens):
            self._start_afresh()


class ChainPool(SessionPool):
    """Such a model cannot share a pass between sequences of different lengths, so they take turns."""

    name = "generic (chains)"

    def __init__(self, model: PreTrainedModel, layers: tuple[int, ...]) -> None:
        super().__init__(layers)
        self.model = model

    def _new_session(self) -> Session:
        return ChainSession(self)

    def run(self, feeds: list[Feed]) -> Output:
        outputs = []
        for feed in feeds:
            assert isinstance(feed.session, ChainSession)
            outputs.append(feed.session.run(feed))
        return Output.join(outputs)

    def keep(self, paths: list[tuple[Session, list[int]]]) -> None:
        for session, path in paths:
            session.keep(path)
