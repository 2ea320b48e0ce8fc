"""Parameters, memory and disk of a run, estimated from the model's config alone."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from draftsmith.data.sizes import bytes_per_token, stored_layers
from draftsmith.heads.base import Head
from draftsmith.pipeline.training import sketch_head
from draftsmith.pipeline.workspace import Workspace
from draftsmith.target.config import TargetConfig
from draftsmith.target.devices import choose_device, choose_dtype, kernel_runs
from draftsmith.target.gguf.file import is_gguf
from draftsmith.target.gguf.model import GgufModel
from draftsmith.target.quantisation import bits_per_weight
from draftsmith.target.source import read_config
from draftsmith.target.spec import TargetSpec
from draftsmith.train.config import ResolvedTrainConfig
from draftsmith.train.resolve import resolve_training

FLOAT32_BYTES = 4
#: For each parameter of the head: its weight, its gradient and up to two optimizer states.
TRAINING_BYTES = 4 * FLOAT32_BYTES
#: For each parameter of the head: the head itself, and two checkpoints with up to two optimizer states.
SAVED_BYTES = (1 + 2 * 3) * FLOAT32_BYTES


@dataclass(frozen=True)
class Estimate:
    """What a run will need. Sizes are in bytes."""

    target: TargetSpec
    target_parameters: int
    target_bits: float
    head_name: str
    head_parameters: int
    taps: tuple[int, ...]
    processes: int
    #: Whether training has the target's layers in memory too.
    trains_beside_target: bool
    training_memory: float
    disk_per_token: int
    #: For `data.rows`, if that is set.
    rows: int | None
    disk_for_rows: int

    @property
    def target_memory(self) -> int:
        return int(self.target_parameters * self.target_bits / 8)

    @property
    def disk_for_head(self) -> int:
        return self.head_parameters * SAVED_BYTES


def estimate(workspace: Workspace) -> Estimate:
    config = workspace.settings.config
    settings = workspace.target_settings()
    model_config = read_config(settings)
    spec = TargetSpec.from_config(str(settings.name), model_config)
    device = choose_device(settings.device)
    value_bytes = choose_dtype(settings.dtype, device, model_config, settings.loads_whole).itemsize
    target_bits = _target_bits(settings, device, model_config, 8 * value_bytes)
    data = config.data.sized_for(device.type, spec.context)
    train = resolve_training(config.train, device, spec)
    processes = workspace.processes.count

    with torch.device("meta"):
        text_config = model_config.get_text_config(decoder=True)
        model = AutoModelForCausalLM.from_config(text_config, trust_remote_code=settings.trust_remote_code)
    head = sketch_head(workspace, spec)
    target_parameters = sum(parameter.numel() for parameter in model.parameters())
    head_parameters = sum(parameter.numel() for parameter in head.parameters())

    online = data.features == "online"
    shared_matrices = 2 * spec.vocab_size * spec.hidden_size
    target_memory = target_parameters * target_bits / 8 if online else shared_matrices * value_bytes
    head_memory = head_parameters * TRAINING_BYTES / (processes if train.fsdp else 1)
    # A micro-batch holds at least one whole answer.
    micro_batch = max(train.batch_tokens / processes / train.accumulation, data.max_new_tokens)
    disk_per_token = bytes_per_token(spec, stored_layers(spec, data, head.taps), data.top_k)
    return Estimate(
        target=spec,
        target_parameters=target_parameters,
        target_bits=target_bits,
        head_name=type(head).__name__,
        head_parameters=head_parameters,
        taps=head.taps,
        processes=processes,
        trains_beside_target=online,
        training_memory=target_memory + head_memory + micro_batch * _activation_bytes(head, train),
        disk_per_token=disk_per_token,
        rows=data.rows,
        disk_for_rows=(data.rows or 0) * data.max_new_tokens * disk_per_token,
    )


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
    values_per_layer = 10 * head.target.hidden_size + 4 * head.target.intermediate_size
    return steps * head.options.get("num_layers", 1) * values_per_layer * FLOAT32_BYTES
