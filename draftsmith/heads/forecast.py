"""Starting weights with which EAGLE-3's state is the best linear forecast of the target's next final state."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.heads.copying import STATE_SIZE, coded_channels, fitting_device, own_heads, regress

RIDGE = 0.1
RANDOM_SHARE = 0.3  # of the random weights stays, so that the MLP sees more than the forecast


def forecast_final_state(head: Any, features: Tensor, tokens: Tensor, final: Tensor) -> None:
    """Fit `fc`, and the output of the heads that carry the row's own token. Rows are consecutive positions.

    `features` are as `fc` receives them.
    """
    shape, attention = head.shape, head.layers[0].self_attn
    width, size, own, coded = shape.hidden_size, shape.head_dim, own_heads(shape), coded_channels(shape)
    if len(tokens) < 4 * min(width, 2048):
        return
    embedded = F.rms_norm(head.frozen.embedding[tokens[1:]].float(), (width,))
    carried = embedded @ attention.v_proj.weight[: own * size, :width].T
    inputs = torch.cat([features[:-1], carried], dim=1).to(fitting_device(features))
    # A few channels are far larger than the rest, and would take over the norm.
    wanted = (final[1:] - final.mean(0)).to(inputs)
    weights = regress(inputs, wanted / wanted.std(0).clamp_min(wanted.std(0).median()), RIDGE)
    weights *= STATE_SIZE / (inputs[:1024] @ weights).std()
    if not weights.isfinite().all():
        return
    from_features, from_token = weights.T.to(features).split([features.shape[1], own * size], dim=1)
    head.fc.weight[coded:].mul_(RANDOM_SHARE).add_(from_features[coded:])
    group = shape.num_heads // shape.num_kv_heads
    writes = from_token.unflatten(1, (own, 1, size)).expand(-1, -1, group, -1).flatten(1) / group
    attention.o_proj.weight[:, : own * group * size].mul_(RANDOM_SHARE).add_(writes)
