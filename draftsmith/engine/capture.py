"""What an engine keeps for training. It stays on the device, by block, until its sequence leaves the batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftsmith.engine.sequence import Sequence
from draftsmith.ops.batch import Integers, Layout, blocks_for
from draftsmith.spec.drafters.base import History
from draftsmith.target.signals import TargetSignals, teacher_of
from draftsmith.transfers import send, to_host


class Capture(NamedTuple):
    """These hidden states, and the `top_k` likeliest tokens."""

    layers: tuple[int, ...]
    top_k: int


class FeatureCapture:
    """The features are in the history already. This adds the teacher's tokens, and hands both to the sequences."""

    def __init__(self, capture: Capture, history: History, device: torch.device) -> None:
        self.top_k = capture.top_k
        self.history = history
        self.device = device
        places = np.array([history.layers.index(layer) for layer in capture.layers])
        self._places = None if history.layers == capture.layers else send(places, device)

    def add(self, addresses: Tensor, taught: Integers | None, logits: Tensor) -> None:
        """`logits` are those at the addresses `taught`, or at all. Those whose next token was given get zeros."""
        for name, rows in zip(("teacher_ids", "teacher_logprobs"), teacher_of(logits, self.top_k), strict=True):
            if taught is not None and len(rows) < len(addresses):
                rows = rows.new_zeros(len(addresses), rows.shape[1]).index_copy_(0, send(taught, self.device), rows)
            self.history.write(name, addresses, rows)

    def collect(self, sequences: list[Sequence], block_tables: Integers) -> None:
        """Bring to the host, in one transfer, what these sequences have not been given yet."""
        facts = [(one.index, one.captured_length, min(one.computed, len(one.tokens) - 1)) for one in sequences]
        indices, starts, ends = np.array(facts).T
        counts = (ends - starts).clip(min=0)
        if not counts.any():
            return
        layout = Layout(indices, block_tables[indices, : blocks_for(ends.max())], starts, counts, counts, 0 * counts)
        addresses = send(layout.addresses, self.device)
        features, ids, logprobs = (self.history.read(name, addresses) for name in TargetSignals._fields)
        if self._places is not None:
            features = features.index_select(1, self._places)
        pieces = (part.split(counts.tolist()) for part in to_host(features.bfloat16(), ids, logprobs))
        for sequence, *parts in zip(sequences, *pieces, strict=True):
            # Copies, so that one long-lived sequence does not keep the others' alive.
            signals = TargetSignals(*(part.clone() for part in parts))
            # A shared prefix may have been another sequence's answer, whose teacher must not show.
            in_prompt = max(0, sequence.prompt_length - 1 - sequence.captured_length)
            signals.teacher_ids[:in_prompt] = 0
            signals.teacher_logprobs[:in_prompt] = 0
            sequence.captured.append(signals)
            sequence.captured_length += len(signals.features)
