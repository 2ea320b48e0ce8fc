"""The one trainer."""

import functools
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from draftsmith.data.store import Entry
from draftsmith.errors import UserError
from draftsmith.heads.base import Head, copy_head
from draftsmith.heads.folder import save_head
from draftsmith.terminal import log, progress
from draftsmith.train.batches import Packer, global_batches
from draftsmith.train.checkpoints import Checkpoints, Progress, gather, restore_optimizers
from draftsmith.train.config import TrackConfig, TrainConfig
from draftsmith.train.examples import Examples
from draftsmith.train.lora import add_lora, merge_lora
from draftsmith.train.objective import Objective
from draftsmith.train.optimizers import build_optimizers, set_learning_rates, whole
from draftsmith.train.precision import computing_in
from draftsmith.train.softmax import SoftmaxSampler
from draftsmith.train.tracking import Tracker
from draftsmith.train.validation import validate

SAVE_SECONDS = 120


class Stopped(KeyboardInterrupt):
    """Training was interrupted, and has saved."""


@dataclass
class Plan:
    config: TrainConfig
    track: TrackConfig
    output_dir: Path
    seed: int
    seconds: float | None
    checkpoints: Checkpoints


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the end of the step."""
    received: list[int] = []
    kinds = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {kind: signal.signal(kind, lambda number, frame: received.append(number)) for kind in kinds}
    try:
        yield received
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)


class Trainer:
    def __init__(self, head: Head, examples: Examples, plan: Plan, device: torch.device) -> None:
        self.started = time.monotonic()
        self.examples, self.plan, self.config, self.device = examples, plan, plan.config, device
        config = plan.config
        unused = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        self.accelerator = Accelerator(cpu=device.type == "cpu", device_placement=False, kwargs_handlers=[unused])
        self.head = head.to(device).train()
        head.attach(examples.frozen)
        self.progress, tensors = plan.checkpoints.load(examples.identity) or (Progress(), {})
        if not (config.init_from or tensors):
            examples.initialise(head, self.ranked, config.fitted_start)
        if config.lora_rank:
            add_lora(head, config.lora_rank)
        if tensors:
            head.load_state_dict({name: tensor for name, tensor in tensors.items() if ":" not in name})
        self.unsharded = copy_head(head) if config.fsdp else head
        outputs = {head.readout(depth)[0].weight for depth in range(head.trained_depth)}
        for output in outputs if config.freeze_output else ():
            output.requires_grad_(False)
        size = int(config.softmax_size or 0)
        samples = len(head.vocabulary) > 2 * size and not any(output.requires_grad for output in outputs)
        self.sampler = SoftmaxSampler(head.vocabulary, self.ranked, size) if samples else None
        self.objective = self._distribute(Objective(head, config.loss))
        self.optimizers = build_optimizers(head, config)
        restore_optimizers(head, self.optimizers, tensors)
        sampling = config.anchor_share, config.depth_keep, config.feature_noise
        self.packer = Packer(examples.places(head.taps), head.trained_depth, device, *sampling)

    @functools.cached_property
    def ranked(self) -> Tensor:
        """Ranking reads the store, and only a new head or a sampled softmax needs it."""
        return self.examples.tokens_by_frequency().to(self.device)

    def _distribute(self, objective: Objective) -> Any:
        if not self.config.fsdp:
            return self.accelerator.prepare_model(objective)
        # accelerate's own FSDP set-up runs on GPUs only; this one is the same everywhere.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        return fully_shard(objective, mesh=init_device_mesh(self.device.type, (self.accelerator.num_processes,)))

    def _step(self, entries: list[Entry]) -> dict[str, Any]:
        accelerator, config, step = self.accelerator, self.config, self.progress.step
        world, sums = accelerator.num_processes, []
        softmax = self.sampler and self.sampler.draw(
            [self.examples.store.token_stats(entry) for entry in entries], step
        )
        for turn in range(config.accumulation):
            share = entries[accelerator.process_index :: world][turn :: config.accumulation]
            documents = [self.examples.load(entry) for entry in share or entries[:1]]
            batch = self.packer.pack(documents, f"{self.plan.seed}/{step}", weight=float(bool(share)))
            waits = turn + 1 < config.accumulation and not config.fsdp
            with accelerator.no_sync(self.objective) if waits else nullcontext():
                with computing_in(config.precision, self.head, self.device):
                    loss, tallies = self.objective(batch, softmax)
                accelerator.backward(loss)
            sums.append(torch.cat([loss.detach()[None], tallies.flatten()]))
        total = accelerator.reduce(torch.stack(sums).sum(0), "sum").cpu()
        weights, rows, hits = total[1:].view(3, -1)
        weight = max(float(weights.sum()), 1e-9)
        # Processes average their gradients. Dividing by the weight of all of them makes the split irrelevant.
        gradients = [parameter.grad for parameter in self.head.parameters() if parameter.grad is not None]
        norm = float(whole(torch.nn.utils.get_total_norm(gradients))) * world / weight
        if not math.isfinite(norm + float(total[0])):
            raise UserError(
                f"The loss is not finite at step {step + 1}. The last checkpoint is untouched. "
                "Train in another output_dir with a lower train.lr, or with train.precision=float32."
            )
        torch._foreach_mul_(gradients, world / weight * min(1.0, config.clip / max(norm, 1e-9)))
        rate = set_learning_rates(self.optimizers, self.progress.share, step, config.warmup)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        accuracy = (hits / rows.clamp_min(1)).tolist()
        return {
            "step": step + 1,
            "loss": float(total[0]) / weight,
            "accuracy": accuracy,
            "lr": rate,
            "gradient_norm": norm,
        }

    def _evaluate(self) -> dict[str, Any]:
        """Validate, and write the head if it is the best so far."""
        weights = gather(self.head, [])
        if not self.accelerator.is_main_process:
            return {}
        head = copy_head(self.unsharded).eval()
        head.load_state_dict(weights)
        merge_lora(head)
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise UserError("The weights are not finite. The last checkpoint is untouched. Lower train.lr.")
        count = 32 if self.plan.seconds is None else max(2, min(32, int(self.plan.seconds / 15)))
        figures = validate(head, self.examples, self.config.loss, count)
        # A short decode is noisy, so a later head gives way only to one that is clearly better.
        if figures["acceptance_length"] >= 0.98 * self.progress.best:
            self.progress.best = max(self.progress.best, figures["acceptance_length"])
            folder, store = self.plan.output_dir / "head", self.examples.store
            notes = {"step": self.progress.step, "seconds": round(self.progress.seconds), **figures}
            data = {"folder": os.path.relpath(store.folder.resolve(), folder.resolve()), **store.counts()}
            recipe = asdict(self.config) | {"init_from": bool(self.config.init_from)}
            save_head(head, folder, notes | {"data": data, "recipe": recipe})
        return figures

    def _save(self) -> None:
        tensors = gather(self.head, self.optimizers)
        if self.accelerator.is_main_process:
            self.plan.checkpoints.save(self.progress, self.examples.identity, tensors)

    def _advance(self, documents: int, earlier_seconds: float, signalled: bool) -> bool:
        """Count a step. All processes adopt one clock, and all stop if one was told to."""
        state, config = self.progress, self.config
        own = torch.tensor([[earlier_seconds + time.monotonic() - self.started, signalled]], device=self.device)
        state.seconds, stop = self.accelerator.gather(own).amax(0).tolist()
        state.step, state.documents = state.step + 1, state.documents + documents
        timed = state.seconds / self.plan.seconds if self.plan.seconds else 0.0
        if config.max_steps:
            state.share = 1.0 if timed >= 1 else state.step / config.max_steps
        else:
            state.share = min(1.0, max(timed, state.documents / len(self.examples.training) / config.max_epochs))
        return bool(stop)

    def train(self) -> None:
        state, config, plan = self.progress, self.config, self.plan
        if state.share >= 1:
            log.info("Training had already finished, at step %d.", state.step)
            if not (plan.output_dir / "head").exists():
                state.best = 0.0
                self._evaluate()
            return
        if state.step:
            log.info("Resuming from step %d.", state.step)
        main = self.accelerator.is_main_process
        tracker = Tracker(plan.track, plan.output_dir, plan.checkpoints.settings, state.step) if main else None
        earlier, saved, note = state.seconds, state.seconds, ""
        batches = global_batches(self.examples.training, int(config.batch_tokens or 0), plan.seed, state.documents)
        try:
            with _deferred_signals() as signals, progress("train") as show:
                while state.share < 1:
                    line = self._step(entries := next(batches))
                    stop = self._advance(len(entries), earlier, bool(signals))
                    line |= {"seconds": round(state.seconds, 2), "epoch": state.documents / len(self.examples.training)}
                    if (due := int(state.share * config.evaluations + 1e-9)) > state.evaluations:
                        state.evaluations, line = due, line | self._evaluate()
                        note = f", held-out acceptance {line.get('acceptance_length', 0):.2f}"
                    if tracker:
                        tracker.log(line)
                    on_time = state.seconds - saved > max(SAVE_SECONDS, state.seconds / 20)
                    if (
                        stop
                        or state.share >= 1
                        or (state.step % config.save_every == 0 if config.save_every else on_time)
                    ):
                        self._save()
                        saved = state.seconds
                    show(state.share, f"step {state.step}, loss {line['loss']:.3f}{note}")
                    if stop:
                        raise Stopped(f"Stopped and saved at step {state.step}. The same command resumes.")
        finally:
            if tracker:
                tracker.finish()
