"""The data of one training run."""

import functools
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from draftsmith.data.features import FeatureSource
from draftsmith.data.shards import Entry
from draftsmith.data.store import Store
from draftsmith.heads.base import Head
from draftsmith.target.spec import SharedEmbeddings
from draftsmith.train.batches import Collator, Shares, global_batches
from draftsmith.train.plan import Progress, TrainingPlan

SAVE_SECONDS = 120
COUNTED_DOCUMENTS = 20_000  # enough to rank a vocabulary
PROMPT_TOKEN_WEIGHT = 0.1
ANSWER_TOKEN_BONUS = 0.3  # so a token in an answer counts four times one in a prompt
UNSEEN_TOKEN_SCORE = 0.3


class TrainingData:
    """A store's documents, split into those to train on and those held out, and the source of their features."""

    def __init__(
        self, store: Store, features: FeatureSource, device: torch.device, validation: list[Entry] | None = None
    ) -> None:
        self.store = store
        self.features = features
        self.device = device
        self.training, held_out = store.split()
        self.held_out = validation or held_out
        self.frozen = _on_device(features.shared_embeddings(), device)

    @property
    def training_documents(self) -> int:
        """How many there are so far."""
        return len(self.training)

    @property
    def epoch_documents(self) -> float:
        """How many there will be."""
        return self.training_documents

    def prepare(self, plan: TrainingPlan, progress: Progress) -> None:
        """Is called before `batches`, and again when those end. Only a stream has work to do."""

    def batches(self, plan: TrainingPlan, progress: Progress, processes: int) -> Iterator[Shares]:
        """Those that follow `progress`."""
        for batch in global_batches(self.training, plan.config.batch_tokens, plan.seed, progress.documents):
            yield [batch[rank::processes] for rank in range(processes)]

    def save_seconds(self, progress: Progress) -> float:
        """The time between checkpoints, unless `train.save_every` is set."""
        return max(SAVE_SECONDS, progress.seconds / 20)

    @property
    def final_column(self) -> int:
        """Where the state after the final norm lies in the features."""
        return self.features.layers.index(self.store.spec.num_layers)

    def tap_columns(self, taps: tuple[int, ...]) -> list[int]:
        """Where the layers `taps` lie in features shaped `[positions, layers, width]`."""
        return [self.features.layers.index(tap) for tap in taps]

    def collator(self, head: Head, anchor_share: float, depth_keep: float = 1.0, noise: float = 0.0) -> Collator:
        taps = self.tap_columns(head.taps)
        return Collator(taps, head.trained_depth, self.device, anchor_share, depth_keep, noise, self.final_column)

    @functools.cached_property
    def ranked_tokens(self) -> Tensor:
        """The target's whole vocabulary, by how likely each token is to be needed for other prompts than these."""
        vocab_size = self.store.spec.vocab_size
        counted = random.Random(0).sample(self.training, min(COUNTED_DOCUMENTS, len(self.training)))
        scores = np.zeros(vocab_size, np.float32)
        mass = np.zeros_like(scores)  # of one document. Only its own tokens are touched, and then cleared.
        for stats in self.features.token_stats(sorted(counted, key=lambda entry: entry.shard)):
            own_tokens, loss_mask, candidates, chances = (tensor.numpy() for tensor in stats)
            tokens = np.concatenate([own_tokens, candidates])
            weights = np.concatenate([PROMPT_TOKEN_WEIGHT + ANSWER_TOKEN_BONUS * loss_mask, chances], dtype=np.float32)
            np.add.at(mass, tokens, weights)
            # Many uses in one document say less than one use in each of many. A repeated index is assigned once.
            scores[tokens] += np.sqrt(mass[tokens])
            mass[tokens] = 0
        # Where the data says little, low ids win: tokenizers give those to common words.
        prior = (torch.arange(vocab_size) + 500.0).rsqrt()
        ranking = (torch.from_numpy(scores) + UNSEEN_TOKEN_SCORE) * prior
        return ranking.argsort(descending=True, stable=True).to(self.device)


def _on_device(shared: SharedEmbeddings, device: torch.device) -> SharedEmbeddings:
    """Tied matrices stay one matrix."""
    embedding = shared.embedding.to(device)
    if shared.unembedding.data_ptr() == shared.embedding.data_ptr():
        return SharedEmbeddings(embedding, embedding)
    return SharedEmbeddings(embedding, shared.unembedding.to(device))
