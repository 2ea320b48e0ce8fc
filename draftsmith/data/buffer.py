"""The replay buffer of `data.features=stream`: the signals of the documents that are being trained on."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from draftsmith.data.document import Document
from draftsmith.data.extraction import Extractor
from draftsmith.data.features import FeatureSource
from draftsmith.data.key import INT8
from draftsmith.data.shards import Entry
from draftsmith.data.store import Store, TokenStats
from draftsmith.memory import free_memory
from draftsmith.target.config import SLOW_DEVICES
from draftsmith.target.signals import TargetSignals
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import Target
from draftsmith.transfers import CPU, pinned_for, to_device, to_host

#: So many channels share a scale. A few channels are a hundred times the rest, and must round away only these.
GROUP = 32
#: The default sizes, which hold a little over 128 default batches.
CPU_TOKENS = 2**17
ACCELERATOR_TOKENS = 2**20
MOST_OF_HOST_MEMORY = 0.25
#: More would come out of the KV cache, and slow the writing of answers by more than transfers slow training.
MOST_OF_DEVICE_MEMORY = 0.125


def buffer_bytes(spec: TargetSpec, layers: int, top_k: int) -> int:
    """For each token."""
    values = layers * spec.hidden_size
    return values + 2 * values // math.gcd(GROUP, spec.hidden_size) + (4 + 2) * top_k


def default_buffer_tokens(token_bytes: int, device: torch.device, processes: int) -> int:
    usual = CPU_TOKENS if device.type in SLOW_DEVICES else ACCELERATOR_TOKENS
    return min(usual, int(MOST_OF_HOST_MEMORY * free_memory(CPU) / processes / token_bytes))


class ReplayBuffer(FeatureSource):
    """Holds features in 8 bits. A document that it lacks is read by the target, and held if there is room."""

    def __init__(self, store: Store, target: Target, layers: tuple[int, ...], capacity: int) -> None:
        top_k = store.key["data"]["top_k"]
        # Tokens are read again in the precision that wrote them.
        super().__init__(store, Extractor(target, layers, top_k, store.key["target"]["dtype"] == INT8), target)
        self.capacity = capacity
        self.device = target.device
        size = capacity * buffer_bytes(target.spec, len(layers), top_k)
        place = self.device if size < MOST_OF_DEVICE_MEMORY * free_memory(self.device) else CPU
        group = math.gcd(GROUP, target.spec.hidden_size)
        groups = (capacity, len(layers), target.spec.hidden_size // group)
        self._values = torch.empty(*groups, group, dtype=torch.int8, device=place)
        self._scales = torch.empty(*groups, 1, dtype=torch.bfloat16, device=place)
        # The host reads the teacher too, for a vocabulary or a sampled softmax.
        teacher = (capacity, min(top_k, target.spec.vocab_size))
        self._ids = torch.empty(teacher, dtype=torch.int32)
        self._logprobs = torch.empty(teacher, dtype=torch.float16)
        self._spans: dict[int, slice] = {}
        self._end = 0

    @property
    def has_documents(self) -> bool:
        return bool(self._spans)

    def clear(self) -> None:
        self._spans.clear()
        self._end = 0

    def keep(self, documents: list[Document]) -> None:
        """Hold the signals of those that fit."""
        for document in documents:
            assert document.signals is not None
            features, *teacher = document.signals
            span = slice(self._end, self._end + len(features))
            if span.stop > self.capacity:
                continue
            groups = to_device(features, self.device).unflatten(-1, self._values.shape[2:]).float()
            scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30).bfloat16()
            self._values[span].copy_((groups / scales).round().clamp(-127, 127).to(torch.int8))
            self._scales[span].copy_(scales)
            self._ids[span], self._logprobs[span] = to_host(*teacher)
            self._spans[_key(document)] = span
            self._end = span.stop

    def fetch(self, entries: list[Entry]) -> list[Document]:
        assert self.extractor
        documents = [self.store.read(entry) for entry in entries]
        missing = {_key(one): one for one in documents if _key(one) not in self._spans}
        extracted = dict(zip(missing, self.extractor.extract(list(missing.values())), strict=True))
        self.keep(list(extracted.values()))
        return [self._held(one) if _key(one) in self._spans else extracted[_key(one)] for one in documents]

    def token_stats(self, entries: list[Entry]) -> Iterator[TokenStats]:
        """With the teacher of those that are held."""
        for document in map(self.store.read, entries):
            span = self._spans.get(_key(document), slice(0))
            teacher = (self._ids[span].numpy(), self._logprobs[span].numpy())
            yield TokenStats.of(np.array(document.tokens), np.array(document.loss_mask), *teacher)

    def _held(self, document: Document) -> Document:
        span = self._spans[_key(document)]
        parts = (part[span] for part in (self._values, self._scales, self._ids, self._logprobs))
        values, scales, ids, logprobs = (to_device(pinned_for(part, self.device), self.device) for part in parts)
        features = (values * scales).flatten(2)  # [positions, layers, width]
        return replace(document, signals=TargetSignals(features, ids, logprobs))


def _key(document: Document) -> int:
    """A document is held before it has an entry in the store."""
    return hash((document.row, *document.tokens, *document.loss_mask))
