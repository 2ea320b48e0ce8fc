"""The target invents and answers prompts with continuous batching, and keeps the features of those same passes."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document
from draftsmith.data.invent import PROMPT_TEMPERATURE, Invention, row_rng
from draftsmith.data.render import MIN_ANSWER_TOKENS
from draftsmith.errors import UserError
from draftsmith.target.signals import TargetSignals, to_signals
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
    spec = target.spec
    keys_and_values = 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim
    bytes_per_sequence = keys_and_values * capacity * target.dtype.itemsize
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


@dataclass
class _Sequence:
    """A row that is being written: its prompt if that is invented, the template's closing, and then its answer."""

    document: Document
    rng: random.Random
    inventing: bool
    closing: deque[int] = field(default_factory=deque)
    """The template's tokens that are still due between an invented prompt and the answer."""
    answer_tokens: int = 0
    finished: bool = False
    signals: list[TargetSignals] = field(default_factory=list)
    """One piece for each pass of the target."""

    def append(self, token: int, in_answer: bool) -> None:
        self.document.tokens.append(token)
        self.document.loss_mask.append(in_answer)
        self.answer_tokens += in_answer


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

    @torch.no_grad()
    def answer(self, prompts: Iterator[NumberedPrompt], out_of_time: Callable[[], bool]) -> Iterator[Document]:
        """Yield documents as they finish. When time is out, answers that are under way are kept as far as they got."""
        max_batch = self._max_batch()
        top_k = max(self.config.top_k, MIN_CANDIDATES)
        # The template's opening is computed once for all prompts. Its last token is left out, so each has one to feed.
        shared_prefix = self.invention.opening[: self.capacity][:-1]
        slots = self.target.slots(max_batch, self.capacity, self.layers, shared_prefix)
        batch: list[_Sequence] = []  # batch[i] lies in slot i
        any_finished = False

        while True:
            if out_of_time() and (any_finished or self._has_enough_to_train(batch)):
                break
            prompt = next(prompts, None) if len(batch) < max_batch else None
            if prompt is not None:
                # Prefill: a free slot takes a new sequence.
                sequence = self._start(*prompt)
                batch.append(sequence)
                self._advance(sequence, to_signals(slots.add(sequence.document.tokens), top_k))
            elif batch:
                # Decode: one more token for every sequence.
                output = slots.step([sequence.document.tokens[-1] for sequence in batch])
                signals = to_signals(output, top_k)
                for slot, sequence in enumerate(batch):
                    self._advance(sequence, signals.rows(slot, slot + 1))
            else:
                break
            # The last sequence moves into a freed slot, so slots are freed from the end.
            for slot in reversed(range(len(batch))):
                if batch[slot].finished:
                    any_finished = True
                    yield self._document_of(batch[slot])
                    slots.remove(slot)
                    batch[slot] = batch[-1]
                    batch.pop()

        for sequence in batch:
            if sequence.document.supervised_tokens:
                yield self._document_of(sequence)

    def _max_batch(self) -> int:
        size = self.config.batch_size or batch_size(self.target, self.capacity)
        return min(size, self.config.rows or size)

    @staticmethod
    def _has_enough_to_train(batch: list[_Sequence]) -> bool:
        return any(sequence.document.supervised_tokens >= MIN_SUPERVISED_TOKENS for sequence in batch)

    def _start(self, row: int, prompt: list[int] | None) -> _Sequence:
        rng = row_rng(self.seed, row)
        tokens = list(prompt) if prompt else self.invention.start(rng)
        document = Document(row, tokens, loss_mask=[False] * len(tokens))
        return _Sequence(document, rng, inventing=prompt is None)

    def _advance(self, sequence: _Sequence, signals: TargetSignals) -> None:
        """Keep the signals of a pass, and append one token."""
        sequence.signals.append(signals)
        candidates = list(zip(signals.teacher_ids[-1].tolist(), signals.teacher_logprobs[-1].tolist(), strict=True))

        if sequence.inventing:
            token = self._next_prompt_token(sequence, candidates)
            if token is not None:
                sequence.append(token, in_answer=False)
                return
            sequence.inventing = False
            sequence.closing.extend(self.invention.closing)
        if sequence.closing:
            sequence.append(sequence.closing.popleft(), in_answer=False)
            return

        token = _sample(candidates, self.config.temperature, sequence.rng)
        sequence.append(token, in_answer=True)
        sequence.finished = (
            token in self.stops
            or sequence.answer_tokens >= self.max_new_tokens
            or len(sequence.document.tokens) >= self.max_length
        )

    def _next_prompt_token(self, sequence: _Sequence, candidates: Candidates) -> int | None:
        """The next token of an invented prompt, or None where it ends."""
        invention = self.invention
        prompt = sequence.document.tokens
        if invention.room(prompt) <= 0:
            return None
        if invention.is_too_short(prompt):
            continuing = [(token, logprob) for token, logprob in candidates if not invention.is_end(token)]
            candidates = continuing or candidates
        token = _sample(candidates, PROMPT_TEMPERATURE, sequence.rng)
        return None if invention.is_end(token) else token

    def _document_of(self, sequence: _Sequence) -> Document:
        """The sequence's document, with its signals if they are to be stored."""
        if self.layers:
            signals = TargetSignals.join(sequence.signals)
            top_k = self.config.top_k  # sampling may have needed more candidates than are stored
            sequence.document.signals = TargetSignals(
                signals.features, signals.teacher_ids[:, :top_k], signals.teacher_logprobs[:, :top_k]
            )
        return sequence.document
