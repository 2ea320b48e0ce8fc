"""What a run will need, from the model's config alone, and the choice that `data.features=auto` makes from that."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.sizes import bytes_per_token, free_disk, row_tokens, size_in_words, stored_layers
from draftsmith.errors import require_choice
from draftsmith.heads.base import Head
from draftsmith.memory import free_memory
from draftsmith.run.budget import MOST_TOKENS_PER_SECOND, TimeBudget, drafts_per_token, flops_per_token
from draftsmith.run.workspace import Workspace
from draftsmith.target.config import TargetConfig
from draftsmith.target.devices import choose_device, choose_dtype, kernel_runs
from draftsmith.target.gguf.file import is_gguf
from draftsmith.target.gguf.model import GgufModel
from draftsmith.target.quantisation import bits_per_weight
from draftsmith.target.source import ModelSource, read_config
from draftsmith.target.spec import TargetSpec
from draftsmith.target.weights import LARGE_MATRIX
from draftsmith.train.config import ResolvedTrainConfig
from draftsmith.train.optimizers import output_matrices
from draftsmith.train.plan import resolve_training

FLOAT32_BYTES = 4
OPTIMIZER_STATES = {"muon": 1, "adamw": 2}
#: Python with torch and transformers, or a GPU's context.
PROCESS_BYTES = 0.5e9
#: Scoring a head copies it to take a snapshot, to draft with it, and to save it.
SCORING_COPIES = 3
# Generous guesses at the arithmetic that writing answers gets. They only steer the choice; the disk is watched anyway.
ACCELERATOR_FLOPS = 1e14
CPU_FLOPS_PER_THREAD = 1.5e11
#: The rest is left for checkpoints, and for other programs.
SHARE_OF_FREE_DISK = 0.5
#: From the makers' data sheets: dense bfloat16 TFLOP/s, GB/s of memory, and its GB.
GPUS = {
    "a100": (312, 2039, 80),
    "b200": (2250, 8000, 180),
    "h100": (989, 3350, 80),
    "h200": (989, 4800, 141),
    "l4": (121, 300, 24),
    "l40s": (362, 864, 48),
    "rtx4090": (165, 1008, 24),
    "rtx5090": (209, 1792, 32),
}


class Gpu(NamedTuple):
    """One or more cards of a kind, with a process on each."""

    name: str
    cards: int
    flops: float
    bandwidth: float
    memory: float

    @classmethod
    def named(cls, text: str) -> "Gpu":
        """As in `h100` or `8xh100`."""
        count = re.match(r"([1-9]\d{0,3})x", text.lower())
        name = text.lower()[count.end() if count else 0 :]
        require_choice("dry_run", name, GPUS)
        teraflops, bandwidth, memory = GPUS[name]
        return cls(name.upper(), int(count[1]) if count else 1, teraflops * 1e12, bandwidth * 1e9, memory * 2**30)


class Estimate:
    """What a run will need. Sizes are in bytes."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        config = workspace.config
        self.gpu = gpu = Gpu.named(config.dry_run) if isinstance(config.dry_run, str) else None
        self.processes = processes = gpu.cards if gpu else workspace.processes.count
        self.settings = settings = workspace.target_settings()
        model_config = workspace.source.config if workspace.has_loaded_model else read_config(settings)
        #: Its tokenizer is not read.
        self.source = ModelSource(settings, model_config, cast(Any, None))
        self.spec = spec = TargetSpec.from_config(str(settings.name), model_config)
        self.device = device = torch.device("cuda") if gpu else choose_device(settings.device)
        self.data = config.data.sized_for(device.type, spec.context)
        seconds = (TimeBudget.of(config).data_deadline() or 0) * processes
        self.tokens = expected_tokens(spec, self.data, device, self.data.rows, seconds)
        self.head = head = workspace.sketch_head(spec, self.tokens)
        # A named GPU cannot be asked, and all of them have bfloat16.
        precision = "bfloat16" if gpu and config.train.precision == "auto" else config.train.precision
        asked = replace(config.train, precision=precision)
        self.train = train = resolve_training(asked, device, spec, type(head), self.tokens)

        with torch.device("meta"):
            text_config = model_config.get_text_config(decoder=True)
            model = AutoModelForCausalLM.from_config(text_config, trust_remote_code=settings.trust_remote_code)
        dtype_name = "bfloat16" if gpu and settings.dtype == "auto" else settings.dtype
        dtype = choose_dtype(dtype_name, device, model_config, settings.loads_whole)
        self.target_parameters = count_parameters(model)
        self.target_bits = _target_bits(settings, device, model_config, 8 * dtype.itemsize)
        self.target_memory = int(self.target_parameters * self.target_bits / 8)
        #: The target's embedding and output matrix, which the store holds too.
        self.shared_matrices = _shared_bytes(spec, model_config, settings, dtype)

        weights = count_parameters(head) * FLOAT32_BYTES
        gradients = _trained_parameters(head, train) * FLOAT32_BYTES
        optimizer = gradients * OPTIMIZER_STATES[train.optimizer]
        rounded_weights = 0 if train.precision == "float32" else weights / 2
        # A micro-batch holds at least one whole answer.
        micro_batch = max(train.batch_tokens / processes / train.accumulation, self.data.max_new_tokens)
        # These add up, as an allocator keeps what a step has freed.
        self.head_memory = PROCESS_BYTES + (weights + gradients + optimizer) / (processes if train.fsdp else 1)
        self.head_memory += rounded_weights + micro_batch * _activation_bytes(head, train) + SCORING_COPIES * weights
        embedding = 0 if head.own_embedding is None else head.own_embedding.numel() * dtype.itemsize
        self.head_memory += embedding * (1 + SCORING_COPIES)
        self.head_disk = 3 * (weights + embedding) + 2 * optimizer

    def fits(self) -> bool:
        """Whether the device has memory for training with the target's layers loaded."""
        is_elsewhere = self.workspace.has_loaded_model or self.workspace.holds_target or self.settings.device_map
        free = self.gpu.memory if self.gpu else free_memory(self.device)
        return self.head_memory + (0 if is_elsewhere else self.target_memory) < free


def count_parameters(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _trained_parameters(head: Head, train: ResolvedTrainConfig) -> int:
    frozen = output_matrices(head) if train.freeze_output else []
    return count_parameters(head) - sum(matrix.numel() for matrix in frozen)


def _shared_bytes(spec: TargetSpec, config: PreTrainedConfig, settings: TargetConfig, dtype: torch.dtype) -> int:
    values = spec.vocab_size * spec.hidden_size
    stays_narrow = settings.dtype == "auto" and values >= LARGE_MATRIX and config.dtype
    value_bytes = min(dtype.itemsize, config.dtype.itemsize) if stays_narrow else dtype.itemsize
    return values * value_bytes * (1 if getattr(config, "tie_word_embeddings", False) else 2)


def _target_bits(settings: TargetConfig, device: torch.device, config: PreTrainedConfig, dtype_bits: int) -> float:
    """The CPU kernel holds weights in the bits that they are stored in, and transformers in those of the dtype."""
    packed = device.type == "cpu" and not settings.loads_whole and kernel_runs(config)
    if settings.bits or (packed and is_gguf(settings.name)):
        return bits_per_weight(GgufModel(Path(str(settings.name))) if is_gguf(settings.name) else None, settings.bits)
    return min(dtype_bits, 8 * config.dtype.itemsize) if packed and config.dtype else dtype_bits


def _activation_bytes(head: Head, train: ResolvedTrainConfig) -> float:
    """What the backward pass keeps for each supervised token."""
    # A step keeps about ten vectors of the model's width, and four of the MLP's, in each layer.
    mlp_width = (head.options.get("shape") or {}).get("intermediate_size", head.target.intermediate_size)
    values_per_layer = 10 * head.target.hidden_size + 4 * mlp_width
    return drafts_per_token(head, train) * head.options.get("num_layers", 1) * values_per_layer * FLOAT32_BYTES


def expected_tokens(
    spec: TargetSpec, data: ResolvedDataConfig, device: torch.device, rows: int | None, seconds: float | None
) -> int | None:
    """What so many rows, or the seconds of all processes, will yield. With neither, it is unknown."""
    limits: list[float] = [rows * row_tokens(data)] if rows else []
    if seconds:
        flops = CPU_FLOPS_PER_THREAD * torch.get_num_threads() if device.type == "cpu" else ACCELERATOR_FLOPS
        limits.append(seconds * min(MOST_TOKENS_PER_SECOND, flops / flops_per_token(spec)))
    return int(min(limits, default=0)) or None


def stored_bytes(spec: TargetSpec, data: ResolvedDataConfig, taps: tuple[int, ...], tokens: int | None) -> int:
    layers = stored_layers(spec, replace(data, features="stored"), taps)
    return (tokens or 0) * bytes_per_token(spec, layers, data.top_k)


def choose_features(
    size: float, folder: Path, device: torch.device, fits_beside_target: Callable[[], bool]
) -> tuple[str, str]:
    """`stored` or `stream`, and why. Storing `size` bytes spares the target's passes, if the disk can serve them."""
    disk = free_disk(folder)
    may_take = f"They may take {size_in_words(size)}, and " if size else "Their size is not known yet, and "
    if size > SHARE_OF_FREE_DISK * disk:
        problem = f"{may_take}the disk has only {size_in_words(disk)} free"
    elif device.type == "cuda" and size > (memory := free_memory(torch.device("cpu"))):
        # What the page cache cannot hold is read from the disk in each epoch, more slowly than a GPU computes it.
        problem = f"{may_take}only {size_in_words(memory)} of memory could cache them"
    else:
        return "stored", f"{may_take}the disk has {size_in_words(disk)} free."
    if fits_beside_target():
        return "stream", f"{problem}."
    return "stored", f"{problem}, but training does not fit in memory beside the target."
