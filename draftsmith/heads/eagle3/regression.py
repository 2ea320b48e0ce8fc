"""What the closed-form fits share."""

import torch
from torch import Tensor

# The root mean square that torch's default weights give the fused state. Fitted parts are scaled to match.
STATE_RMS = 3**-0.5


def regress(inputs: Tensor, outputs: Tensor, ridge: float = 0.01) -> Tensor:
    """Ridge regression: the matrix W for which `inputs @ W` comes closest to `outputs`."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(ridge * len(inputs))
    return torch.linalg.solve(gram, inputs.T @ outputs)


def fitting_device(samples: Tensor) -> torch.device:
    """Where to fit. Not every accelerator has the decompositions."""
    return samples.device if samples.is_cuda else torch.device("cpu")
