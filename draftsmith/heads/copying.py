"""Starting weights with which EAGLE-3's attention copies tokens. A short run would not find these circuits by itself.

Attention reads `[token; state]`. Row j holds the state of token j beside token j + 1.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.heads.layers import Shape

MATCH_SCORE = 14.0  # of a key whose token is the query's
COPY_STRENGTH = 18.0  # sets how far a copy raises a logit, alike at any width
STATE_SIZE = 3**-0.5  # the root mean square that torch's default weights give the fused state


def _own_heads(shape: Shape) -> int:
    return round(shape.num_kv_heads * 2 / 3)


def attend_to_own_token(attention: Any, shape: Shape) -> None:
    """The token reaches the state only through attention, so most heads start out copying it from their own row.

    A query that equals its key scores highest on itself.
    """
    count, size, width = _own_heads(shape), shape.head_dim, shape.hidden_size
    keys = torch.randn(count, 1, size, 2 * width) * (2 * width) ** -0.5
    queries = keys.expand(-1, shape.num_heads // shape.num_kv_heads, -1, -1).flatten(0, 2)
    attention.q_proj.weight[: len(queries)] = queries
    attention.k_proj.weight[: count * size] = keys.flatten(0, 2)
    attention.v_proj.weight[: count * size] = 0
    attention.v_proj.weight[: count * size, :width] = nn.init.orthogonal_(torch.empty(count * size, width), gain=1.5)


def _regress(inputs: Tensor, outputs: Tensor) -> Tensor:
    gram = inputs.T @ inputs
    gram.diagonal().add_(0.01 * len(inputs))
    return torch.linalg.solve(gram, inputs.T @ outputs)


def _token_codes(early: Tensor, embedded: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Two maps to one code of a token, with channels of size 1: from an early layer's state, and from its embedding."""
    variances, directions = torch.linalg.eigh(embedded.T @ embedded / len(embedded))
    whiten = directions * (variances + 0.05 * variances.mean()).rsqrt()
    recover = _regress(early, white := embedded @ whiten)
    # The very best directions each single out one common token, so the code mixes four times as many.
    best = torch.linalg.eigh((early @ recover).T @ white).eigenvectors[:, -4 * size :]
    code = best @ nn.init.orthogonal_(torch.empty(4 * size, size)).to(best)
    from_state, from_embedding = recover @ code, whiten @ code
    return from_state / (early @ from_state).std(), from_embedding / (embedded @ from_embedding).std()


def attend_to_what_followed(head: Any, features: Tensor, tokens: Tensor) -> None:
    """The other heads look for earlier occurrences of the row's token, and raise the logit of what came next.

    `features` are as `fc` receives them, at the positions of `tokens`.
    """
    shape, attention = head.shape, head.layers[0].self_attn
    width, size, first = shape.hidden_size, shape.head_dim, _own_heads(shape)
    count, group, code = shape.num_kv_heads - first, shape.num_heads // shape.num_kv_heads, size // 4 * 2
    if not count or not 0 < 4 * code <= width or count * size + 2 > width or len(tokens) < width:
        return
    if not features.isfinite().all():
        return  # the first training step explains this better than a failed decomposition would
    device = features.device if features.is_cuda else "cpu"  # not every accelerator has these decompositions

    def normed(table: Tensor, rows: Tensor) -> Tensor:
        return F.rms_norm(table[rows].to(device, torch.float32), (width,))

    tap = head.taps.index(min(head.taps))
    early = features.unflatten(1, (-1, width))[:, tap].to(device)
    from_state, from_embedding = _token_codes(early, normed(head.frozen.embedding, tokens), code)
    if not (from_state.isfinite().all() and from_embedding.isfinite().all()):
        return
    head.fc.weight[:code] = 0
    head.fc.weight[:code, tap * width : (tap + 1) * width] = from_state.T * STATE_SIZE

    # The code lies in the channels that rotary positions turn slowest, so that it matches at any distance.
    slow, gain = torch.arange(size).view(2, -1)[:, -code // 2 :].flatten(), (MATCH_SCORE * size**0.5 / code) ** 0.5
    matches = F.pad(from_embedding.T, (0, width)), F.pad(torch.eye(code), (width, width - code))
    for linear, match, start in zip((attention.q_proj, attention.k_proj), matches, (first * group, first), strict=True):
        heads = linear.weight.view(-1, size, 2 * width)[start:].mul_(0.3)
        heads[:, slow] = gain * match.to(heads)

    # Values carry the output rows' main directions, but for the two largest, which most tokens share.
    inputs, outputs = (normed(table, head.vocabulary) for table in (head.frozen.embedding, head.frozen.unembedding))
    directions = torch.linalg.eigh(outputs.T @ outputs).eigenvectors[:, -2 - count * size : -2]
    directions = directions[:, torch.randperm(count * size)]
    carried = outputs @ directions
    share = max(1e-6, float(carried.square().sum() / outputs.square().sum()))
    attention.v_proj.weight[first * size :] = F.pad(_regress(inputs, carried).T, (0, width))
    writes = directions.view(width, count, 1, size).expand(-1, -1, group, -1).flatten(1) / group
    attention.o_proj.weight[:, first * group * size :] = writes * min(2.0, COPY_STRENGTH / width**0.5 / share)
