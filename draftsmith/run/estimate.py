"""What a run will need, from the model's config alone, and the choice that `data.features=auto` makes from that."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from draftsmith.data.buffer import buffer_bytes, default_buffer_tokens
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.sizes import bytes_per_token, free_disk, row_tokens, size_in_words, stored_layers
from draftsmith.data.sources import count_rows
from draftsmith.heads.base import Head
from draftsmith.memory import free_memory
from draftsmith.run.budget import MOST_TOKENS_PER_SECOND, TRAINING_EFFICIENCY, Pace, TimeBudget, flops_per_token
from draftsmith.run.forecast import Forecast, Gpu, roughly
from draftsmith.run.workspace import Workspace
from draftsmith.target.config import TargetConfig
from draftsmith.target.devices import choose_device, choose_dtype, kernel_runs
from draftsmith.target.gguf.file import is_gguf
from draftsmith.target.gguf.model import GgufModel
from draftsmith.target.quantisation import bits_per_weight
from draftsmith.target.source import ModelSource, read_config
from draftsmith.target.spec import TargetSpec
from draftsmith.target.weights import LARGE_MATRIX
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.config import ResolvedTrainConfig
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


class Estimate:
    """What a run will need. Sizes are in bytes."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        config = workspace.settings.config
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
        self.tokens = int(expected_tokens(spec, self.data, device, self.data.rows, seconds))
        self.head = head = workspace.sketch_head(spec, self.tokens or None)
        # A named GPU cannot be asked, and all of them have bfloat16.
        asked = (
            replace(config.train, precision="bfloat16") if gpu and config.train.precision == "auto" else config.train
        )
        self.train = train = resolve_training(asked, device, spec, type(head), self.tokens or None)

        with torch.device("meta"):
            text_config = model_config.get_text_config(decoder=True)
            model = AutoModelForCausalLM.from_config(text_config, trust_remote_code=settings.trust_remote_code)
        dtype_name = "bfloat16" if gpu and settings.dtype == "auto" else settings.dtype
        dtype = choose_dtype(dtype_name, device, model_config, settings.loads_whole)
        self.target_parameters = _count_parameters(model)
        self.target_bits = _target_bits(settings, device, model_config, 8 * dtype.itemsize)
        self.target_memory = int(self.target_parameters * self.target_bits / 8)
        #: The target's embedding and output matrix, which the store holds too.
        self.shared_matrices = _shared_bytes(spec, model_config, settings, dtype)

        weights = _count_parameters(head) * FLOAT32_BYTES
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

    def fits_beside_target(self) -> bool:
        """Whether the device has memory for training with the target's layers loaded."""
        is_elsewhere = self.workspace.has_loaded_model or self.workspace.holds_target or self.settings.device_map
        free = self.gpu.memory if self.gpu else free_memory(self.device)
        return self.head_memory + (0 if is_elsewhere else self.target_memory) < free

    def lines(self) -> Iterator[str]:
        """What `dry_run` prints."""
        spec, data, head = self.spec, self.data, self.head
        features, reason = data.features, "That is data.features."
        if data.features == "auto":
            size = stored_bytes(spec, data, head.taps, self.tokens)
            features, reason = choose_features(size, self.workspace.store_folder, self.device, self.fits_beside_target)
        is_online = features in ("stream", "online")
        memory = self.head_memory + (self.target_memory if is_online else self.shared_matrices)
        layers = stored_layers(spec, replace(data, features=features), head.taps)
        token_bytes = bytes_per_token(spec, layers, data.top_k)

        yield f"Target: {spec.name}, {self.target_parameters:,} parameters, {spec.shape}"
        yield f"Head: {type(head).__name__}, {_count_parameters(head):,} parameters, reading layers {list(head.taps)}"
        if move := self.workspace.move:
            yield f"It moves from {move.model.name}, whose weights are loaded for that too"
        yield f"Memory for the target's weights: {size_in_words(self.target_memory)} at {self.target_bits} bits"
        yield (
            f"Memory for training, in each of {self.processes} processes: "
            f"about {size_in_words(memory)}, {'with' if is_online else 'without'} the target's layers"
        )
        if self.gpu and memory > self.gpu.memory and not self.settings.device_map:
            yield f"That does not fit in the {size_in_words(self.gpu.memory)} of one {self.gpu.name}"
        yield f"Hidden states: {features}. {reason}"
        if features == "stream":
            held_bytes = buffer_bytes(spec, len({*head.taps, spec.num_layers}), data.top_k)
            held = data.buffer_tokens or default_buffer_tokens(held_bytes, self.device, self.processes)
            yield f"Memory for each process's replay buffer: {size_in_words(held * held_bytes)}, for {held:,} tokens"
        yield (
            f"Disk for data: {size_in_words(token_bytes * 1e6)} for each million tokens, "
            f"and {size_in_words(self.shared_matrices)} for the target's embedding"
        )
        if data.rows:
            yield f"Disk for {data.rows:,} rows: about {size_in_words(token_bytes * data.rows * row_tokens(data))}"
        yield f"Disk for the head and two checkpoints: about {size_in_words(self.head_disk)}"
        yield "Parameters and the bytes of a token are counted. A size after 'about' is an estimate."
        yield from self._forecast_lines(runs_target=features == "online")

    def _forecast_lines(self, runs_target: bool) -> Iterator[str]:
        workspace, data, train, gpu = self.workspace, self.data, self.train, self.gpu
        if gpu:
            pace = Pace.at(gpu.flops, self.head, train, runs_target)
            prefill = pace.writing * TRAINING_EFFICIENCY
            writing = gpu.writing_rate(self.spec, data, self.target_memory) if data.generates else prefill
            origin = f"estimate, from the data sheet of the {gpu.name}: no GPU has run this"
        else:
            pace = Pace.measure(self.head, train, self.device, runs_target)
            writing, origin = min(pace.writing, MOST_TOKENS_PER_SECOND), "estimate, from a matmul timed here"
        rates = {"Writing": (writing * self.processes, origin), "Training": (pace.training * self.processes, origin)}
        if not gpu:
            rates |= self._measured_rates()
        for work, (rate, origin) in rates.items():
            yield f"{work} rate: {roughly(rate)} supervised tokens/s ({origin})"
        is_local = all(source.path and Path(source.path).expanduser().exists() for source in data.sources)
        counts = [data.rows, count_rows(data.sources, data.skips_broken_rows) if is_local else None]
        most_tokens = min(filter(None, counts), default=0) * row_tokens(data)
        pace = Pace(training=rates["Training"][0], writing=rates["Writing"][0])
        yield from Forecast.of(workspace.settings.config, train, pace, most_tokens).lines(train.batch_tokens)

    def _measured_rates(self) -> dict[str, tuple[float, str]]:
        """Those that the run's store and checkpoint tell."""
        store, folder = self.workspace.existing_store(), self.workspace.folder
        rates = {}
        if store and store.seconds and store.entries:
            rates["Writing"] = store.counts()["supervised_tokens"] / store.seconds, f"measured, in {store.folder}"
        checkpoint = Checkpoints(folder.checkpoints).newest()
        if checkpoint and checkpoint.plan and not checkpoint.progress.rows_reached:  # A stream's clock has both.
            progress = checkpoint.progress
            if seconds := progress.seconds - progress.setup_seconds:
                tokens = (progress.step - 1) * checkpoint.plan.config.batch_tokens
                rates["Training"] = tokens / seconds, f"measured, in {folder.root}"
        return rates


def _count_parameters(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _trained_parameters(head: Head, train: ResolvedTrainConfig) -> int:
    outputs = {head.readout(depth)[0] for depth in range(head.trained_depth)} if train.freeze_output else set()
    return _count_parameters(head) - sum(map(_count_parameters, outputs))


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
    steps = sum(train.anchor_share * train.depth_keep**depth for depth in range(head.trained_depth))
    # A step keeps about ten vectors of the model's width, and four of the MLP's, in each layer.
    mlp_width = (head.options.get("shape") or {}).get("intermediate_size", head.target.intermediate_size)
    values_per_layer = 10 * head.target.hidden_size + 4 * mlp_width
    return steps * head.options.get("num_layers", 1) * values_per_layer * FLOAT32_BYTES


def expected_tokens(
    spec: TargetSpec, data: ResolvedDataConfig, device: torch.device, rows: int | None, seconds: float | None
) -> float:
    """What so many rows, or the seconds of all processes, will yield. With neither, it is unknown and counts as 0."""
    limits = []
    if rows:
        limits.append(float(rows * row_tokens(data)))
    if seconds:
        flops = CPU_FLOPS_PER_THREAD * torch.get_num_threads() if device.type == "cpu" else ACCELERATOR_FLOPS
        limits.append(seconds * min(MOST_TOKENS_PER_SECOND, flops / flops_per_token(spec)))
    return min(limits, default=0.0)


def stored_bytes(spec: TargetSpec, data: ResolvedDataConfig, taps: tuple[int, ...], tokens: float) -> float:
    return tokens * bytes_per_token(spec, stored_layers(spec, replace(data, features="stored"), taps), data.top_k)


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
