"""Matrix products in 16-bit integers, for training on CPUs that lack bfloat16."""

import ctypes

import torch
from torch import Tensor

from draftsmith.kernel import binding

# Below this size along any axis, rounding the factors costs more than it saves.
SMALLEST = 32


def available() -> bool:
    kernel = binding.library()
    return kernel is not None and bool(kernel.draftsmith_fast_integers())


def integer_product(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`left @ right` for float32 matrices on the CPU, added in place to `add_to` if that is given."""
    kernel, (rows, length), columns = binding.library(), left.shape, right.shape[1]
    output = left.new_empty((rows, columns)) if add_to is None else add_to
    plain = all(part.is_cpu and part.dtype == torch.float32 for part in (left, right, output))
    fits = len(right) == length and output.shape == (rows, columns) and output.is_contiguous()
    if kernel is None or not (plain and fits) or min(rows, length, columns) < SMALLEST:
        return left @ right if add_to is None else add_to.addmm_(left, right)
    lines = [part if 1 in part.stride() else part.contiguous() for part in (left, right.T)]
    factors = [ctypes.byref(binding.Factor(part.data_ptr(), len(part), *part.stride())) for part in lines]
    work = left.new_empty((rows + columns + 4 * kernel.draftsmith_lanes()) * (length // 2 + 2))
    kernel.draftsmith_product(
        *factors, length, output.data_ptr(), add_to is not None, work.data_ptr(), torch.get_num_threads()
    )
    return output
