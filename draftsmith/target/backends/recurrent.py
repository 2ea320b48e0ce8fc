"""The runtime for models that cannot verify a tree: those with recurrent layers, or with ALiBi."""

import torch
from transformers import DynamicCache, PreTrainedModel

from draftsmith.target.backends.base import Output
from draftsmith.target.backends.generic import call_model
from draftsmith.target.session import Session


class ChainSession(Session):
    """Verifies one chain at a time, through the model's own cache and masks."""

    name = "generic (chains)"

    def __init__(self, model: PreTrainedModel, layers: tuple[int, ...]) -> None:
        super().__init__(layers)
        self.model = model
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.tokens = []
        self.pending = []
        self.cache = DynamicCache(config=self.model.config)
        # Whether the cache keeps the state after each token, so that it can return to one.
        self.recording = False

    def _append(self, tokens: list[int], logit_rows: int) -> Output:
        output = call_model(self.model, torch.tensor([tokens]), self.cache, self.layers, logit_rows)
        if self.recording:
            self.cache.crop(0)  # This removes no token, and drops the recorded states.
        return output

    def verify(self, tokens: list[int], parents: list[int]) -> Output:
        is_chain = parents == list(range(-1, len(tokens) - 1))
        if self.pending or not is_chain:
            raise ValueError("This model verifies one chain at a time.")
        self.cache.activate_past_recording(recurrent_states_to_keep=len(tokens))
        self.recording = True
        self.pending = list(tokens)
        return call_model(self.model, torch.tensor([tokens]), self.cache, self.layers, logit_rows=len(tokens))

    def keep(self, path: list[int]) -> None:
        rejected = len(self.pending) - len(path)
        self.cache.crop(-rejected)
        self.tokens += self.pending[: len(path)]
        self.pending = []

    def rewind(self, length: int) -> None:
        # A recurrent state cannot be wound back.
        if self.pending or length < len(self.tokens):
            self._start_afresh()
