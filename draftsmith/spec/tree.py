"""The draft trees of a batch, as tensors."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from draftsmith.ops.batch import Integers

#: Who proposed a token. The root, and the token that ends a round, are the target's own.
SOURCES = ("target", "head", "model", "lookup", "grammar")
TARGET, GRAMMAR = SOURCES[0], SOURCES[-1]
MAX_BRANCHES = 10  # children of one node, and nodes that are expanded at one depth
#: The token of a node that only pads its tree.
PADDING = -1

#: Trees grow on the device. The host then reads them in NumPy, whose small operators cost less.
Array = TypeVar("Array", Tensor, np.ndarray)


class DraftTree(NamedTuple, Generic[Array]):
    """Each part is `[sequences, nodes]`, likeliest first. So node 0 is the root, and a parent precedes its children."""

    tokens: Array
    #: -1 for the root.
    parents: Array
    #: The estimated probability that the target accepts the whole path to a node. It is 0 for padding.
    scores: Array
    #: Indices into `SOURCES`.
    sources: Array


def chains_of(tokens: Integers, source: str = TARGET) -> DraftTree[np.ndarray]:
    """Each token follows the one before it. With one column, these are the trees of a plain decoding step."""
    parents = np.zeros_like(tokens) + np.arange(-1, tokens.shape[1] - 1)
    return DraftTree(tokens, parents, tokens != PADDING, (parents >= 0) * SOURCES.index(source))


def cut_trees(trees: DraftTree[np.ndarray], sizes: Integers) -> DraftTree[np.ndarray]:
    """Only so many first nodes of each tree."""
    tokens, parents, scores, sources = (part[:, : sizes.max()] for part in trees)
    return DraftTree(np.where(np.arange(tokens.shape[1]) < sizes[:, None], tokens, PADDING), parents, scores, sources)


def with_roots(trees: DraftTree[np.ndarray], roots: Integers) -> DraftTree[np.ndarray]:
    """With further trees after these, each a root alone."""
    tokens = np.full((len(roots), trees.tokens.shape[1]), PADDING)
    tokens[:, 0] = roots
    return DraftTree(*(np.concatenate(parts) for parts in zip(trees, chains_of(tokens), strict=True)))
