"""The target invents and answers prompts in the engine, which keeps the features of those same passes."""

import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document
from draftsmith.data.invent import PROMPT_TEMPERATURE, Invention, row_rng
from draftsmith.data.render import MIN_ANSWER_TOKENS
from draftsmith.decode.config import TreeConfig
from draftsmith.decode.engine import Engine
from draftsmith.decode.proposer import TreeProposer
from draftsmith.decode.sampling import PassLogits, Sampler, Stop
from draftsmith.decode.scheduler import Limits
from draftsmith.decode.sequence import Capture, Sequence
from draftsmith.errors import UserError
from draftsmith.target.cache import bytes_per_token
from draftsmith.target.signals import TargetSignals
from draftsmith.target.target import Target

NumberedPrompt = tuple[int, list[int] | None]
"""A row's number and its prompt, or None if that is to be invented."""
Candidates = list[tuple[int, float]]
"""The likeliest next tokens with their log-probabilities, best first."""

MIN_CANDIDATES = 32  # sampling draws from this many tokens, or from data.top_k if that is more
MIN_SUPERVISED_TOKENS = 8  # however short the budget, one answer gets this far
MAX_GPU_BATCH = 256
MAX_CPU_BATCH = 48
CPU_KV_CACHE_BYTES = 1_200_000_000


def batch_size(target: Target, capacity: int) -> int:
    """As many sequences of `capacity` tokens as a cautious share of memory can cache."""
    bytes_per_sequence = capacity * bytes_per_token(target.spec, target.dtype)
    if target.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(target.device)
        size = min(MAX_GPU_BATCH, free_bytes // 2 // bytes_per_sequence)
    else:
        size = min(MAX_CPU_BATCH, CPU_KV_CACHE_BYTES // bytes_per_sequence)
    return max(1, size)


def _sample(candidates: Candidates, temperature: float, rng: random.Random) -> int:
    best_token, best_logprob = candidates[0]
    if temperature == 0:
        return best_token
    weights = [math.exp((logprob - best_logprob) / temperature) for _, logprob in candidates]
    token, _ = rng.choices(candidates, weights)[0]
    return token


class _Writer(Sampler):
    """Chooses a row's tokens: its prompt if that is invented, the template's closing, and then its answer."""

    def __init__(self, row: int, rng: random.Random, temperature: float, invention: Invention | None) -> None:
        """`invention` is given if the prompt is to be invented."""
        super().__init__(temperature=temperature)
        self.row = row
        self.rng = rng
        self.invention = invention
        #: The template's tokens that are still due between an invented prompt and the answer.
        self.closing: deque[int] = deque()
        self.answer_tokens = 0

    def choose(self, logits: PassLogits, row: int, history: list[int], draw: Callable[[Tensor], int]) -> int:
        candidates = logits.candidates(row)
        if self.invention:
            token = self._next_prompt_token(self.invention, history, candidates)
            if token is not None:
                return token
            self.closing.extend(self.invention.closing)
            self.invention = None
        if self.closing:
            return self.closing.popleft()
        self.answer_tokens += 1
        return _sample(candidates, self.temperature, self.rng)

    def _next_prompt_token(self, invention: Invention, prompt: list[int], candidates: Candidates) -> int | None:
        """The next token of an invented prompt, or None where it ends."""
        if invention.room(prompt) <= 0:
            return None
        if invention.is_too_short(prompt):
            continuing = [(token, logprob) for token, logprob in candidates if not invention.is_end(token)]
            candidates = continuing or candidates
        token = _sample(candidates, PROMPT_TEMPERATURE, self.rng)
        return None if invention.is_end(token) else token


class _AnswerStop(Stop):
    """Only the answer counts: an invented prompt ends with a stop token too."""

    def __init__(self, writer: _Writer, max_length: int, max_new_tokens: int, stops: set[int]) -> None:
        super().__init__(max_length, stops)
        self.writer = writer
        self.max_new_tokens = max_new_tokens

    def reason(self, tokens: list[int]) -> str | None:
        if not self.writer.answer_tokens:
            return None
        return super().reason(tokens) or ("length" if self.writer.answer_tokens >= self.max_new_tokens else None)


class Answerer:
    """Writes documents with the local target. With `layers`, they come with their signals."""

    def __init__(self, target: Target, config: DataConfig, layers: tuple[int, ...], seed: int) -> None:
        assert config.max_length and config.max_new_tokens, "The lengths come from DataConfig.sized_for."
        self.target = target
        self.config = config
        self.layers = layers
        self.seed = seed
        self.max_length = config.max_length
        self.max_new_tokens = config.max_new_tokens
        self.stops = target.stop_tokens
        self.invention = Invention(target.chat, self.stops, min(self.max_length, self.max_new_tokens))

        invented = [source.path is None for source in config.sources]
        needed = self.invention.max_prompt_length + MIN_ANSWER_TOKENS
        if any(invented) and needed > self.max_length:
            raise UserError(f"Invented prompts need {needed} tokens with this chat template. Raise data.max_length.")
        # The tokens of KV cache for each sequence. Invented prompts are short, so more of them fit in a batch.
        self.capacity = self.max_length
        if all(invented):
            self.capacity = min(self.max_length, self.invention.max_prompt_length + self.max_new_tokens)

    def answer(self, prompts: Iterator[NumberedPrompt], out_of_time: Callable[[], bool]) -> Iterator[Document]:
        """Yield documents as they finish. When time is out, answers that are under way are kept as far as they got."""
        engine = self._new_engine()
        under_way: dict[Sequence, _Writer] = {}
        any_finished = False
        while not (out_of_time() and (any_finished or _has_enough_to_train(under_way.values()))):
            for row, prompt in itertools.islice(prompts, engine.limits.sequences - len(under_way)):
                sequence, writer = self._start(row, prompt)
                under_way[sequence] = writer
                engine.add(sequence)
            if not under_way:
                break
            for sequence, _ in engine.step():
                if sequence.error:
                    raise sequence.error
                if sequence.finished:
                    any_finished = True
                    yield self._document_of(sequence, under_way.pop(sequence))

        for sequence, writer in under_way.items():
            # A label needs a root before it that the assistant wrote too.
            if writer.answer_tokens > 1:
                yield self._document_of(sequence, writer)

    def _new_engine(self) -> Engine:
        """It has no drafters: a full batch leaves no arithmetic to spare for drafts."""
        size = self.config.batch_size or batch_size(self.target, self.capacity)
        size = min(size, self.config.rows or size)
        pool = self.target.pool(self.layers, for_data=True)
        with torch.inference_mode():
            pool.reserve(size * self.capacity)
        capture = Capture(self.layers, top_k=max(self.config.top_k, MIN_CANDIDATES))
        return Engine(pool, TreeProposer([], TreeConfig(nodes=1)), Limits(sequences=size), capture)

    def _start(self, row: int, prompt: list[int] | None) -> tuple[Sequence, _Writer]:
        rng = row_rng(self.seed, row)
        tokens = list(prompt) if prompt else self.invention.start(rng)
        writer = _Writer(row, rng, self.config.temperature, self.invention if prompt is None else None)
        stop = _AnswerStop(writer, self.max_length, self.max_new_tokens, set(self.stops))
        return Sequence(tokens, writer, stop), writer

    def _document_of(self, sequence: Sequence, writer: _Writer) -> Document:
        """The sequence's document, with its signals if they are to be stored."""
        prompt_length = len(sequence.tokens) - writer.answer_tokens
        document = Document(writer.row, sequence.tokens, [False] * prompt_length + [True] * writer.answer_tokens)
        signals = sequence.signals()
        if signals:
            top_k = self.config.top_k  # sampling may have needed more candidates than are stored
            document.signals = TargetSignals(
                signals.features, signals.teacher_ids[:, :top_k], signals.teacher_logprobs[:, :top_k]
            )
        return document


def _has_enough_to_train(writers: Iterable[_Writer]) -> bool:
    return any(writer.answer_tokens > MIN_SUPERVISED_TOKENS for writer in writers)
