"""What this machine has, and how fast it is. No path and no name of a user or host is shown."""

import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Iterator

import psutil
import torch

import draftsmith
from draftsmith.data.sizes import size_in_words
from draftsmith.doctor.models import SHAPES, as_target, random_model, usual_dtype
from draftsmith.spec.tuning import hardware
from draftsmith.target.runner import StaticRunner
from draftsmith.timing import best_seconds

PACKAGES = ("torch", "transformers", "accelerate", "datasets", "peft", "safetensors", "triton", "torchao", "gguf")
SWITCHES = ("DRAFTSMITH_NATIVE", "DRAFTSMITH_GRAPHS", "OMP_NUM_THREADS")
COMPILER_SECONDS = 20
BANDWIDTH_TEST_FLOATS = 2**28  # 1 GiB, far more than any processor's caches hold
BYTES_PER_WEIGHT = 2
PROMPT_TOKENS = 256


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = {
        "draftsmith": draftsmith.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "Packages": ", ".join(f"{name} {_version(name)}" for name in PACKAGES),
        "Processor": f"{hardware(torch.device('cpu'))}, {size_in_words(psutil.virtual_memory().total)}",
        "Compiler": _compiler(),
    }
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        details = f"compute capability {gpu.major}.{gpu.minor}, CUDA {torch.version.cuda or torch.version.hip}"
        facts[f"cuda:{index}"] = f"{gpu.name}, {size_in_words(gpu.total_memory)}, {details}"
    facts["Checked on"] = str(device)
    if switches := [f"{name}={os.environ[name]}" for name in SWITCHES if name in os.environ]:
        facts["Switches"] = " ".join(switches)
    return facts


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _compiler() -> str:
    program = shutil.which(os.environ.get("CXX", "c++"))
    if program is None:
        return "none found. Install g++ or clang for the CPU kernel"
    said = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=COMPILER_SECONDS, check=False)
    return said.stdout.partition("\n")[0] or "it does not tell its version"


def bytes_per_second(device: torch.device) -> float:
    block = torch.ones(BANDWIDTH_TEST_FLOATS, device=device)
    return block.nbytes / best_seconds(block.sum, device)


def operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Of torch's own matmul of two large matrices."""
    size = 1536 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / best_seconds(lambda: matrix @ matrix, device)


@torch.inference_mode()
def speed_table(device: torch.device) -> Iterator[str]:
    """Lines with the time for some work, and the least that it could take here."""
    shape = "135m" if device.type == "cpu" else "1b"
    dtype = usual_dtype(device)
    bandwidth = bytes_per_second(device)
    arithmetic = operations_per_second(device, dtype)
    model = random_model(SHAPES[shape], device, dtype)
    in_layers = sum(parameter.numel() for parameter in model.model.layers.parameters())
    in_output = model.lm_head.weight.numel()
    target = as_target(model)
    runner = StaticRunner(target.backend, (), [PROMPT_TOKENS], nodes=32, graphs=True)

    def prefill() -> None:
        runner.lengths[:] = 0
        runner.prefill([[1] * PROMPT_TOKENS])

    def line(title: str, work: Callable[[], object], tokens: int, logits: int) -> str:
        reading = (in_layers + in_output) * BYTES_PER_WEIGHT / bandwidth
        limit = max(reading, 2 * (tokens * in_layers + logits * in_output) / arithmetic)
        seconds = best_seconds(work, device)
        return f"{title:<24}{1000 * seconds:>8.1f}{1000 * limit:>8.1f}{seconds / limit:>7.2f}x"

    yield f"A random Llama of the {shape} shape, in {str(dtype).removeprefix('torch.')}. Runtime: {target.runtime}."
    yield f"The limit is what torch reaches here: {bandwidth / 1e9:,.0f} GB/s, and {arithmetic / 1e9:,.0f} GFLOP/s."
    yield f"{'':<24}{'ms':>8}{'limit':>8}{'ratio':>8}"
    yield line(f"A prompt of {PROMPT_TOKENS} tokens", prefill, PROMPT_TOKENS, logits=1)
    for title, nodes in (("A plain step", 1), ("A tree of 8 nodes", 8), ("A tree of 32 nodes", 32)):
        verify = functools.partial(runner.verify, [[1] * nodes], list(range(-1, nodes - 1)), path=[])
        yield line(title, verify, nodes, logits=nodes)
