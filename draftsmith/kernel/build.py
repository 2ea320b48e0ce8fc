"""Compile csrc/kernel.cpp with the system's compiler, and keep the library in the user's cache folder."""

import os
import platform
import subprocess
import tempfile
from pathlib import Path

import torch

from draftsmith.files import cache_folder, digest
from draftsmith.terminal import log

SOURCE = Path(__file__).with_name("csrc") / "kernel.cpp"
FLAGS = [
    "-O2",
    "-std=c++17",
    "-ffp-contract=fast",  # fused multiply-adds, without the reordering of -ffast-math
    "-fno-strict-aliasing",  # floats are read as vectors and as integers
]
#: torch's wheels for macOS bring LLVM's OpenMP runtime. Sharing it keeps to one pool of threads.
TORCH_OPENMP = Path(torch.__file__).parent / "lib" / "libomp.dylib"


def build() -> Path:
    """The shared library, which is compiled unless the cache has it. Raises if there is no working compiler."""
    compiler = [os.environ.get("CXX", "c++"), *FLAGS, "-shared", "-fPIC"]
    command = [*compiler, *_processor_flags(compiler)]
    threaded = [["-fopenmp"]]
    if TORCH_OPENMP.exists():
        # Apple's clang refuses -fopenmp only because it ships no runtime. Its front end still compiles OpenMP.
        threaded.insert(0, ["-Xclang", "-fopenmp", str(TORCH_OPENMP), f"-Wl,-rpath,{TORCH_OPENMP.parent}"])
    for flags in threaded:
        if _links([*command, *flags]):
            return _compile([*command, *flags])
    built = _compile(command)
    log.warning("The CPU kernel runs on one thread, as %s has no OpenMP. Set CXX to a compiler that has.", compiler[0])
    return built


def _processor_flags(compiler: list[str]) -> list[str]:
    """All of this processor's instructions, unless `DRAFTSMITH_MARCH` names fewer."""
    if chosen := os.environ.get("DRAFTSMITH_MARCH"):
        return [f"-march={chosen}"]
    if platform.machine().lower() not in ("arm64", "aarch64"):
        return ["-march=native"]
    # Older versions of Apple's clang lack this flag. Their default is the M1, which has dot products.
    return ["-mcpu=native"] if _links([*compiler, "-mcpu=native"]) else []


def _links(command: list[str]) -> bool:
    """Whether the command can make a library of an empty file."""
    with tempfile.TemporaryDirectory() as scratch:
        trial = [*command, "-x", "c++", os.devnull, "-o", str(Path(scratch, "empty.so"))]
        return subprocess.run(trial, capture_output=True, check=False).returncode == 0


def _compile(command: list[str]) -> Path:
    folder = cache_folder()
    built = folder / f"kernel-{_build_key(command)}.so"
    if built.exists():
        return built
    folder.mkdir(parents=True, exist_ok=True)
    # Several processes may build at once, and none may load a file that is half written.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch, built.name)
        compiling = [command[0], str(SOURCE), *command[1:], "-o", str(output)]
        subprocess.run(compiling, capture_output=True, check=True, errors="replace")
        output.replace(built)
    return built


def _build_key(command: list[str]) -> str:
    """A digest of all that the library depends on. Machines with different processors may share a home folder."""
    sources = [path.read_text() for path in [SOURCE, *sorted(SOURCE.parent.glob("*.h"))]]
    # The predefined macros name the compiler and this processor's instruction sets.
    list_macros = [*command, "-dM", "-E", "-x", "c++", os.devnull]
    macros = subprocess.run(list_macros, capture_output=True, text=True, check=True).stdout
    return digest([sources, command, sorted(macros.splitlines())])
