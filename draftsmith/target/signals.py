"""What a head learns from: the target's hidden states and its likeliest next tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

#: A large vocabulary is searched in blocks of this many tokens.
BLOCK = 32
#: Blocks pay only for a vocabulary above this size, of whose blocks less than a quarter are chosen.
SMALL_VOCABULARY = 8192
#: A teacher is found in float32, for this many logits at a time.
PIECE_LOGITS = 2**26


class TargetSignals(NamedTuple):
    """What the target gives at each position. A store's shards name their tensors after these fields."""

    features: Tensor  # [positions, layers, width]
    teacher_ids: Tensor  # [positions, top k]: the likeliest next tokens
    teacher_logprobs: Tensor  # [positions, top k]

    def rows(self, start: int, end: int | None = None) -> "TargetSignals":
        """The positions from `start` to `end`."""
        return TargetSignals(*(part[start:end] for part in self))

    @staticmethod
    def join(pieces: list["TargetSignals"]) -> "TargetSignals":
        """The positions of all the pieces, in order."""
        return TargetSignals(*(torch.cat(parts) for parts in zip(*pieces, strict=True)))


def topk_logprobs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The top `count` log-probabilities of each row of `logits` `[rows, vocabulary]`, best first, and their ids."""
    logits = logits.float()
    vocabulary = logits.shape[-1]
    if vocabulary <= max(SMALL_VOCABULARY, 4 * BLOCK * count):
        return logits.log_softmax(-1).topk(min(count, vocabulary))

    # The best tokens lie in the blocks with the best maxima, which spares sorting the rest.
    padding = -vocabulary % BLOCK
    padded = F.pad(logits, (0, padding), value=-torch.inf) if padding else logits
    blocks = padded.unflatten(-1, (-1, BLOCK))  # [rows, blocks, BLOCK]
    best_blocks = blocks.amax(-1).topk(count).indices  # [rows, count]
    candidates = blocks.gather(1, best_blocks[..., None].expand(-1, -1, BLOCK)).flatten(1)  # [rows, count * BLOCK]
    top_logits, chosen = candidates.topk(count)
    ids = best_blocks.gather(1, chosen // BLOCK) * BLOCK + chosen % BLOCK
    return top_logits - logits.logsumexp(-1, keepdim=True), ids


def teacher_of(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The ids and log-probabilities of the likeliest tokens, as a store holds them."""
    rows = max(1, PIECE_LOGITS // logits.shape[1])
    logprobs, ids = zip(*(topk_logprobs(piece, top_k) for piece in logits.split(rows)), strict=True)
    return torch.cat(ids).int(), torch.cat(logprobs).half()


def with_untaught_start(features: Tensor, ids: Tensor, logprobs: Tensor) -> TargetSignals:
    """The teacher is of the last positions. Those before, which are never supervised, get zeros."""
    if len(ids) == len(features):
        return TargetSignals(features, ids, logprobs)
    leading_rows = (0, 0, len(features) - len(ids), 0)
    return TargetSignals(features, F.pad(ids, leading_rows), F.pad(logprobs, leading_rows))
