"""The arithmetic of choosing tokens, for many rows at once."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftsmith.kernel import binding

#: The CPU kernel finds top tokens by insertion, which suits only so many.
MAX_KERNEL_COUNT = 256
#: The largest float32 below 1.
BELOW_ONE = 1 - 2**-24


def argmax(scores: Tensor) -> Tensor:
    """`[rows]`. On a CPU, NumPy's is ten times as fast as torch's."""
    return torch.from_numpy(scores.float().numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def topk_logprobs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The top `count` log-probabilities of each row of `logits` `[rows, vocabulary]`, best first, and their ids."""
    logits = logits.float()
    rows, vocabulary = logits.shape
    count = min(count, vocabulary)
    if logits.is_cpu and count <= MAX_KERNEL_COUNT and (kernel := binding.library()):
        logits = logits.contiguous()
        logprobs, ids = torch.empty(rows, count, dtype=torch.float32), torch.empty(rows, count, dtype=torch.long)
        outputs = (ids.data_ptr(), logprobs.data_ptr())
        kernel.draftsmith_top_logprobs(logits.data_ptr(), rows, vocabulary, count, *outputs, torch.get_num_threads())
        return logprobs, ids
    return logits.log_softmax(-1).topk(count)


def truncated_softmax(scores: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """The probabilities of `scores` `[rows, candidates]`, which are sorted best first, after the three filters.

    Each filter is `[rows, 1]`. A token that ties with one that is kept is kept too.
    """
    kth = scores.gather(1, (top_k.long() - 1).clamp(max=scores.shape[1] - 1))
    probabilities = scores.masked_fill(scores < kth, -torch.inf).softmax(-1)
    outside_nucleus = (probabilities.cumsum(-1) - probabilities >= top_p) & (top_p < 1)
    least_in_nucleus = probabilities.masked_fill(outside_nucleus, 1).amin(-1, keepdim=True)
    least = torch.maximum(least_in_nucleus, min_p * probabilities[:, :1])
    probabilities = probabilities.masked_fill(probabilities < least, 0)
    return probabilities / probabilities.sum(-1, keepdim=True)


def noise_keys(seeds: NDArray[np.uint64], positions: np.ndarray, stream: int = 0) -> NDArray[np.int32]:
    """`[rows, 2]`: what `uniform` draws from. A token's noise depends only on its seed and its position.

    So it is the same in any tree and any batch. Different `stream`s, of which there are four, are independent.
    """
    # SplitMix64, once for the seed and once for the counter.
    state = seeds
    for counter in (np.uint64(1), (4 * positions + stream + 1).astype(np.uint64)):
        state = state + counter * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state.view(np.int32).reshape(-1, 2)


def uniform(keys: Tensor, ids: Tensor) -> Tensor:
    """A number between 0 and 1 for each of the token `ids` `[rows, candidates]`, by hashing it with its row's key."""
    # MurmurHash3's finaliser, in signed 32-bit integers, whose right shifts must be masked.
    state = ids.int() * -0x61C88647 + keys[:, :1]
    state = (state ^ (state >> 16) & 0xFFFF) * -0x7A143595 + keys[:, 1:]
    state = (state ^ (state >> 13) & 0x7FFFF) * -0x3D4D51CB
    state = (state ^ (state >> 16) & 0xFFFF) & 0x7FFFFFFF
    return ((state + 0.5) * 2**-31).clamp(max=BELOW_ONE)


def waiting_times(keys: Tensor, ids: Tensor) -> Tensor:
    """`uniform` as exponential noise. Minus its logarithm is Gumbel noise."""
    return -torch.log1p(-uniform(keys, ids))


def draw(probabilities: Tensor, ids: Tensor, keys: Tensor) -> Tensor:
    """`[rows]`: one of each row's `ids`, by the Gumbel-max trick. Rounding can change it only at a near-tie."""
    return ids.gather(1, argmax(probabilities / waiting_times(keys, ids))[:, None])[:, 0]
