"""Load the CPU kernel, which is built on first use. ctypes learns its structures and arguments from the C++ sources."""

import ctypes
import enum
import functools
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftsmith.errors import first_line
from draftsmith.kernel.build import SOURCE, build
from draftsmith.terminal import log

STRUCTURES = SOURCE.with_name("structures.h")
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


#: Has a drafter of Python's fill its offers. It takes the network and the depth.
Expand = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_int64)
SCALARS: dict[str, Any] = {
    "Int": ctypes.c_int64,
    "Storage": ctypes.c_int64,
    "double": ctypes.c_double,
    "Expand": Expand,
}
#: A field or an argument: its type, a star for a pointer, its name, and the length of an array.
DECLARATION = re.compile(r"\s*(?:const )?(\w+)(\*?) (\w+)(?:\[(\d+)\])?\s*")


def _code_of(path: Path) -> str:
    return re.sub(r"//.*", "", path.read_text())


def _declared(declarations: list[str], types: dict[str, Any], pointer: type) -> list[tuple[str, Any]]:
    """The name and the ctypes type of each."""
    found = []
    for declaration in filter(str.strip, declarations):
        match = DECLARATION.fullmatch(declaration)
        assert match, f"binding.py cannot read {declaration!r}"
        kind, star, name, length = match.groups()
        element: Any = pointer if star else types[kind]
        found.append((name, element * int(length) if length else element))
    return found


@functools.cache
def _structures() -> dict[str, Any]:
    """A pointer takes an address, or bytes that the structure then keeps alive. It must not be read back."""
    types = dict(SCALARS)
    for name, body in re.findall(r"struct (\w+) \{(.*?)\};", _code_of(STRUCTURES), re.DOTALL):
        fields = _declared(body.split(";"), types, pointer=ctypes.c_char_p)
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types


def __getattr__(name: str) -> Any:
    """`binding.Pass` is the structure of that name."""
    if name not in _structures():
        raise AttributeError(f"{STRUCTURES.name} has no structure {name}")
    return _structures()[name]


def describe_embedding(table: Tensor, scale: float = 1.0) -> ctypes.Structure:
    return _structures()["Embedding"](table.data_ptr(), len(table), FLOAT_STORAGE[table.dtype], scale)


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
        complaint = re.search(r".*error.*", getattr(error, "stderr", ""))  # A compiler's first lines are only context.
        cause = complaint[0] if complaint else first_line(error)
        log.warning("Running without the CPU kernel, which needs a working C++17 compiler in CXX or c++ (%s).", cause)
        return None
    for name, arguments in re.findall(r'extern "C" \w+ (\w+)\((.*?)\)', _code_of(SOURCE), re.DOTALL):
        declared = _declared(arguments.split(","), SCALARS, pointer=ctypes.c_void_p)
        getattr(kernel, name).argtypes = [kind for _, kind in declared]
    return kernel
