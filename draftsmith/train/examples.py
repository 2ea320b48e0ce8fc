"""Training documents with their features, read from the store or computed as they are needed."""

import itertools
import random
from collections.abc import Callable

import torch
from torch import Tensor

from draftsmith.data.document import Document, annotate
from draftsmith.data.store import Entry, Store
from draftsmith.errors import UserError
from draftsmith.files import digest
from draftsmith.heads.base import Head
from draftsmith.target.spec import SharedEmbeddings
from draftsmith.target.target import Target

COUNTED_DOCUMENTS = 20_000


class Examples:
    """`load_target` is called only for a store without features."""

    def __init__(
        self, store: Store, taps: tuple[int, ...], load_target: Callable[[], Target], device: torch.device
    ) -> None:
        self.store, self.target = store, None if store.layers else load_target()
        self.layers = store.layers or tuple(sorted({*taps, store.spec.num_layers}))
        if missing := set(taps) - set(self.layers):
            raise UserError(
                f"The head reads layers {sorted(missing)}, and {store.folder} holds only {list(self.layers)}. "
                "Choose another data.store or output_dir, or use data.features=online."
            )
        self.training, self.held_out = store.split()
        frozen = self.target.frozen if self.target else store.frozen()
        embedding = frozen.embedding.to(device)
        tied = frozen.unembedding.data_ptr() == frozen.embedding.data_ptr()
        self.frozen = SharedEmbeddings(embedding, embedding if tied else frozen.unembedding.to(device))
        self.identity = digest([store.key, [(entry.row, entry.length) for entry in store.entries]])

    def load(self, entry: Entry) -> Document:
        document = self.store.read(entry)
        return (
            annotate(self.target, document, self.layers, self.store.key["data"]["top_k"]) if self.target else document
        )

    def places(self, taps: tuple[int, ...]) -> list[int]:
        return [self.layers.index(tap) for tap in taps]

    def tokens_by_frequency(self) -> Tensor:
        """The whole vocabulary, by how likely each token is to be needed for other prompts than these."""
        size = self.store.spec.vocab_size
        spread = torch.zeros(size)
        for entry in random.Random(0).sample(self.training, min(COUNTED_DOCUMENTS, len(self.training))):
            tokens, written, ids, chances = self.store.token_stats(entry)
            # A token in an answer counts four times one in a prompt, and the teacher's other choices count too.
            mass = torch.zeros(size).index_add_(0, tokens, 0.1 + 0.3 * written).index_add_(0, ids, chances)
            # Many uses in one document say less than one use in each of many.
            spread += mass.sqrt_()
        # Where the data says little, low ids win: tokenizers give those to common words.
        return ((spread + 0.3) * (torch.arange(size) + 500.0).rsqrt()).argsort(descending=True, stable=True)

    @torch.no_grad()
    def initialise(self, head: Head, ranked: Tensor, fitted: bool = True) -> None:
        """Give a new head its vocabulary and starting weights."""
        head.vocabulary.copy_(ranked[: len(head.vocabulary)].sort().values)
        samples, tokens, width = [], list[int](), self.store.spec.hidden_size
        # Enough to fit a linear map of this width, in a few GB.
        wanted = max(2 * width, min(18 * width, 2**27 // width))
        for number, entry in enumerate(self.training):
            if number >= 8 and len(tokens) >= wanted:
                break
            document = self.load(entry)
            assert document.signals is not None
            # The first token's features are far larger than all others, so only answers are sampled.
            samples.append(document.signals.features[torch.tensor(document.loss_mask[:-1])])
            tokens += itertools.compress(document.tokens, document.loss_mask[:-1])
        features = torch.cat(samples).to(head.vocabulary.device, torch.float32)
        head.initialise(tapped := features[:, self.places(head.taps)], features[:, -1])
        # The first training step explains features that are not finite better than a failed fit would.
        if fitted and features.isfinite().all():
            head.fit_start(tapped, torch.tensor(tokens, device=features.device), features[:, -1])
