"""Where training gets the target's hidden states and likeliest tokens from."""

from collections.abc import Callable
from typing import Protocol

from draftsmith.data.annotation import Annotator
from draftsmith.data.document import Document
from draftsmith.data.store import Entry, Store
from draftsmith.data.vllm_features import VllmAnnotator
from draftsmith.errors import UserError
from draftsmith.target.spec import SharedEmbeddings
from draftsmith.target.target import Target


class FeatureSource(Protocol):
    """Gives a store's documents their signals."""

    #: The indices into `hidden_states` that features hold, ascending. The last is the final state.
    layers: tuple[int, ...]
    #: Whether fetching keeps the training device busy. If not, another thread may do it meanwhile.
    runs_target: bool

    def shared_embeddings(self) -> SharedEmbeddings: ...

    def fetch(self, entries: list[Entry]) -> list[Document]:
        """The documents, each with its `signals`."""
        ...


class StoredFeatures:
    """Reads signals from the store's shards. The target is not loaded."""

    runs_target = False

    def __init__(self, store: Store) -> None:
        self.store = store
        self.layers = store.layers

    def shared_embeddings(self) -> SharedEmbeddings:
        return self.store.frozen()

    def fetch(self, entries: list[Entry]) -> list[Document]:
        return [self.store.read(entry) for entry in entries]


class LocalFeatures:
    """Runs the target on each batch, for a store that holds only tokens. The signals stay on its device."""

    runs_target = True

    def __init__(self, store: Store, target: Target, taps: tuple[int, ...]) -> None:
        self.store = store
        self.target = target
        self.layers = tuple(sorted({*taps, store.spec.num_layers}))
        self.annotator = Annotator(target, self.layers, store.key["data"]["top_k"])

    def shared_embeddings(self) -> SharedEmbeddings:
        return self.target.frozen

    def fetch(self, entries: list[Entry]) -> list[Document]:
        return self.annotator.annotate([self.store.read(entry) for entry in entries])


class ServedFeatures:
    """Has a vLLM server read each batch, for a store that holds only tokens. No layer of the target is loaded."""

    runs_target = False

    def __init__(self, store: Store, annotator: VllmAnnotator) -> None:
        self.store = store
        self.annotator = annotator
        self.layers = annotator.layers

    def shared_embeddings(self) -> SharedEmbeddings:
        return self.annotator.final.info.frozen

    def fetch(self, entries: list[Entry]) -> list[Document]:
        return self.annotator.annotate([self.store.read(entry) for entry in entries])


def open_features(store: Store, taps: tuple[int, ...], load_target: Callable[[], Target]) -> FeatureSource:
    """The source for a head that reads the layers `taps`. The target is loaded only if it is needed."""
    if not store.layers:
        return LocalFeatures(store, load_target(), taps)
    if missing := set(taps) - set(store.layers):
        raise UserError(
            f"The head reads layers {sorted(missing)}, and {store.folder} holds only {list(store.layers)}. "
            "Choose another data.store or output_dir, or use data.features=online."
        )
    return StoredFeatures(store)
