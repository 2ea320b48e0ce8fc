"""The statistics of a sample that EAGLE-3's starting weights are fitted to."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from draftsmith.heads.base import Sample
from draftsmith.heads.eagle3.induction import token_head_count
from draftsmith.heads.eagle3.regression import Moments, fitting_device, normed_rows

if TYPE_CHECKING:
    from draftsmith.heads.eagle3.model import Eagle3


def gather_moments(head: "Eagle3", pieces: Iterable[Sample]) -> Moments:
    """The moments of these vectors at each position:

    features     as `fc` receives them
    embedded     the normed embedding of its token
    previous     that of the token before
    next_value   what the token heads carry of the token after
    next_final   the target's final state there, and `next_square` its square
    """
    moments = Moments(
        ("features", "features"),
        ("features", "embedded"),
        ("features", "previous"),
        ("features", "next_value"),
        ("features", "next_final"),
        ("embedded", "embedded"),
        ("next_value", "next_value"),
        ("next_value", "next_final"),
    )
    shape = head.shape
    value_rows = token_head_count(shape) * shape.head_dim
    token_values = head.layers[0].self_attn.v_proj.weight[:value_rows, : shape.hidden_size]
    for features, tokens, final in pieces:
        device = fitting_device(features)
        embedded = normed_rows(head.frozen.embedding, tokens, device)
        next_final = final[2:].to(device)
        moments.add(
            features=head.fc_inputs(features[1:-1]).to(device),
            embedded=embedded[1:-1],
            previous=embedded[:-2],
            next_value=embedded[2:] @ token_values.to(device).T,
            next_final=next_final,
            next_square=next_final.square(),
        )
    return moments
