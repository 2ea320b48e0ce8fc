"""Build kernel.cpp with the system's compiler on first use, and describe its structures to ctypes."""

import ctypes
import enum
import functools
import os
import subprocess
import tempfile
from ctypes import c_double, c_int64, c_void_p
from pathlib import Path

from draftsmith.errors import first_line
from draftsmith.files import digest
from draftsmith.terminal import log

SOURCE = Path(__file__).with_name("csrc") / "kernel.cpp"
FLAGS = [
    "-O2",
    "-march=native",
    "-std=c++17",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fopenmp",
    "-shared",
    "-fPIC",
]


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Storage(enum.IntEnum):
    FLOAT32, BFLOAT16, INT16, INT8 = range(4)


class Matrix(ctypes.Structure):
    _fields_ = _fields(c_void_p, "panels bias units") + _fields(c_int64, "inputs outputs storage")


class Factor(ctypes.Structure):
    _fields_ = _fields(c_void_p, "values") + _fields(c_int64, "count line_stride value_stride")


class Layer(ctypes.Structure):
    _fields_ = (
        _fields(Matrix, "qkv out gate_up down")
        + _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm side_norm")
        + _fields(c_int64, "window")
    )


class Model(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "layers final_norm")
        + _fields(c_int64, "depth width heads kv_heads head_dim")
        + _fields(c_double, "epsilon")
    )


class Pass(ctypes.Structure):
    _fields_ = _fields(
        c_void_p, "hidden side cos sin keys values starts positions ancestors pending_positions taps features"
    ) + _fields(c_int64, "sequences rows first_slot slots capacity pending tap_count")


class Draft(ctypes.Structure):
    _fields_ = _fields(c_void_p, "model output embedding cos sin keys values states") + _fields(
        c_int64, "narrow capacity vocabulary fed_back"
    )


def _build() -> Path:
    command = [os.environ.get("CXX", "c++"), *FLAGS]
    # The predefined macros name the compiler and this processor's instruction sets; a home folder may be shared.
    probe = [*command, "-dM", "-E", "-x", "c++", os.devnull]
    macros = subprocess.run(probe, capture_output=True, text=True, check=True).stdout
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftsmith"
    sources = [path.read_text() for path in [SOURCE, *sorted(SOURCE.parent.glob("*.h"))]]
    built = folder / f"kernel-{digest([sources, command, sorted(macros.splitlines())])}.so"
    if not built.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            output = Path(scratch, built.name)
            subprocess.run([*command, str(SOURCE), "-o", str(output)], capture_output=True, check=True)
            output.replace(built)
    return built


@functools.cache
def library() -> ctypes.CDLL | None:
    """The kernel, or None where it cannot be built or `DRAFTSMITH_NATIVE=0` turns it off."""
    if os.environ.get("DRAFTSMITH_NATIVE") == "0":
        return None
    try:
        kernel = ctypes.CDLL(str(_build()))
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("Running without the CPU kernel, which needs a C++ compiler with OpenMP (%s).", first_line(error))
        return None
    kernel.draftsmith_linear.argtypes = [c_void_p, c_void_p, c_int64, c_void_p, c_int64]
    kernel.draftsmith_forward.argtypes = [c_void_p, c_void_p, c_int64]
    kernel.draftsmith_remember.argtypes = [*[c_void_p] * 3, *[c_int64] * 3]
    kernel.draftsmith_expand.argtypes = [*[c_void_p] * 4, *[c_int64] * 4, c_void_p, c_int64]
    kernel.draftsmith_product.argtypes = [c_void_p, c_void_p, c_int64, c_void_p, c_int64, c_void_p, c_int64]
    return kernel
