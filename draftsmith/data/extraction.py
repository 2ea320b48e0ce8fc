"""Run the target over whole documents, many in each pass, and leave their signals on its device."""

from dataclasses import replace

import torch

from draftsmith.data.document import Document
from draftsmith.ops.batch import PREFILL_ROWS
from draftsmith.target.runner import StaticRunner
from draftsmith.target.signals import teacher_of, with_untaught_start
from draftsmith.target.target import Target

#: The rows of a pass on an accelerator. They bound the memory of masks and activations.
PASS_ROWS = 8192
#: A pass makes at most about this many logits, which in bfloat16 take 2 GB.
PASS_LOGITS = 2**30


class Extractor:
    """Extracts the target's hidden states and likeliest tokens."""

    def __init__(self, target: Target, layers: tuple[int, ...], top_k: int, in_int8: bool = False) -> None:
        self.backend = target.data_backend() if in_int8 else target.backend
        self.layers = layers
        self.top_k = top_k
        # A CPU gains nothing from larger passes, and a hybrid's pending updates outweigh its keys by far.
        is_small = target.device.type == "cpu" or self.backend.state_shape
        self.pass_rows = PREFILL_ROWS if is_small else min(PASS_ROWS, PASS_LOGITS // target.spec.vocab_size)

    def extract(self, documents: list[Document]) -> list[Document]:
        """Copies of the documents, with their signals."""
        copies = [replace(document) for document in documents]
        # Documents of like length share a pass, so that attention pads little.
        group: list[Document] = []
        for document in sorted(copies, key=lambda one: -len(one.tokens)):
            if group and sum(len(one.tokens) for one in (*group, document)) > self.pass_rows:
                self._add_signals(group)
                group = []
            group.append(document)
        if group:
            self._add_signals(group)
        return copies

    @torch.no_grad()
    def _add_signals(self, documents: list[Document]) -> None:
        texts = [document.tokens[:-1] for document in documents]
        lengths = [len(text) for text in texts]
        # The prompt is never supervised, so only its last position needs a teacher.
        taught = [len(document.tokens) - document.loss_mask.index(True, 1) for document in documents]
        runner = StaticRunner(self.backend, self.layers, lengths, prefill_rows=self.pass_rows)
        pieces = [
            (output.features.bfloat16(), *teacher_of(output.logits, self.top_k))
            for output in runner.chunks(texts, taught)
        ]
        features, ids, logprobs = (torch.cat(parts) for parts in zip(*pieces, strict=True))
        for document, *signals in zip(
            documents, features.split(lengths), ids.split(taught), logprobs.split(taught), strict=True
        ):
            document.signals = with_untaught_start(*signals)
