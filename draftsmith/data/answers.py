"""The target invents and answers prompts with continuous batching, and keeps the features of those same passes."""

import math
import random
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

import torch

from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document
from draftsmith.data.invent import Invention
from draftsmith.errors import UserError
from draftsmith.target.signals import TargetSignals, to_signals
from draftsmith.target.target import Target

Job = tuple[int, list[int] | None]  # a row, and its prompt unless that is to be invented
Candidates = list[tuple[int, float]]
SAMPLED_CANDIDATES = 32
LEAST_INVENTED = 4
LEAST_PAIRS = 8  # however short the budget, one answer gets this far


def _draw(candidates: Candidates, temperature: float, chance: random.Random) -> int:
    if temperature == 0:
        return candidates[0][0]
    weights = [math.exp((logprob - candidates[0][1]) / temperature) for _, logprob in candidates]
    return chance.choices(candidates, weights)[0][0]


@dataclass
class _Live:
    document: Document
    script: Generator[None, Candidates, None]
    pieces: list[TargetSignals] = field(default_factory=list)


def batch_size(target: Target, capacity: int) -> int:
    """As many sequences as a cautious share of memory can cache."""
    spec = target.spec
    per_slot = 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim * capacity * target.dtype.itemsize
    if target.device.type == "cuda":
        return max(1, min(256, torch.cuda.mem_get_info(target.device)[0] // 2 // per_slot))
    return max(1, min(48, 1_200_000_000 // per_slot))


class Answerer:
    def __init__(self, target: Target, config: DataConfig, layers: tuple[int, ...], seed: int) -> None:
        assert config.max_length and config.max_new_tokens
        self.target, self.config, self.layers, self.seed = target, config, layers, seed
        self.max_length, self.max_new_tokens, self.stops = config.max_length, config.max_new_tokens, target.stop_tokens
        self.invention = invention = Invention(target.chat, self.stops, min(self.max_length, self.max_new_tokens))
        invented = len(invention.opening) + invention.longest + len(invention.closing)
        inventing = [source.path is None for source in config.sources]
        if any(inventing) and invented + 2 > self.max_length:
            raise UserError(
                f"Invented prompts need {invented + 2} tokens with this chat template. Raise data.max_length."
            )
        self.capacity = min(self.max_length, invented + self.max_new_tokens) if all(inventing) else self.max_length

    def _script(self, document: Document, invent: bool, chance: random.Random) -> Generator[None, Candidates, None]:
        """Receives the target's candidates after each token, and appends the next token."""

        def append(token: int, written: bool) -> None:
            document.tokens.append(token)
            document.loss_mask.append(written)

        candidates, invention = (yield), self.invention
        if invent:
            while (length := len(document.tokens) - len(invention.opening)) < invention.longest:
                words = [candidate for candidate in candidates if candidate[0] not in invention.enders]
                token = _draw(words if length < LEAST_INVENTED and words else candidates, 1.0, chance)
                if token in invention.enders:
                    break
                append(token, False)
                candidates = yield
            for token in invention.closing:
                append(token, False)
                candidates = yield
        end = min(self.max_length, len(document.tokens) + self.max_new_tokens)
        while True:
            append(_draw(candidates, self.config.temperature, chance), True)
            if document.tokens[-1] in self.stops or len(document.tokens) >= end:
                return
            candidates = yield

    def _start(self, row: int, prompt: list[int] | None) -> _Live:
        chance = self.invention.chance(self.seed, row)
        tokens = list(prompt or self.invention.start(chance))
        document = Document(row, tokens, [False] * len(tokens))
        live = _Live(document, self._script(document, prompt is None, chance))
        next(live.script)
        return live

    def _advance(self, live: _Live, piece: TargetSignals) -> bool:
        """Returns whether the row goes on."""
        live.pieces.append(piece)
        try:
            live.script.send(
                list(zip(piece.teacher_ids[-1].tolist(), piece.teacher_logprobs[-1].tolist(), strict=True))
            )
        except StopIteration:
            return False
        return True

    def _finish(self, live: _Live) -> Document:
        if self.layers:
            features, *teacher = TargetSignals.join(live.pieces)
            live.document.signals = TargetSignals(features, *(part[:, : self.config.top_k] for part in teacher))
        return live.document

    @torch.no_grad()
    def answer(self, jobs: Iterator[Job], out_of_time: Callable[[], bool]) -> Iterator[Document]:
        """Yield documents as they finish. When time is out, answers that are under way are kept as far as they got."""
        count = self.config.batch_size or batch_size(self.target, self.capacity)
        count, top_k = min(count, self.config.rows or count), max(self.config.top_k, SAMPLED_CANDIDATES)
        slots = self.target.slots(count, self.capacity, self.layers, self.invention.opening[: self.capacity][:-1])
        batch: list[_Live] = []
        usable = False
        while not (out_of_time() and (usable or any(live.document.supervised_tokens >= LEAST_PAIRS for live in batch))):
            if len(batch) < count and (job := next(jobs, None)):
                batch.append(self._start(*job))
                piece = to_signals(slots.add(batch[-1].document.tokens), top_k)
                ended = [] if self._advance(batch[-1], piece) else [len(batch) - 1]
            elif batch:
                pieces = to_signals(slots.step([live.document.tokens[-1] for live in batch]), top_k)
                ended = [i for i, live in enumerate(batch) if not self._advance(live, pieces.rows(i, i + 1))]
            else:
                return
            for index in reversed(ended):
                usable = True
                yield self._finish(batch[index])
                slots.remove(index)
                batch[index] = batch[-1]
                batch.pop()
        yield from (self._finish(live) for live in batch if live.document.supervised_tokens)
