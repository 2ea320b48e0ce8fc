"""A backend with its caches."""

from collections.abc import Iterator

import numpy as np
import torch

from draftsmith.ops.batch import PREFILL_ROWS, Flags, ForwardBatch, Layout, Output, blocks_for, prefill_chunks
from draftsmith.ops.graphs import Graphs
from draftsmith.ops.kv_cache import CacheSize
from draftsmith.ops.recurrent_state import StateCache
from draftsmith.target.backends.base import Backend, Caches
from draftsmith.target.vision.batch import ImageInputs
from draftsmith.target.vision.spans import Spans, chunk_end, spans_in


class ModelRunner:
    """Runs batches on caches of a fixed size. Features are the entries `layers` of transformers' `hidden_states`."""

    def __init__(self, backend: Backend, layers: tuple[int, ...], size: CacheSize, graphs: bool = True) -> None:
        self.backend = backend
        self.layers = layers
        self.cache = backend.new_cache(size)
        self.states = StateCache(backend.state_shape, size, backend.device) if backend.state_shape else None
        self.graphs = Graphs(backend.device) if graphs and backend.captures else None
        self.images = ImageInputs(backend)

    def run(self, batch: ForwardBatch) -> Output:
        """One pass. Its rows stay in the caches only if they are committed."""
        if self.states:
            self.states.begin(batch.layout)
        return self.backend.forward(batch, Caches(self.cache, self.states, self.graphs), self.layers)

    def commit(self, layout: Layout, kept: Flags | None = None) -> None:
        """Make the `kept` rows of the last pass their sequences' next positions. None keeps all."""
        if kept is not None:
            self.cache.commit(layout, kept)
        if self.states:
            self.states.commit(layout, np.ones(len(layout.columns), dtype=bool) if kept is None else kept)


class StaticRunner(ModelRunner):
    """Needs no scheduler, as each sequence has blocks of its own from the start. For checks and whole documents."""

    def __init__(
        self,
        backend: Backend,
        layers: tuple[int, ...],
        capacities: list[int],
        nodes: int = 1,
        prefill_rows: int = PREFILL_ROWS,
        graphs: bool = False,
    ) -> None:
        """Each sequence has room for its entry of `capacities` in tokens, and then for a tree of `nodes`."""
        blocks = np.array([blocks_for(capacity + nodes) for capacity in capacities])
        super().__init__(backend, layers, CacheSize(len(blocks), int(blocks.sum()), nodes, prefill_rows), graphs)
        self.prefill_rows = prefill_rows
        first_blocks = blocks.cumsum() - blocks
        self.block_tables = first_blocks[:, None] + np.minimum(np.arange(blocks.max()), blocks[:, None] - 1)
        self.lengths = np.zeros(len(blocks), dtype=np.int64)
        self.spans: list[Spans] = [{} for _ in capacities]

    def prefill(self, texts: list[list[int]], logit_counts: list[int] | None = None) -> Output:
        """Append a text to each sequence. Features come for all tokens, and logits for so many last ones, or one."""
        return Output.join(list(self.chunks(texts, logit_counts)))

    @torch.inference_mode()
    def chunks(self, texts: list[list[int]], logit_counts: list[int] | None = None) -> Iterator[Output]:
        """The same, a pass at a time."""
        counts = np.array([len(text) for text in texts])
        wanted = np.minimum(counts, logit_counts or 1)
        whole = Layout(np.arange(len(texts)), self.block_tables, self.lengths, counts, wanted, np.zeros_like(counts))
        tokens = torch.tensor([token for text in texts for token in text])
        for spans, text, length in zip(self.spans, texts, self.lengths.tolist(), strict=False):
            spans |= {length + start: span for start, span in spans_in(text).items()}
        self.lengths = whole.ends
        for chunk in prefill_chunks(
            whole, self.prefill_rows, lambda ends: np.array([*map(chunk_end, self.spans, ends)])
        ):
            chunk_tokens, tokens = tokens.tensor_split([len(chunk.columns)])
            images = [self.spans[index] for index in chunk.indices]
            output = self.run(self.images.add_to(ForwardBatch(chunk, chunk_tokens), images))
            self.commit(chunk)
            yield output

    @torch.inference_mode()
    def verify(self, tokens: list[list[int]], parents: list[int], path: list[int]) -> Output:
        """Run a tree of one shape for each sequence, and commit the nodes on `path`."""
        sizes = np.full(len(tokens), len(parents))
        layout = Layout(np.arange(len(tokens)), self.block_tables, self.lengths, sizes, sizes, sizes)
        batch = ForwardBatch(layout, torch.tensor(tokens).flatten(), torch.tensor([parents] * len(tokens)))
        output = self.run(self.images.add_to(batch, self.spans))
        self.commit(layout, np.tile(np.isin(np.arange(len(parents)), path), len(tokens)))
        self.lengths = self.lengths + len(path)
        return output
