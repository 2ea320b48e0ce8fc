"""Where training gets the target's hidden states and likeliest tokens from."""

from collections.abc import Callable, Iterator

import numpy as np

from draftsmith.data.document import Document
from draftsmith.data.extraction import Extractor
from draftsmith.data.shards import Entry, read_spans
from draftsmith.data.store import Store, TokenStats
from draftsmith.data.vllm_features import VllmExtractor
from draftsmith.errors import UserError
from draftsmith.target.info import TargetInfo
from draftsmith.target.spec import SharedEmbeddings
from draftsmith.target.target import Target


class FeatureSource:
    """Gives a store's documents with their signals: from its shards or, if they hold only tokens, from `extractor`."""

    def __init__(
        self, store: Store, extractor: Extractor | VllmExtractor | None = None, target: TargetInfo | None = None
    ) -> None:
        self.store = store
        self.extractor = extractor
        self.target = target
        #: The indices into `hidden_states` that features hold, ascending. The last is the final state.
        self.layers = (extractor or store).layers
        #: Whether fetching keeps the training device busy. If not, another thread may do it meanwhile.
        self.runs_target = isinstance(extractor, Extractor)

    def shared_embeddings(self) -> SharedEmbeddings:
        return self.target.frozen if self.target else self.store.frozen()

    def fetch(self, entries: list[Entry]) -> list[Document]:
        documents = [self.store.read(entry) for entry in entries]
        return self.extractor.extract(documents) if self.extractor else documents

    def token_stats(self, entries: list[Entry]) -> Iterator[TokenStats]:
        """In the entries' order. Neighbours in one shard are read together."""
        for tokens, loss_mask, *teacher in read_spans(self.store.folder, entries, self.store.signal_names[1:]):
            ids, logprobs = teacher or np.zeros((2, 1, 0))  # [length, top_k]
            yield TokenStats.of(tokens, loss_mask, ids[:-1], logprobs[:-1])  # The last repeats the one before it.


def open_features(store: Store, taps: tuple[int, ...], load_target: Callable[[], Target]) -> FeatureSource:
    """The source for a head that reads the layers `taps`. The target is loaded only if it is needed."""
    if not store.layers:
        target = load_target()
        layers = tuple(sorted({*taps, store.spec.num_layers}))
        return FeatureSource(store, Extractor(target, layers, store.key["data"]["top_k"]), target)
    if missing := set(taps) - set(store.layers):
        raise UserError(
            f"The head reads layers {sorted(missing)}, and {store.folder} holds only {list(store.layers)}. "
            "Choose another data.store or output_dir, or use data.features=stream."
        )
    return FeatureSource(store)
