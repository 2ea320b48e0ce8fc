"""`dry_run=true`: parameters, memory and disk, estimated from the model's config alone."""

import os

import torch
from transformers import AutoModelForCausalLM

from draftsmith.cli.config import Request
from draftsmith.cli.training import sketch_head
from draftsmith.data.build import bytes_per_token, stored_layers
from draftsmith.target.source import choose_device, choose_dtype, read_config
from draftsmith.target.spec import TargetSpec
from draftsmith.train.sizing import sized_training

# Float32 weights, gradients and up to two optimizer states.
TRAINING_BYTES = 16


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.1f} MB"


def dry_run(request: Request) -> None:
    config, described = request.config, read_config(request.config.target)
    spec, device = TargetSpec.from_config(str(config.target.name), described), choose_device(config.target.device)
    width = choose_dtype(config.target.dtype, device, described).itemsize
    data, train = (
        config.data.sized_for(device.type, spec.context),
        sized_training(config.train, device, spec),
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            described.get_text_config(decoder=True), trust_remote_code=config.target.trust_remote_code
        )
    head = sketch_head(request, spec)
    frozen, trained = (sum(parameter.numel() for parameter in module.parameters()) for module in (model, head))
    world, stored = int(os.environ.get("WORLD_SIZE", 1)), data.features == "stored"
    steps = sum(train.anchor_share * train.depth_keep**depth for depth in range(head.trained_depth))
    rows = max(int(train.batch_tokens or 0) / world / train.accumulation, int(data.max_new_tokens or 0))
    # A drafting row keeps about ten vectors of the model's width, and four of the MLP's, in each layer.
    activations = (
        rows * steps * head.options.get("num_layers", 1) * (10 * spec.hidden_size + 4 * spec.intermediate_size) * 4
    )
    target_bytes = 2 * spec.vocab_size * spec.hidden_size * width if stored else frozen * width
    training = trained * TRAINING_BYTES / (world if train.fsdp else 1) + activations + target_bytes
    per_token = bytes_per_token(spec, stored_layers(spec, data, head.taps), data.top_k)
    lines = [
        f"Target: {spec.name}, {frozen:,} parameters, {spec.shape}",
        f"Head: {type(head).__name__}, {trained:,} parameters, reading layers {list(head.taps)}",
        f"Memory for the target's weights: {_size(frozen * width)} at {8 * width} bits",
        f"Memory for training, in each of {world} processes: about {_size(training)}, "
        f"{'without' if stored else 'with'} the target's layers",
        f"Disk for data: {_size(per_token * 1e6)} for each million tokens",
        f"Disk for the head and two checkpoints: at most {_size(trained * 28)}",
    ]
    if data.rows:
        lines.insert(
            -1, f"Disk for {data.rows:,} rows: about {_size(data.rows * int(data.max_new_tokens or 0) * per_token)}"
        )
    print("\n".join(lines))
