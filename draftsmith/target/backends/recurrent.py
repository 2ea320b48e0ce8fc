"""The runtime for models that cannot verify a tree: those with Mamba or convolution layers, or with ALiBi."""

import inspect
import itertools

import torch
from transformers import DynamicCache, PreTrainedModel

from draftsmith.target.backends.base import Output
from draftsmith.target.backends.generic import call_model
from draftsmith.target.backends.stacked_cache import stack_caches, unstack_cache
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

    def take_chain(self, feed: Feed, padding: int = 0) -> None:
        """Its tokens become pending, and so does the `padding` after them, which `keep` drops as rejected."""
        if self.pending or feed.parents != list(range(-1, len(feed.tokens) - 1)):
            raise ValueError("This model verifies one chain at a time.")
        self.recording = True
        self.pending = feed.tokens + feed.tokens[-1:] * padding

    def run(self, feed: Feed) -> Output:
        tokens = feed.tokens
        if feed.parents is None:
            self.tokens += tokens
        else:
            self.take_chain(feed)
            _record_past(self.cache, len(tokens))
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
    """Prompts take turns. The chains of a pass go through the model together, while they fit in `batch_span`.

    That is the most rows that the model's cache may have for a sequence, padding included. With 0, all take turns.
    """

    name = "generic (chains)"
    pads_trees = True

    def __init__(self, model: PreTrainedModel, layers: tuple[int, ...], batch_span: int = 0) -> None:
        super().__init__(layers)
        self.model = model
        self.batch_span = batch_span

    def _new_session(self) -> Session:
        return ChainSession(self)

    def run(self, feeds: list[Feed]) -> Output:
        outputs = []
        for are_chains, group in itertools.groupby(feeds, key=_is_chain):
            members = list(group)
            rows = max(len(feed.session.tokens) for feed in members) + max(len(feed.tokens) for feed in members)
            if are_chains and len(members) > 1 and rows <= self.batch_span:
                outputs.append(self._run_together(members))
            else:
                outputs += [_session_of(feed).run(feed) for feed in members]
        return Output.join(outputs)

    def _run_together(self, feeds: list[Feed]) -> Output:
        sessions = [_session_of(feed) for feed in feeds]
        lengths = [len(session.tokens) for session in sessions]
        columns = max(len(feed.tokens) for feed in feeds)
        for session, feed in zip(sessions, feeds, strict=True):
            session.take_chain(feed, padding=columns - len(feed.tokens))

        cache = stack_caches([session.cache for session in sessions], lengths)
        _record_past(cache, columns)
        device = self.model.device
        # [sequences, longest + columns], and below 0 for the padding before a shorter sequence
        positions = torch.tensor(lengths, device=device)[:, None] + torch.arange(-max(lengths), columns, device=device)
        inputs = {"attention_mask": (positions >= 0).long()}
        if "position_ids" in inspect.signature(self.model.forward).parameters:
            inputs["position_ids"] = positions[:, -columns:]
        tokens = torch.tensor([session.pending for session in sessions])
        logits, features = call_model(self.model, tokens, cache, self.layers, columns, **inputs)

        outputs = []
        for row, (session, feed) in enumerate(zip(sessions, feeds, strict=True)):
            unstack_cache(cache, row, session.cache, columns)
            end = row * columns + len(feed.tokens)
            outputs.append(Output(logits[end - feed.logit_rows : end], features[row * columns : end]))
        return Output.join(outputs)

    def keep(self, paths: list[tuple[Session, list[int]]]) -> None:
        for session, path in paths:
            session.keep(path)


def _record_past(cache: DynamicCache, tokens: int) -> None:
    """Older versions of transformers keep no recurrent states, so a model that has such fails its self-check there."""
    keeps_states = hasattr(cache, "get_recurrent_states_to_keep")
    cache.activate_past_recording(**{"recurrent_states_to_keep": tokens} if keeps_states else {})


def _is_chain(feed: Feed) -> bool:
    return feed.parents is not None and bool(feed.session.tokens)


def _session_of(feed: Feed) -> ChainSession:
    assert isinstance(feed.session, ChainSession)
    return feed.session
