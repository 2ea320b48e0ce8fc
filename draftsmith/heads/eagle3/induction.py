"""Starting weights that make EAGLE-3's attention copy tokens. A short run would not find these circuits by itself.

The row at position j holds the state of token j beside the embedding of token j + 1, and predicts token j + 2.
Attention reads the two as `[embedding; state]`. Its key heads are given one of two jobs.

**Token heads**, the first two thirds, attend to their own row and carry its embedding into the state. Attention is
the only way in for the token.

**Induction heads**, the rest, continue a repeat: having seen `A B`, they predict `B` after the next `A`. A
transformer needs two layers for that, the first to bring each token to the position after it. Here every row already
holds two neighbouring tokens, so one layer will do:

    the query  is a code of the row's embedding                           "I am at A"
    the key    is the same code, recovered from the row's state           "my state is A's"
    the value  is the row's embedding, written along its output row       "and B came next"

The query of the second `A` thus matches the row that holds `A B`, and the logit of `B` rises. A second, weaker match
compares the tokens one place earlier, and prefers an occurrence that follows the same token too.

`fc` is fitted to write the codes into the state's first channels, which the keys and queries then select:

    [ code of token j | short code of token j | short code of token j - 1 | the rest of the state ]
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.heads.eagle3.regression import STATE_RMS, Moments, normed_rows, regress
from draftsmith.heads.layers import AttentionProjections, LayerShape
from draftsmith.target.spec import SharedEmbeddings

# A rotary base that leaves three quarters of a head's channels nearly unrotated, so that codes match at any distance.
SLOW_ROPE_THETA = 1e10

TOKEN_VALUE_GAIN = 1.5  # of the orthogonal map by which token heads carry an embedding
MATCH_SCORE = 14.0  # the attention score of a key whose token is the query's
EARLIER_MATCH_SCORE = 3.0  # added if the tokens before those two match as well
RANDOM_SHARE = 0.3  # of an induction head's random queries and keys stays, outside the codes
COPY_STRENGTH = 11.0  # sets how far a copy raises a logit, alike at any width
MAX_COPY_GAIN = 1.2
COPIED_TOKENS_PER_CHANNEL = 4  # of the vocabulary are enough to fit the copy

WHITENING_FLOOR = 0.005  # of the mean variance is added to each, so that faint directions are not blown up
OWN_TOKEN_RIDGE = 0.002
PREVIOUS_TOKEN_RIDGE = 0.1  # more than usual, as that fit reads all taps
# The best recovered directions each single out one common token, so a code mixes this many times its size.
CODE_MIXTURE = 4
# The largest directions of the output rows are shared by most tokens, and tell none apart.
SHARED_DIRECTIONS = 2


class KeyHeads(NamedTuple):
    """Views of attention's weights for some key heads, and for the query heads of their groups."""

    queries: Tensor  # [key heads, group, head size, 2 * width]
    keys: Tensor  # [key heads, head size, 2 * width]
    values: Tensor  # [value rows, 2 * width], with a head's size of rows for each
    outputs: Tensor  # [width, key heads, group, head size]

    def write_along(self, directions: Tensor) -> None:
        """Each value goes to its column of `directions`, `[width, value rows]`. A group's query heads share that."""
        width, count, group, size = self.outputs.shape
        self.outputs.copy_(directions.reshape(width, count, 1, size) / group)


def split_heads(attention: AttentionProjections, shape: LayerShape) -> tuple[KeyHeads, KeyHeads]:
    """The token heads and the induction heads."""
    count = round(shape.num_kv_heads * 2 / 3)
    by_head = (shape.num_kv_heads, shape.group, shape.head_dim)
    queries = attention.q_proj.weight.unflatten(0, by_head).tensor_split([count])
    keys = attention.k_proj.weight.unflatten(0, (-1, shape.head_dim)).tensor_split([count])
    values = attention.v_proj.weight.tensor_split([count * shape.head_dim])
    outputs = attention.o_proj.weight.unflatten(1, by_head).tensor_split([count], dim=1)
    token_heads, induction_heads = map(KeyHeads, queries, keys, values, outputs)
    return token_heads, induction_heads


def coded_channels(shape: LayerShape) -> int:
    """How many of the state's first channels hold codes: half for the code, and a quarter for each short code."""
    return shape.head_dim // 8 * 8


def start_token_heads(heads: KeyHeads) -> None:
    """Give the token heads queries that equal their keys, so that each row scores highest on itself."""
    value_rows, inputs = heads.values.shape
    heads.keys.copy_(torch.randn(heads.keys.shape) * inputs**-0.5)
    heads.queries.copy_(heads.keys[:, None])
    # Values read the embedding, and nothing of the state.
    from_embedding = nn.init.orthogonal_(torch.empty(value_rows, inputs // 2), TOKEN_VALUE_GAIN)
    heads.values.copy_(F.pad(from_embedding, (0, inputs // 2)))


def fit_induction_heads(
    fc: nn.Linear, heads: KeyHeads, shape: LayerShape, moments: Moments, frozen: SharedEmbeddings, vocabulary: Tensor
) -> None:
    """Fit the induction heads to a sample. If that or the head is too small for the circuit, they stay random."""
    width = shape.hidden_size
    code_size = coded_channels(shape) // 2
    has_room = 0 < CODE_MIXTURE * code_size <= width and 0 < len(heads.values) <= width - SHARED_DIRECTIONS
    if not has_room or moments.count < width:
        return

    codes = _fit_codes(moments, code_size)
    if not all(code.isfinite().all() for code in codes):
        return

    _write_codes_to_state(fc, codes, moments.early)
    _match_codes(heads, shape, codes)
    tokens = vocabulary[:: max(1, len(vocabulary) // (COPIED_TOKENS_PER_CHANNEL * width))]
    embeddings = normed_rows(frozen.embedding, tokens).to(codes.from_early.device)
    output_rows = normed_rows(frozen.unembedding, tokens).to(codes.from_early.device)
    _copy_to_logits(heads, embeddings, output_rows)


class Codes(NamedTuple):
    """Linear maps, each `[code size, inputs]`, that give codes of tokens with unit variance."""

    from_embedding: Tensor  # a token's code, from its embedding
    from_early: Tensor  # the same code, from the token's earliest tap
    short_from_early: Tensor  # a token's short code, from its earliest tap
    previous_from_all: Tensor  # the short code of the token before, from all taps


def _fit_codes(moments: Moments, size: int) -> Codes:
    """A code is a few directions of the whitened embedding, chosen so that features predict them well."""
    embedded_gram = moments.product("token", "token")
    whitening = _whitening(embedded_gram)
    gram = moments.product("features", "features")
    early_gram, early_mean = gram[moments.early, moments.early], moments.mean("early")

    # The products of features with whitened embeddings: their own token's, and the one before.
    with_own = moments.product("early", "token") @ whitening
    with_previous = moments.covariance("features", "previous_token") @ whitening

    early_to_own = regress(early_gram, with_own, OWN_TOKEN_RIDGE)
    features_to_previous = regress(gram, with_previous, PREVIOUS_TOKEN_RIDGE)
    directions = _well_predicted_directions(early_to_own.T @ with_own, size)
    short_directions = _well_predicted_directions(features_to_previous.T @ with_previous, size // 2)
    with_short_code = moments.covariance("early", "token") @ (whitening @ short_directions)
    return Codes(
        from_embedding=_unit_variance(whitening @ directions, embedded_gram, moments.mean("token")),
        from_early=_unit_variance(early_to_own @ directions, early_gram, early_mean),
        short_from_early=_unit_variance(regress(early_gram, with_short_code), early_gram, early_mean),
        previous_from_all=_unit_variance(features_to_previous @ short_directions, gram, moments.mean("features")),
    )


def _whitening(gram: Tensor) -> Tensor:
    """The map after which all directions of the embeddings vary about alike, so that no two tokens look the same."""
    variances, directions = torch.linalg.eigh(gram)
    return directions * (variances + WHITENING_FLOOR * variances.mean()).rsqrt()


def _well_predicted_directions(agreement: Tensor, count: int) -> Tensor:
    """`[width, count]`: a random mixture of the best directions. `agreement` is the prediction times the truth."""
    candidates = CODE_MIXTURE * count
    best = torch.linalg.eigh(agreement).eigenvectors[:, -candidates:]
    return best @ nn.init.orthogonal_(torch.empty(candidates, count)).to(best)


def _unit_variance(linear_map: Tensor, gram: Tensor, mean: Tensor) -> Tensor:
    """From `[inputs, code size]` to `[code size, inputs]`, scaled for inputs with these moments."""
    mean_square = (gram @ linear_map * linear_map).sum(0).mean()
    deviation = (mean_square - (mean @ linear_map).mean().square()).sqrt()
    return (linear_map / deviation).T


def _write_codes_to_state(fc: nn.Linear, codes: Codes, early: slice) -> None:
    from_early = torch.cat([codes.from_early, codes.short_from_early])
    end = len(from_early) + len(codes.previous_from_all)
    fc.weight[:end] = 0
    fc.weight[: len(from_early), early] = from_early * STATE_RMS
    fc.weight[len(from_early) : end] = codes.previous_from_all * STATE_RMS


def _match_codes(heads: KeyHeads, shape: LayerShape, codes: Codes) -> None:
    """The query-key circuit: a row attends to the rows whose state holds its own token."""
    width = shape.hidden_size
    heads.queries.mul_(RANDOM_SHARE)
    heads.keys.mul_(RANDOM_SHARE)

    # Maps `[code size, 2 * width]` from `[embedding; state]` to each code.
    size = len(codes.from_embedding)
    code_of_embedding = F.pad(codes.from_embedding, (0, width))
    select_from_state = F.pad(torch.eye(2 * size, width), (width, 0))
    code_of_state, short_code_of_state, short_code_before = select_from_state.split([size, size // 2, size // 2])

    # The last pairs of a head's channels rotate slowest, so codes there match at any distance.
    slowest = range((shape.head_dim - size) // 2, shape.head_dim // 2)
    _match(heads, slowest, query=code_of_embedding, key=code_of_state, score=MATCH_SCORE)
    if shape.rope_theta >= SLOW_ROPE_THETA:
        next_slowest = range(slowest.start - size // 4, slowest.start)
        _match(heads, next_slowest, query=short_code_of_state, key=short_code_before, score=EARLIER_MATCH_SCORE)


def _match(heads: KeyHeads, pairs: range, query: Tensor, key: Tensor, score: float) -> None:
    """Put two codes in the same rotary `pairs` of every head, so that equal ones add `score`."""
    size = heads.keys.shape[1]
    channels = torch.arange(size).view(2, -1)[:, pairs].flatten()  # pair i is channels i and i + size / 2
    # Equal codes of unit variance have their length as their product, and attention divides it by sqrt(size).
    gain = (score * size**0.5 / len(key)) ** 0.5
    heads.queries[:, :, channels] = gain * query.to(heads.queries)
    heads.keys[:, channels] = gain * key.to(heads.keys)


def _copy_to_logits(heads: KeyHeads, embeddings: Tensor, output_rows: Tensor) -> None:
    """The output-value circuit: attending to a row raises the logit of its token.

    The values are narrower than the state, so they carry only the main directions of the token's output row.
    """
    width, value_rows = embeddings.shape[1], len(heads.values)
    ascending = torch.linalg.eigh(output_rows.T @ output_rows).eigenvectors
    directions = ascending[:, -SHARED_DIRECTIONS - value_rows : -SHARED_DIRECTIONS]  # [width, value rows]
    directions = directions[:, torch.randperm(value_rows)]  # so that no head has only the weak ones
    values = output_rows @ directions
    to_values = regress(embeddings.T @ embeddings / len(values), embeddings.T @ values / len(values))
    heads.values.copy_(F.pad(to_values.T, (0, width)))

    carried_share = max(1e-6, float(values.square().sum() / output_rows.square().sum()))
    gain = min(MAX_COPY_GAIN, COPY_STRENGTH / width**0.5 / carried_share)
    heads.write_along(directions * gain)
