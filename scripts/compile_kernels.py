"""Compile the Triton kernels for each generation of card, with no GPU, and check their shared memory.

The product's own calls run on empty CPU tensors, and each launch is compiled in place of being run.
"""

import argparse
import sys
from unittest import mock

import numpy as np
import torch
import triton
from common import print_table
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from draftsmith.ops.attention import AttentionOptions, PaddedShape, attention_metadata
from draftsmith.ops.batch import Layout
from draftsmith.ops.kv_cache import CacheSize, KVCache
from draftsmith.ops.triton.attention import TritonAttention
from draftsmith.ops.triton.linear import Fp8Linear, GroupedLinear
from draftsmith.ops.triton.operators import TritonOperators
from draftsmith.target.quantisation import FP8_CAPABILITY

#: The kilobytes that a block may take, by compute capability.
SHARED_MEMORY = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
#: For each head size that has its own tiles: the group, and whether it has sinks and a soft cap.
LAYERS = {64: (8, True, False), 128: (4, False, False), 256: (2, False, True)}


def launch_all(size: int, dtype: torch.dtype) -> None:
    group, has_sinks, has_cap = LAYERS[size]
    options = AttentionOptions(cap=50.0 * has_cap, sinks=torch.empty(2 * group, dtype=dtype) if has_sinks else None)
    for rows in (1, 100):  # A tree runs the kernel of a plain step.
        one = np.ones(1, dtype=np.int64)
        layout = Layout(0 * one, np.arange(4)[None], one, rows * one, one, 0 * one)
        metadata = attention_metadata(layout, None, PaddedShape.around(layout))
        attention = TritonAttention(KVCache(CacheSize(1, 4), torch.device("cpu")), metadata)
        queries, keys, values = torch.empty(rows, 2 * group + 4, size, dtype=dtype).split([2 * group, 2, 2], dim=1)
        attention.store(0, keys, values)
        attention.attend(0, queries[:, None], options)
        if size == 128 and rows == 1:  # A head's block, with keys of its own.
            own = torch.empty(1, 2, 8, 2, size, dtype=dtype)
            attention.attend(0, queries[:, None].expand(-1, 8, -1, -1), AttentionOptions(causal=True), own)
    if size == 128:
        operators = TritonOperators()
        state = torch.empty(2, 4096, dtype=dtype)
        operators.add_and_norm(state, state, state[0], 1e-5)
        operators.rotate(state.view(2, -1, size), state[:, : 2 * size].view(2, 2, size), 4, state.view(-1, size), 1e-5)
        operators.geglu(state)
        linear = torch.nn.Linear(4096, 64, dtype=dtype)
        for quantised in (GroupedLinear(linear, 8), GroupedLinear(linear, 4), Fp8Linear(linear)):
            quantised(state)


def compiled_for(capability: int, kernel: JITFunction, arguments: tuple, keywords: dict) -> int:
    """The bytes of shared memory."""
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    options = {name: given.pop(name) for name in ("num_warps", "num_stages") if name in given}
    constants = {parameter.name: given[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
    signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
    # As at a real launch, pointers are known to be aligned, which lets loads be pipelined through shared memory.
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options).metadata.shared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"], choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--cards", nargs="+", type=int, default=list(SHARED_MEMORY), choices=SHARED_MEMORY)
    options = parser.parse_args()

    most: dict[tuple[str, int], int] = {}

    def run(kernel: JITFunction, *arguments: object, grid: object, warmup: bool, **keywords: object) -> None:
        for card in options.cards:
            key = (kernel.__name__, card)
            is_offered = "fp8" not in kernel.__name__ or divmod(card, 10) >= FP8_CAPABILITY
            most[key] = max(most.get(key, 0), compiled_for(card, kernel, arguments, keywords) if is_offered else 0)

    with mock.patch.object(JITFunction, "run", run):
        for dtype in options.dtypes:
            for size in LAYERS:
                launch_all(size, getattr(torch, dtype))
    names = dict.fromkeys(name for name, _ in most)
    rows = [[name, *(most[name, card] // 1024 for card in options.cards)] for name in names]
    print_table(["Shared memory, KB", *(f"sm_{card}" for card in options.cards)], rows)
    if not most:
        sys.exit("Nothing was compiled. Unset TRITON_INTERPRET.")
    if too_large := [key for key, size in most.items() if size > 1024 * SHARED_MEMORY[key[1]]]:
        sys.exit(f"These take more shared memory than the card has: {too_large}")


if __name__ == "__main__":
    main()
