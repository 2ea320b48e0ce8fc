"""Starting weights with which EAGLE-3's state is the best linear forecast of the target's next final state.

Two linear paths lead into the state: the features through `fc`, and the row's token through the token heads (see
`induction.py`). One regression on both fits `fc` and those heads' output projection together. The output matrix
starts as the target's, so the forecast gives useful logits before any training.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.heads.eagle3.induction import coded_channels, token_head_count
from draftsmith.heads.eagle3.regression import STATE_RMS, fitting_device, regress

if TYPE_CHECKING:
    from draftsmith.heads.eagle3.model import Eagle3

RIDGE = 0.1
RANDOM_SHARE = 0.3  # of the random weights stays, so that the MLP sees more than the forecast
# The fit needs this many samples for each channel of the state, or `ENOUGH_SAMPLES`.
SAMPLES_PER_CHANNEL = 4
ENOUGH_SAMPLES = 8192
SCALING_SAMPLES = 1024  # enough to tell the size of the forecast


def fit_forecast(head: "Eagle3", features: Tensor, tokens: Tensor, final: Tensor) -> None:
    """Fit to a sample of consecutive positions, if it is large enough. `features` are as `fc` receives them."""
    shape = head.shape
    width = shape.hidden_size
    if len(tokens) < min(SAMPLES_PER_CHANNEL * width, ENOUGH_SAMPLES):
        return
    attention = head.layers[0].self_attn
    token_heads = token_head_count(shape)
    value_rows = token_heads * shape.head_dim

    # Row j has the features of position j and the token of position j + 1, and forecasts the final state there.
    embedded = F.rms_norm(head.frozen.embedding[tokens[1:]].float(), (width,))
    token_values = embedded @ attention.v_proj.weight[:value_rows, :width].T
    inputs = torch.cat([features[:-1], token_values], dim=1).to(fitting_device(features))
    next_final = (final[1:] - final.mean(0)).to(inputs)
    # A few channels are far larger than the rest, and would take over the norm.
    spread = next_final.std(0)
    weights = regress(inputs, next_final / spread.clamp_min(spread.median()), RIDGE)  # [inputs, width]
    weights *= STATE_RMS / (inputs[:SCALING_SAMPLES] @ weights).std()
    if not weights.isfinite().all():
        return

    from_features, from_token = weights.T.to(features).split([features.shape[1], value_rows], dim=1)
    coded = coded_channels(shape)  # these stay the induction heads'
    head.fc.weight[coded:].mul_(RANDOM_SHARE).add_(from_features[coded:])
    # Each query head of a group writes its part of the same values.
    writes = from_token.unflatten(1, (token_heads, 1, shape.head_dim)).expand(-1, -1, shape.group, -1)
    writes = writes.flatten(1) / shape.group  # [width, query heads * head size]
    attention.o_proj.weight[:, : value_rows * shape.group].mul_(RANDOM_SHARE).add_(writes)
