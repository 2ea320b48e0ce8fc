"""Starting weights with which EAGLE-3's state is the best linear forecast of the target's next final state.

Two linear paths lead into the state: the features through `fc`, and the row's token through the token heads (see
`induction.py`). One regression on both fits the two together. The output matrix starts as the target's, so the forecast
gives useful logits before any training.

A later step has no features. It receives the state of the step before, which still predicts the token that was just
drafted. So the token heads also **erase** the state: they subtract its normed copy, at the size that a step's output
has. `fc` writes that much more, and the first step is left with its forecast:

    first step    (forecast + size) - size + token    =  forecast + token
    later steps   (state of that size) - size + token =  token

EAGLE-3.1's `norm_output` helps later steps as much, but not every engine runs it.
"""

import torch
from torch import Tensor, nn

from draftsmith.heads.eagle3.induction import TOKEN_VALUE_GAIN, KeyHeads, coded_channels
from draftsmith.heads.eagle3.regression import STATE_RMS, Moments, regress
from draftsmith.heads.layers import LayerShape

LEAST_RIDGE = 0.05  # It is more where there are few samples for each input.
RANDOM_SHARE = 0.3  # of the random weights stays, so that the MLP sees more than the forecast
# The fit needs this many samples for each channel of the state, or `ENOUGH_SAMPLES`.
SAMPLES_PER_CHANNEL = 4
ENOUGH_SAMPLES = 8192
# An induction head that spreads its attention writes less than one that copies a single token.
COPY_VARIANCE_SHARE = 0.5
# The forecast is right about a third of the time, and its logits must be no surer than that.
FORECAST_CONFIDENCE = 0.75


def fit_forecast(
    fc: nn.Linear, token_heads: KeyHeads, induction_heads: KeyHeads, shape: LayerShape, moments: Moments, erases: bool
) -> bool:
    """Follows `fit_induction_heads`. Returns whether the sample sufficed."""
    width = shape.hidden_size
    if moments.count < min(SAMPLES_PER_CHANNEL * width, ENOUGH_SAMPLES):
        return False
    weights, covariance = _regress_next_state(moments)
    if not weights.isfinite().all():
        return False
    from_features, from_token = weights[:-width].T, weights[-width:].T  # each [width, inputs]

    coded = coded_channels(shape)  # these stay the induction heads'
    fc.weight[coded:] *= RANDOM_SHARE
    fc.weight[coded:, moments.late] += from_features[coded:].to(fc.weight)

    # The covariance of a step's output: the forecast, the codes and the copies.
    covariance.diagonal()[:coded] += STATE_RMS**2
    covariance += COPY_VARIANCE_SHARE * _copy_covariance(induction_heads, moments)
    erased_size = float(covariance.diagonal().mean().sqrt()) if erases else 0.0
    _carry_token_and_erase(fc.weight, token_heads, from_token, covariance, erased_size)
    return True


def _regress_next_state(moments: Moments) -> tuple[Tensor, Tensor]:
    """The map `[inputs, width]` from a position's features and the next token, and the covariance of its forecast."""
    mixed = moments.product("late", "next_token")
    late = moments.product("features", "features")[moments.late[:, None], moments.late]
    # Tokens and next tokens are the same but for a piece's ends.
    gram = torch.cat([torch.cat([late, mixed], dim=1), torch.cat([mixed.T, moments.product("token", "token")], dim=1)])
    cross = torch.cat([moments.covariance(name, "next_final") for name in ("late", "next_token")])
    # A few channels are far larger than the rest, and would take over the norm.
    deviation = (moments.mean("next_square") - moments.mean("next_final").square()).clamp_min(0).sqrt()
    cross /= deviation.clamp_min(deviation.median())

    ridge = max(LEAST_RIDGE, len(gram) / moments.count)
    weights = regress(gram, cross, ridge)
    covariance = weights.T @ (cross - ridge * weights)  # the bracket equals gram @ weights
    scale = STATE_RMS / covariance.diagonal().mean().sqrt()
    return weights * scale, covariance * scale**2


def _copy_covariance(heads: KeyHeads, moments: Moments) -> Tensor:
    """Of what the induction heads write, if each attends to one token."""
    embedded = moments.product("token", "token")
    values = heads.values[:, : len(embedded)].to(embedded)  # [value rows, width]
    writes = heads.outputs.sum(2).flatten(1).to(embedded)  # [width, value rows]
    return writes @ (values @ embedded @ values.T) @ writes.T


def _carry_token_and_erase(fc: Tensor, heads: KeyHeads, from_token: Tensor, covariance: Tensor, size: float) -> None:
    """The token heads' values are narrower than the state, so they work on its main directions."""
    value_rows = len(heads.values)
    main = torch.linalg.eigh(covariance).eigenvectors[:, -value_rows:]
    # A rotation gives each value a like share of the strong directions and the weak.
    directions = main @ nn.init.orthogonal_(torch.empty(main.shape[1], value_rows)).to(main)  # [width, value rows]

    main = main.to(fc)
    fc.addmm_(main, main.T @ fc, alpha=size / STATE_RMS)

    values = torch.cat([directions.T @ from_token, -size * directions.T], dim=1)  # of [embedding; state]
    gain = TOKEN_VALUE_GAIN / values.norm(dim=1).mean()
    heads.values.copy_(values * gain)
    heads.write_along(directions / gain)
