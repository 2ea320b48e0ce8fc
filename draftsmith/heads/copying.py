"""Starting weights with which EAGLE-3's attention copies tokens. A short run would not find these circuits by itself.

Attention reads `[token; state]`. Row j holds the state of token j beside token j + 1.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.heads.layers import Shape

MATCH_SCORE = 14.0  # of a key whose token is the query's
EARLIER_MATCH_SCORE = 3.0  # added if the tokens before those two match as well
COPY_STRENGTH = 18.0  # sets how far a copy raises a logit, alike at any width
STATE_SIZE = 3**-0.5  # the root mean square that torch's default weights give the fused state
SLOW_ROPE_THETA = 1e10  # leaves three quarters of a head's channels nearly unturned, for matching


def own_heads(shape: Shape) -> int:
    return round(shape.num_kv_heads * 2 / 3)


def attend_to_own_token(attention: Any, shape: Shape) -> None:
    """The token reaches the state only through attention, so most heads start out copying it from their own row.

    A query that equals its key scores highest on itself.
    """
    count, size, width = own_heads(shape), shape.head_dim, shape.hidden_size
    keys = torch.randn(count, 1, size, 2 * width) * (2 * width) ** -0.5
    queries = keys.expand(-1, shape.num_heads // shape.num_kv_heads, -1, -1).flatten(0, 2)
    attention.q_proj.weight[: len(queries)] = queries
    attention.k_proj.weight[: count * size] = keys.flatten(0, 2)
    attention.v_proj.weight[: count * size] = 0
    attention.v_proj.weight[: count * size, :width] = nn.init.orthogonal_(torch.empty(count * size, width), gain=1.5)


def regress(inputs: Tensor, outputs: Tensor, ridge: float = 0.01) -> Tensor:
    gram = inputs.T @ inputs
    gram.diagonal().add_(ridge * len(inputs))
    return torch.linalg.solve(gram, inputs.T @ outputs)


def fitting_device(samples: Tensor) -> torch.device:
    """Not every accelerator has the decompositions."""
    return samples.device if samples.is_cuda else torch.device("cpu")


def _whitening(embedded: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(embedded.T @ embedded / len(embedded))
    return directions * (variances + 0.05 * variances.mean()).rsqrt()


def _code(recovered: Tensor, white: Tensor, size: int) -> Tensor:
    """`size` directions of the whitened embeddings that are recovered well."""
    # The very best directions each single out one common token, so the code mixes four times as many.
    best = torch.linalg.eigh(recovered.T @ white).eigenvectors[:, -4 * size :]
    return best @ nn.init.orthogonal_(torch.empty(4 * size, size)).to(best)


def _token_codes(features: Tensor, early: Tensor, embedded: Tensor, size: int) -> list[Tensor]:
    """Maps with outputs of size 1. A token's code from its embedding, and from its `early` state.

    Then a second, shorter code: of a token from its `early` state, and of the token before from all `features`.
    """
    white = embedded @ (whiten := _whitening(embedded))
    recover, before = regress(early, white), (white - white.mean(0)).roll(1, 0)
    recall = regress(features, before, 0.1)
    code, second = _code(early @ recover, white, size), _code(features @ recall, before, size // 2)
    maps = whiten @ code, recover @ code, regress(early, white - white.mean(0)) @ second, recall @ second
    return [map_ / (x @ map_).std() for map_, x in zip(maps, (embedded, early, early, features), strict=True)]


def _match(attention: Any, shape: Shape, channels: range, queries: Tensor, keys: Tensor, score: float) -> None:
    """Put two codes in the same rotary `channels` of every copying head, so that equal ones add `score`."""
    size, first = shape.head_dim, own_heads(shape)
    rows, gain = torch.arange(size).view(2, -1)[:, channels].flatten(), (score * size**0.5 / len(keys)) ** 0.5
    starts = first * shape.num_heads // shape.num_kv_heads, first
    for linear, code, start in zip((attention.q_proj, attention.k_proj), (queries, keys), starts, strict=True):
        linear.weight.view(-1, size, 2 * shape.hidden_size)[start:, rows] = gain * code.to(linear.weight)


def coded_channels(shape: Shape) -> int:
    """How many of the state's first channels hold codes of tokens."""
    return shape.head_dim // 8 * 8


def attend_to_what_followed(head: Any, features: Tensor, tokens: Tensor) -> None:
    """The other heads look for earlier occurrences of the row's token, and raise the logit of what came next.

    `features` are as `fc` receives them, at the positions of `tokens`.
    """
    shape, attention = head.shape, head.layers[0].self_attn
    width, size, first = shape.hidden_size, shape.head_dim, own_heads(shape)
    count, group, code = shape.num_kv_heads - first, shape.num_heads // shape.num_kv_heads, coded_channels(shape) // 2
    if not count or not 0 < 4 * code <= width or count * size + 2 > width or len(tokens) < width:
        return
    features = features.to(fitting_device(features))

    def normed(table: Tensor, rows: Tensor) -> Tensor:
        return F.rms_norm(table[rows].to(features), (width,))

    early = slice((tap := head.taps.index(min(head.taps))) * width, (tap + 1) * width)
    maps = _token_codes(features, features[:, early], normed(head.frozen.embedding, tokens), code)
    if not all(map_.isfinite().all() for map_ in maps):
        return
    from_embedding, *from_early, from_all = (map_.T for map_ in maps)
    head.fc.weight[: 2 * code] = 0
    head.fc.weight[: code * 3 // 2, early] = torch.cat(from_early) * STATE_SIZE
    head.fc.weight[code * 3 // 2 : 2 * code] = from_all * STATE_SIZE

    # The codes lie in the channels that rotary positions turn slowest, so that they match at any distance.
    attention.q_proj.weight[first * group * size :] *= 0.3
    attention.k_proj.weight[first * size :] *= 0.3
    own, second, before = F.pad(torch.eye(2 * code, width), (width, 0)).split([code, code // 2, code // 2])
    slowest = range((size - code) // 2, size // 2)
    _match(attention, shape, slowest, F.pad(from_embedding, (0, width)), own, MATCH_SCORE)
    if shape.rope_theta >= SLOW_ROPE_THETA:
        _match(attention, shape, range(slowest.start - code // 4, slowest.start), second, before, EARLIER_MATCH_SCORE)

    # Values carry the output rows' main directions, but for the two largest, which most tokens share.
    inputs, outputs = (normed(table, head.vocabulary) for table in (head.frozen.embedding, head.frozen.unembedding))
    directions = torch.linalg.eigh(outputs.T @ outputs).eigenvectors[:, -2 - count * size : -2]
    directions = directions[:, torch.randperm(count * size)]
    carried = outputs @ directions
    share = max(1e-6, float(carried.square().sum() / outputs.square().sum()))
    attention.v_proj.weight[first * size :] = F.pad(regress(inputs, carried).T, (0, width))
    writes = directions.view(width, count, 1, size).expand(-1, -1, group, -1).flatten(1) / group
    attention.o_proj.weight[:, first * group * size :] = writes * min(2.0, COPY_STRENGTH / width**0.5 / share)
