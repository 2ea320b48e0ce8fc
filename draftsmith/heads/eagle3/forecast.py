"""Starting weights with which EAGLE-3's state is the best linear forecast of the target's next final state.

Two linear paths lead into the state: the features through `fc`, and the row's token through the token heads (see
`induction.py`). One regression on both fits `fc` and those heads' output projection together. The output matrix
starts as the target's, so the forecast gives useful logits before any training.
"""

from typing import TYPE_CHECKING

import torch

from draftsmith.heads.eagle3.induction import coded_channels, token_head_count
from draftsmith.heads.eagle3.regression import STATE_RMS, Moments, regress, spread

if TYPE_CHECKING:
    from draftsmith.heads.eagle3.model import Eagle3

RIDGE = 0.1
RANDOM_SHARE = 0.3  # of the random weights stays, so that the MLP sees more than the forecast
# The fit needs this many samples for each channel of the state, or `ENOUGH_SAMPLES`.
SAMPLES_PER_CHANNEL = 4
ENOUGH_SAMPLES = 8192


def fit_forecast(head: "Eagle3", moments: Moments) -> None:
    """Fit to the moments of a sample, from `gather_moments`, if it is large enough."""
    shape = head.shape
    width = shape.hidden_size
    if moments.count < min(SAMPLES_PER_CHANNEL * width, ENOUGH_SAMPLES) or not moments.finite:
        return
    attention = head.layers[0].self_attn
    token_heads = token_head_count(shape)
    value_rows = token_heads * shape.head_dim

    # The inputs are a position's features beside the value of the next token.
    inputs = ("features", "next_value")
    mixed = moments.product(*inputs)
    gram = torch.cat(
        [
            torch.cat([moments.product("features", "features"), mixed], dim=1),
            torch.cat([mixed.T, moments.product("next_value", "next_value")], dim=1),
        ]
    )
    cross = torch.cat([moments.covariance(name, "next_final") for name in inputs])
    # A few channels are far larger than the rest, and would take over the norm.
    deviation = (moments.mean("next_square") - moments.mean("next_final").square()).clamp_min(0).sqrt()
    weights = regress(gram, cross / deviation.clamp_min(deviation.median()), RIDGE)  # [inputs, width]
    weights *= STATE_RMS / spread(weights, gram, torch.cat([moments.mean(name) for name in inputs]))
    if not weights.isfinite().all():
        return

    from_features, from_token = weights.T.to(head.fc.weight).split([head.fc.in_features, value_rows], dim=1)
    coded = coded_channels(shape)  # these stay the induction heads'
    head.fc.weight[coded:].mul_(RANDOM_SHARE).add_(from_features[coded:])
    # Each query head of a group writes its part of the same values.
    writes = from_token.unflatten(1, (token_heads, 1, shape.head_dim)).expand(-1, -1, shape.group, -1)
    writes = writes.flatten(1) / shape.group  # [width, query heads * head size]
    attention.o_proj.weight[:, : value_rows * shape.group].mul_(RANDOM_SHARE).add_(writes)
