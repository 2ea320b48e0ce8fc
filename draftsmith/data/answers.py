"""The target synthesises and answers prompts in the engine, which keeps the features of those same passes."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator

from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.document import Document
from draftsmith.data.sizes import row_tokens
from draftsmith.data.synthesis import MIN_CANDIDATES, PROMPT_TEMPERATURE, Synthesizer, row_rng
from draftsmith.engine.capture import Capture
from draftsmith.engine.engine import Engine
from draftsmith.engine.grammar import Grammar
from draftsmith.engine.limits import Limits, fit_limits
from draftsmith.engine.sequence import Sampling, Sequence, Stop
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.proposer import Proposer
from draftsmith.target.config import SLOW_DEVICES
from draftsmith.target.target import Target

NumberedPrompt = tuple[int, list[int] | None]
"""A row's number and its prompt, or None if that is to be synthesised."""

MAX_GPU_BATCH = 256
MAX_CPU_BATCH = 48
#: A model without grouped keys needs this much for a batch that keeps 8-bit products busy.
CPU_KV_CACHE_BYTES = 3_000_000_000


class _Example(Sequence):
    """A prompt and its answer. A synthetic prompt is sampled span by span, with given tokens between the spans."""

    def __init__(self, row: int, prompt: list[int] | None, answerer: "Answerer") -> None:
        self.row = row
        self.answerer = answerer
        rng = row_rng(answerer.seed, row)
        #: Those still to come. With none, the answer is under way.
        self.spans = deque(answerer.synthesizer.spans(prompt, rng))
        self.seed = rng.getrandbits(64)
        #: For each token before those that are being sampled, whether it is supervised.
        self.loss_mask: list[bool] = []
        super().__init__([], Sampling(), Stop(0))
        self._begin_span()
        self.prompt_length = len(self.tokens)

    @property
    def answer_tokens(self) -> int:
        return 0 if self.spans else len(self.tokens) - len(self.loss_mask)

    def finish(self, reason: str) -> None:
        if not self.spans:
            super().finish(reason)
            return
        if reason == "stop":
            self.tokens.pop()  # The token that ends a span is not kept.
        self._begin_span()

    def _begin_span(self) -> None:
        """Force its given tokens, and set how those after them are sampled."""
        answerer, config = self.answerer, self.answerer.config
        given, most, least = self.spans.popleft()
        self.loss_mask += [True] * (len(self.tokens) - len(self.loss_mask)) + [False] * len(given)
        self.tokens += given
        start = len(self.tokens)
        ends = answerer.synthesizer.end_tokens if self.spans else answerer.stops
        self.stop = Stop(min(config.max_length, start + most), ends, min_length=start + least)
        self.sampling = Sampling(
            grammar=None if self.spans else answerer.grammar_of(self.row, self.tokens),
            temperature=PROMPT_TEMPERATURE if self.spans else config.temperature,
            top_k=max(config.top_k, MIN_CANDIDATES),
            seed=self.seed,
        )

    def document(self) -> Document:
        """With its signals, if they are to be stored."""
        loss_mask = self.loss_mask + [True] * (len(self.tokens) - len(self.loss_mask))
        return Document(self.row, self.tokens, loss_mask, self.signals())


class Answerer:
    """Writes documents with the local target. With `layers`, they come with their signals."""

    def __init__(
        self,
        target: Target,
        config: ResolvedDataConfig,
        layers: tuple[int, ...],
        seed: int,
        grammar_of: Callable[[int, list[int]], Grammar | None] = lambda row, prompt: None,
    ) -> None:
        self.target = target
        self.grammar_of = grammar_of
        self.config = config
        self.layers = layers
        self.seed = seed
        self.stops = target.stop_tokens
        self.synthesizer = Synthesizer(target.chat, self.stops, config)

    def answer(self, prompts: Iterator[NumberedPrompt], out_of_time: Callable[[], bool]) -> Iterator[Document]:
        """Yield documents as they finish. When time is out, answers that are under way are kept as far as they got.

        However short the budget, one answer is finished, as a head is scored only on whole ones.
        """
        engine = self._new_engine()
        under_way: dict[Sequence, _Example] = {}
        any_finished = False
        while not (out_of_time() and (any_finished or under_way)):
            for row, prompt in itertools.islice(prompts, engine.limits.sequences - len(under_way)):
                example = _Example(row, prompt, self)
                under_way[example] = example
                engine.add(example)
                if out_of_time():
                    break
            if not under_way:
                break
            for document in _step(engine, under_way):
                any_finished = True
                yield document

        spared = None if any_finished else max(under_way.values(), key=lambda one: one.answer_tokens, default=None)
        for sequence in under_way.keys() - {spared}:
            engine.abort(sequence)
        while engine.busy:
            yield from _step(engine, under_way)
        for document in map(_Example.document, under_way.values()):
            if document.supervised_tokens:
                end = document.last_answer.stop  # Given tokens after that have not been prefilled yet.
                signals = document.signals and document.signals.rows(0, end - 1)
                yield Document(document.row, document.tokens[:end], document.loss_mask[:end], signals, cut=True)

    def _new_engine(self) -> Engine:
        """It has no drafters: a full batch leaves no arithmetic to spare for drafts."""
        backend = self.target.data_backend() if self.config.may_use_int8 else self.target.backend
        engine = Engine(backend, Proposer([], TreeConfig(1)), self.limits(), Capture(self.layers, self.config.top_k))
        engine.use_round_graphs(at_once=False)
        return engine

    def limits(self) -> Limits:
        """The sequences share the cache, so their number goes by typical ones. If too many grow long, one waits."""
        device = self.target.device.type
        config = self.config
        most = config.batch_size or (MAX_CPU_BATCH if device in SLOW_DEVICES else MAX_GPU_BATCH)
        max_bytes = CPU_KV_CACHE_BYTES if device == "cpu" and not config.batch_size else float("inf")
        most = min(most, config.rows or most)
        fitted = fit_limits([self.target], most, config.max_length, layers=len(self.layers), max_bytes=max_bytes)
        # The tokens of KV cache that a sequence is expected to hold. Most synthetic prompts are short.
        is_short = device != "cpu" or not any(source.path for source in config.sources)
        typical = row_tokens(config) if is_short else config.max_length
        sequences = fitted.sequences if config.batch_size else min(fitted.sequences, fitted.tokens // typical)
        return Limits(max(1, sequences), max(fitted.tokens, config.max_length))


def _step(engine: Engine, under_way: dict[Sequence, _Example]) -> Iterator[Document]:
    """One pass of the target, and the documents that it finishes."""
    for sequence, _ in engine.step():
        if sequence.error:
            raise sequence.error
        if sequence.finish_reason:
            yield under_way.pop(sequence).document()
