"""What `dry_run` prints: memory, disk, tokens, steps and hours, for this machine or for a GPU that it does not have."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from draftsmith.data.answers import MAX_GPU_BATCH
from draftsmith.data.buffer import buffer_bytes, default_buffer_tokens
from draftsmith.data.sizes import bytes_per_token, row_tokens, size_in_words, stored_layers
from draftsmith.data.sources import count_rows
from draftsmith.engine.limits import SHARE_OF_FREE_MEMORY
from draftsmith.run.budget import EPOCHS_BY_STEPS, MOST_TOKENS_PER_SECOND, TRAINING_EFFICIENCY, Pace, flops_per_token
from draftsmith.run.estimate import Estimate, Gpu, choose_features, count_parameters, stored_bytes
from draftsmith.run.proxy import ProxyPhase, why_no_proxy
from draftsmith.run.workspace import Workspace
from draftsmith.target.small_model import small_model_name

#: The part of a GPU's bandwidth and arithmetic that a step of decoding is taken to reach.
DECODING_EFFICIENCY = 0.6


def dry_run_lines(workspace: Workspace) -> Iterator[str]:
    """No weights are fetched."""
    estimate = Estimate(workspace)
    features, reason = estimate.data.features, "That is data.features."
    if features == "auto":
        size = stored_bytes(estimate.spec, estimate.data, estimate.head.taps, estimate.tokens)
        features, reason = choose_features(size, workspace.store_folder, estimate.device, estimate.fits)
    yield from _sizes(estimate, features, reason)
    rates = _estimated_rates(estimate, runs_target=features == "online")
    if not estimate.gpu:
        rates |= _measured_rates(workspace)
    for work, (rate, origin) in rates.items():
        yield f"{work} rate: {_roughly(rate)} supervised tokens/s ({origin})"
    yield from _hours(estimate, Pace(training=rates["Training"][0], writing=rates["Writing"][0]))

    if not workspace.config.train.proxy or workspace.config.train.init_from:
        return
    if workspace.named_proxy and (phase := ProxyPhase.of(workspace)):
        yield f"Proxy: {phase.plan.in_words()} The figures above are for a head as wide as the target. On the proxy:"
        yield from (f"  {line}" for line in dry_run_lines(phase.on_proxy()))
    elif name := small_model_name(estimate.source):
        is_local = Path(str(estimate.settings.name)).exists()
        obstacle = why_no_proxy(workspace) or (is_local and "the target is local")
        choice = f"none, as {obstacle}" if obstacle else f"{name}, if the measured rates favour it"
        yield f"Proxy: {choice}. train.proxy={name} asks for that model, and shows what it needs."


def _sizes(estimate: Estimate, features: str, reason: str) -> Iterator[str]:
    spec, data, head, gpu = estimate.spec, estimate.data, estimate.head, estimate.gpu
    is_online = features in ("stream", "online")
    memory = estimate.head_memory + (estimate.target_memory if is_online else estimate.shared_matrices)
    token_bytes = bytes_per_token(spec, stored_layers(spec, replace(data, features=features), head.taps), data.top_k)

    yield f"Target: {spec.name}, {estimate.target_parameters:,} parameters, {spec.shape}"
    yield f"Head: {type(head).__name__}, {count_parameters(head):,} parameters, reading layers {list(head.taps)}"
    if move := estimate.workspace.move:
        yield f"It moves from {move.model.name}, whose weights are loaded for that too"
    yield f"Memory for the target's weights: {size_in_words(estimate.target_memory)} at {estimate.target_bits} bits"
    yield (
        f"Memory for training, in each of {estimate.processes} processes: "
        f"about {size_in_words(memory)}, {'with' if is_online else 'without'} the target's layers"
    )
    if gpu and memory > gpu.memory and not estimate.settings.device_map:
        yield f"That does not fit in the {size_in_words(gpu.memory)} of one {gpu.name}"
    yield f"Hidden states: {features}. {reason}"
    if features == "stream":
        held_bytes = buffer_bytes(spec, len({*head.taps, spec.num_layers}), data.top_k)
        held = data.buffer_tokens or default_buffer_tokens(held_bytes, estimate.device, estimate.processes)
        yield f"Memory for each process's replay buffer: {size_in_words(held * held_bytes)}, for {held:,} tokens"
    yield (
        f"Disk for data: {size_in_words(token_bytes * 1e6)} for each million tokens, "
        f"and {size_in_words(estimate.shared_matrices)} for the target's embedding"
    )
    if data.rows:
        yield f"Disk for {data.rows:,} rows: about {size_in_words(token_bytes * data.rows * row_tokens(data))}"
    yield f"Disk for the head and two checkpoints: about {size_in_words(estimate.head_disk)}"
    yield "Parameters and the bytes of a token are counted. A size after 'about' is an estimate."


def _estimated_rates(estimate: Estimate, runs_target: bool) -> dict[str, tuple[float, str]]:
    """Of all processes together, each with where it comes from."""
    if gpu := estimate.gpu:
        pace = Pace.at(gpu.flops, estimate.head, estimate.train, runs_target)
        writing = _decoding_rate(estimate, gpu) if estimate.data.generates else pace.writing * TRAINING_EFFICIENCY
        origin = f"estimate, from the data sheet of the {gpu.name}: no GPU has run this"
    else:
        pace = Pace.measure(estimate.head, estimate.train, estimate.device, runs_target)
        writing, origin = min(pace.writing, MOST_TOKENS_PER_SECOND), "estimate, from a matmul timed here"
    return {"Writing": (writing * estimate.processes, origin), "Training": (pace.training * estimate.processes, origin)}


def _decoding_rate(estimate: Estimate, gpu: Gpu) -> float:
    """A step of a full batch reads the weights and each sequence's cache, and computes a token for each."""
    spec, data, weight_bytes = estimate.spec, estimate.data, estimate.target_memory
    token_bytes = 2 * 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim  # keys and values, in 16 bits
    cache_bytes = token_bytes * row_tokens(data)
    room = SHARE_OF_FREE_MEMORY * (gpu.memory - weight_bytes)
    batch = max(1, min(data.batch_size or MAX_GPU_BATCH, room // cache_bytes))
    # On average, a sequence is half written.
    seconds = (weight_bytes + batch * cache_bytes / 2) / gpu.bandwidth + batch * flops_per_token(spec) / gpu.flops
    return min(MOST_TOKENS_PER_SECOND, DECODING_EFFICIENCY * batch / seconds)


def _measured_rates(workspace: Workspace) -> dict[str, tuple[float, str]]:
    """Those that the run's store and checkpoint tell."""
    store, checkpoint = workspace.existing_store(), workspace.checkpoints.newest()
    rates = {}
    if store and store.seconds and store.entries:
        rates["Writing"] = store.counts()["supervised_tokens"] / store.seconds, f"measured, in {store.folder}"
    if checkpoint and checkpoint.plan and not checkpoint.progress.rows_reached:  # A stream's clock has both.
        progress = checkpoint.progress
        if seconds := progress.seconds - progress.setup_seconds:
            tokens = (progress.step - 1) * checkpoint.plan.config.batch_tokens
            rates["Training"] = tokens / seconds, f"measured, in {workspace.folder.root}"
    return rates


def _hours(estimate: Estimate, pace: Pace) -> Iterator[str]:
    """`pace` is that of all processes together."""
    data, train = estimate.data, estimate.train
    is_local = all(source.path and Path(source.path).expanduser().exists() for source in data.sources)
    rows = count_rows(data.sources, data.skips_broken_rows) if is_local else None
    most_tokens = min(data.rows or math.inf, rows or math.inf) * row_tokens(data)
    total = estimate.workspace.config.seconds or math.inf
    tokens = min(most_tokens, total * (data.share or pace.data_share(pace.writing)) * pace.writing)
    if train.max_steps and not data.rows:
        tokens = min(tokens, train.max_steps * train.batch_tokens / EPOCHS_BY_STEPS)
    planned = train.max_steps * train.batch_tokens if train.max_steps else train.max_epochs * tokens
    trained = min(planned, (total - tokens / pace.writing) * pace.training)
    steps = f"{_roughly(trained / train.batch_tokens)} steps, or {trained / tokens:.1f} epochs"
    yield f"Data: {_roughly(tokens)} supervised tokens, in {_duration(tokens / pace.writing)} (estimate)"
    yield f"Training: {steps}, in {_duration(trained / pace.training)} (estimate)"


def _roughly(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"
