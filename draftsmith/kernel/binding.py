"""Load the CPU kernel, which is built on first use, and describe its structures to ctypes.

The structures mirror those of the same names in csrc/structures.h, which explains their fields.
"""

import ctypes
import enum
import functools
import os
import subprocess
from ctypes import POINTER, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from draftsmith.errors import first_line
from draftsmith.kernel.build import build
from draftsmith.terminal import log

#: The tokens in a block of the KV cache, as in csrc/structures.h.
BLOCK_SIZE = 32


class Storage(enum.IntEnum):
    """The number format of a packed weight."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT16 = 2
    INT8 = 3
    FLOAT16 = 4
    GROUPED8 = 5
    GROUPED4 = 6


FLOAT_STORAGE = {torch.float32: Storage.FLOAT32, torch.bfloat16: Storage.BFLOAT16, torch.float16: Storage.FLOAT16}


class Matrix(ctypes.Structure):
    """A packed weight and its bias."""

    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("scales", c_void_p),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("storage", c_int64),
    )


class Factor(ctypes.Structure):
    """One side of a product of two float matrices."""

    _fields_ = (
        ("values", c_void_p),
        ("lines", c_int64),
        ("line_stride", c_int64),
        ("value_stride", c_int64),
    )


class DeltaNet(ctypes.Structure):
    """A Gated DeltaNet's weights besides its projections."""

    _fields_ = (
        ("convolution", c_void_p),
        ("decay_rates", c_void_p),
        ("decay_biases", c_void_p),
        ("norm", c_void_p),
    )


class Layer(ctypes.Structure):
    """The weights of one decoder layer."""

    _fields_ = (
        ("qkv", Matrix),
        ("out", Matrix),
        ("gate_up", Matrix),
        ("down", Matrix),
        ("attention_norm", c_void_p),
        ("mlp_norm", c_void_p),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("side_norm", c_void_p),
        ("attention_output_norm", c_void_p),
        ("mlp_output_norm", c_void_p),
        ("delta_net", DeltaNet),
        ("window", c_int64),
        ("place", c_int64),
        ("rope_table", c_int64),
    )


class StateShape(ctypes.Structure):
    """The sizes of all DeltaNet layers."""

    _fields_ = (
        ("heads", c_int64),
        ("key_heads", c_int64),
        ("key_size", c_int64),
        ("value_size", c_int64),
        ("taps", c_int64),
    )


class Model(ctypes.Structure):
    """A stack of layers and its final norm."""

    _fields_ = (
        ("layers", c_void_p),
        ("final_norm", c_void_p),
        ("layer_count", c_int64),
        ("width", c_int64),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("epsilon", c_double),
        ("rotary_dim", c_int64),
        ("score_divisor", c_double),
        ("score_cap", c_double),
        ("gated_attention", c_int64),
        ("gelu", c_int64),
        ("state", StateShape),
    )


class States(ctypes.Structure):
    """What DeltaNet layers remember of the sequences in a pass."""

    _fields_ = (
        ("sequences", POINTER(c_int64)),
        ("table", POINTER(c_int64)),
        ("table_width", c_int64),
        ("matrices", c_void_p),
        ("updates", c_void_p),
        ("inputs", c_void_p),
        ("layers", c_int64),
        ("slots", c_int64),
    )


class Pass(ctypes.Structure):
    """The inputs, cache and outputs of one forward pass."""

    _fields_ = (
        ("segments", POINTER(c_int64)),
        ("block_tables", POINTER(c_int64)),
        ("parents", POINTER(c_int64)),
        ("positions", POINTER(c_int64)),
        ("sees_ahead", POINTER(c_int64)),
        ("segment_count", c_int64),
        ("table_blocks", c_int64),
        ("tree_nodes", c_int64),
        ("rows", c_int64),
        ("hidden", c_void_p),
        ("side", c_void_p),
        ("cos", c_void_p),
        ("sin", c_void_p),
        ("rope_positions", c_int64),
        ("keys", c_void_p),
        ("values", c_void_p),
        ("block_count", c_int64),
        ("taps", POINTER(c_int64)),
        ("tap_count", c_int64),
        ("features", c_void_p),
        ("states", States),
    )


class Embedding(ctypes.Structure):
    """A table of floats."""

    _fields_ = (("values", c_void_p), ("rows", c_int64), ("storage", c_int64), ("scale", c_double))

    @classmethod
    def of(cls, table: Tensor, scale: float = 1.0) -> "Embedding":
        return cls(table.data_ptr(), len(table), FLOAT_STORAGE[table.dtype], scale)


class Draft(ctypes.Structure):
    """The weights of a head or a draft model."""

    _fields_ = (
        ("model", c_void_p),
        ("output", c_void_p),
        ("embedding", Embedding),
        ("token_ids", c_void_p),
        ("vocabulary", c_int64),
        ("sharpness", c_double),
        ("fed_back", c_int64),
    )


class Lookup(ctypes.Structure):
    """The constants of n-gram lookup."""

    _fields_ = (
        ("depth", c_int64),
        ("longest", c_int64),
        ("ngram", c_int64),
        ("max_matches", c_int64),
        ("length_factor", c_double),
        ("recency_factor", c_double),
    )


class Recycled(ctypes.Structure):
    """The target's likeliest tokens at the last verified nodes."""

    _fields_ = (
        ("nodes", c_void_p),
        ("tokens", c_void_p),
        ("probabilities", c_void_p),
        ("remembered", c_int64),
        ("count", c_int64),
    )


class Scorer(ctypes.Structure):
    """The mixture's constants, and its correction."""

    _fields_ = (
        ("weights", c_void_p),
        ("match_power", c_double),
        ("small_probability", c_double),
        ("least_remainder", c_double),
        ("hidden", c_void_p),
        ("hidden_bias", c_void_p),
        ("output", c_void_p),
        ("output_bias", c_void_p),
    )


class Examples(ctypes.Structure):
    """Room for the evidence at the nodes of the trees."""

    _fields_ = (("tokens", c_void_p), ("probabilities", c_void_p), ("matches", c_void_p), ("candidates", c_int64))


class Network(ctypes.Structure):
    """A head or a draft model in one round."""

    _fields_ = (
        ("depth", c_int64),
        ("share", c_double),
        ("draft", POINTER(Draft)),
        ("cache", POINTER(Pass)),
        ("new_positions", POINTER(c_int64)),
        ("states", c_void_p),
    )


class Budget(ctypes.Structure):
    """What nodes and drafting cost."""

    _fields_ = (
        ("marginal_costs", c_void_p),
        ("nodes", c_int64),
        ("draft_pass", c_double),
        ("draft_row", c_double),
        ("step_scores", c_void_p),
        ("steps", c_void_p),
    )


class Growth(ctypes.Structure):
    """The inputs and outputs of growing one round's trees."""

    _fields_ = (
        ("sequences", c_int64),
        ("table_blocks", c_int64),
        ("indices", POINTER(c_int64)),
        ("block_tables", POINTER(c_int64)),
        ("lengths", POINTER(c_int64)),
        ("max_depths", POINTER(c_int64)),
        ("history", c_void_p),
        ("size", c_int64),
        ("branches", c_int64),
        ("width", c_int64),
        ("depth", c_int64),
        ("offered", c_int64),
        ("fixed", POINTER(c_int64)),
        ("lookup", Lookup),
        ("recycled", Recycled),
        ("networks", Network * 2),
        ("scorer", Scorer),
        ("budget", Budget),
        ("examples", Examples),
        ("frontier_tokens", c_void_p),
        ("frontier_parents", c_void_p),
        ("frontier_counts", c_void_p),
        ("offered_tokens", c_void_p),
        ("offered_probabilities", c_void_p),
        ("nodes", c_void_p),
        ("scores", c_void_p),
    )


Expand = ctypes.CFUNCTYPE(ctypes.c_bool, c_int64, c_int64)

# The arguments of the entry points, which csrc/kernel.cpp explains.
ARGUMENTS: dict[str, dict[str, type]] = {
    "draftsmith_linear": {
        "matrix": c_void_p,
        "input": c_void_p,
        "rows": c_int64,
        "output": c_void_p,
        "threads": c_int64,
    },
    "draftsmith_matmul": {
        "left": c_void_p,
        "right": c_void_p,
        "length": c_int64,
        "output": c_void_p,
        "add": c_int64,
        "work": c_void_p,
        "threads": c_int64,
    },
    "draftsmith_forward": {
        "model": c_void_p,
        "pass": c_void_p,
        "threads": c_int64,
    },
    "draftsmith_remember": {
        "draft": c_void_p,
        "pass": c_void_p,
        "tokens": c_void_p,
        "threads": c_int64,
    },
    "draftsmith_grow": {
        "growth": c_void_p,
        "expand": Expand,
        "threads": c_int64,
    },
    "draftsmith_top_logprobs": {
        "logits": c_void_p,
        "rows": c_int64,
        "size": c_int64,
        "count": c_int64,
        "ids": c_void_p,
        "logprobs": c_void_p,
        "threads": c_int64,
    },
}


def address(tensor: Tensor | None) -> int | None:
    """A pointer to a tensor's data, or a null pointer. It does not keep the tensor alive."""
    return None if tensor is None else tensor.data_ptr()


def panel_width(kernel: ctypes.CDLL) -> int:
    """How many outputs the kernel computes together: two vectors of them."""
    return 2 * kernel.draftsmith_lanes()


@functools.cache
def library() -> ctypes.CDLL | None:
    """The kernel, or None where it cannot be built or `DRAFTSMITH_NATIVE=0` turns it off."""
    if os.environ.get("DRAFTSMITH_NATIVE") == "0":
        return None
    try:
        kernel = ctypes.CDLL(str(build()))
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("Running without the CPU kernel, which needs a C++ compiler (%s).", first_line(error))
        return None
    for name, arguments in ARGUMENTS.items():
        getattr(kernel, name).argtypes = list(arguments.values())
    return kernel
