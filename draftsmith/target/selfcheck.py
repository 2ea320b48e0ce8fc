"""Compare a runtime with the model's ordinary forward pass, so that none is wrong in silence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from draftsmith.errors import first_line
from draftsmith.target.session import Session

# Relative error. Half precision needs room for rounding that builds up over the layers.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}


def _error(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = ours.float().cpu(), theirs.float().cpu()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-9)).max())


@torch.inference_mode()
def find_fault(
    model: Any, text: list[int], open_session: Callable[[tuple[int, ...]], Session], tree: bool
) -> str | None:
    """Verify a small tree or chain, keep part of it and go on. Returns what went wrong, if anything.

    `text` is at least 16 tokens. A tree holds its continuation behind wrong branches.
    """
    depth = model.config.get_text_config(decoder=True).num_hidden_layers
    layers, (a, b, c, d) = (depth // 2, depth), text[8:12]
    if tree:
        nodes, parents, path = [a, *text[12:16], b, text[0], c], [-1, 0, 0, 1, 3, 0, 5, 5], [0, 5, 7]
    else:
        nodes, parents, path = [a, b, c, *text[12:14]], [-1, 0, 1, 2, 3], [0, 1, 2]
    try:
        expected = model(input_ids=torch.tensor([text[:12]], device=model.device), output_hidden_states=True)
        session = open_session(layers)
        first, verified = session.prefill(text[:8]), session.verify(nodes, parents)
        session.keep(path)
        last = session.verify([d], [-1])
        logits = torch.cat([first.logits, verified.logits[path], last.logits])
        features = torch.cat([first.features, verified.features[path], last.features])
        errors = [_error(logits, expected.logits[0, 7:])]
        errors += [_error(features[:, i], expected.hidden_states[layer][0]) for i, layer in enumerate(layers)]
    except Exception as error:  # Unsupported models fail in every way there is.
        return f"{type(error).__name__}: {first_line(error)}"
    if all(error <= TOLERANCE.get(model.dtype, 1e-3) for error in errors):
        return None
    return f"its results differ from transformers' by {max(errors):.1%}"
