"""One optimizer step on a batch. It knows nothing of folders, clocks or signals."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from draftsmith.data.document import Document
from draftsmith.data.store import TokenStats
from draftsmith.errors import UserError
from draftsmith.fallback import passes
from draftsmith.heads import flex
from draftsmith.heads.base import Head, copy_head, hidden_linears
from draftsmith.target.signals import TargetSignals
from draftsmith.terminal import log
from draftsmith.train.batches import Shares, signals_of
from draftsmith.train.compiled import CompiledStates
from draftsmith.train.dataset import TrainingData
from draftsmith.train.objective import Objective
from draftsmith.train.optimizers import build_optimizers, output_matrices, placed_like, whole
from draftsmith.train.plan import TrainingPlan
from draftsmith.train.precision import computing_in
from draftsmith.train.softmax import Softmax, SoftmaxSampler
from draftsmith.transfers import pinned_for

#: Weights under their names, and optimizer state under `<weight's name>:<kind>`.
State = dict[str, Tensor]
ADAPTER_SCALE = 2  # alpha / rank, the factor on an adapter's output
#: oneDNN compiles a bfloat16 matmul for each new shape, which can take as long as the matmul. Padded shapes repeat.
CPU_MULTIPLE = 32


class StepInput(NamedTuple):
    """This process's part of one batch."""

    documents: list[Document]
    #: For the sampled softmax.
    stats: list[TokenStats]
    #: Whether it got no document, and has borrowed one, as every process must take part in a step.
    idle: bool
    global_documents: int


class Learner:
    """A head with its objective and optimizers, in this process or spread over several."""

    def __init__(self, head: Head, plan: TrainingPlan, data: TrainingData, state: State | None = None) -> None:
        """`head` is on its device, with the target's matrices attached. `state` is from an earlier `state()`."""
        self.head = head.train()
        self.config = config = plan.config
        self.seed = plan.seed
        self.data = data
        self.device = data.device
        # A step that has no deep drafts leaves some parameters unused.
        ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        # `train.precision` decides. A saved accelerate config's fp16 would scale the loss behind our back.
        self.accelerator = Accelerator(
            cpu=self.device.type == "cpu", device_placement=False, mixed_precision="no", kwargs_handlers=[ddp]
        )
        if config.lora_rank:
            add_lora(head, config.lora_rank)
        if state:
            head.load_state_dict({name: tensor for name, tensor in state.items() if ":" not in name})
        self._unsharded_head = copy_head(head) if config.fsdp else head

        outputs = output_matrices(head)
        if config.freeze_output:
            for output in outputs:
                output.requires_grad_(False)
        self._sampler = None
        if config.samples_softmax(len(head.vocabulary), any(output.requires_grad for output in outputs)):
            self._sampler = SoftmaxSampler(head.vocabulary, data.ranked_tokens, config.softmax_size)

        self.collator = data.collator(head, config.anchor_share, config.depth_keep, config.feature_noise)
        self.collator.position_skip = min(config.position_skip, head.target.context // 2)
        if self.device.type == "cpu" and config.precision == "bfloat16":
            self.collator.multiple = CPU_MULTIPLE
        self._bare_objective = Objective(head, config.loss)
        self.objective = self._distribute(self._bare_objective)
        self.optimizers = build_optimizers(head, config)
        held = self._optimizer_states()
        for key, tensor in (state or {}).items():
            name, _, kind = key.partition(":")
            if kind:
                held[name][kind] = placed_like(tensor.clone(), head.get_parameter(name))

    def compile(self, sample: list[Shares]) -> None:
        """Pad batches to a shape that suits those of `sample`, and compile the head for it."""
        turns = self.config.accumulation
        packs = [share[turn::turns] for shares in sample for share in shares for turn in range(turns)]
        collator = replace(self.collator, multiple=flex.BLOCK)
        collator.fix_shape(packs)
        assert collator.shape
        log.info("Compiling the head for batches of %d rows.", collator.shape[0])
        compiled = CompiledStates(collator.shape)
        batches = (collator.pack(self.data.features.fetch(pack)) for pack in packs if pack)
        batch = next(filter(compiled.fits, batches), None)
        if batch is None:
            return
        with computing_in(self.config.precision, self.head, self.device):
            if passes(lambda: compiled.compare(self.head, batch), "Training without compiling, which failed"):
                self.collator = collator
                self._bare_objective.states_of = compiled

    def fetch(self, shares: Shares) -> StepInput:
        """Read this process's share of a batch. Another thread may call this during a step."""
        batch = [entry for share in shares for entry in share]
        own_entries = shares[self.accelerator.process_index]
        documents = self.data.features.fetch(own_entries or batch[:1])
        for document in documents:
            document.signals = TargetSignals(*(pinned_for(part, self.device) for part in signals_of(document)))
        stats = list(self.data.features.token_stats(batch)) if self._sampler else []
        return StepInput(documents, stats, idle=not own_entries, global_documents=len(batch))

    def step(self, inputs: StepInput, number: int, learning_rate: float) -> Tensor:
        """It does not wait for the device, and returns all processes' loss, gradient norm and accuracy by depth.

        `number` counts steps from 0, and seeds the step's random draws.
        """
        softmax = self._sampler.draw(inputs.stats, number) if self._sampler else None
        sums = [self._backward(inputs, number, micro_step, softmax) for micro_step in range(self.config.accumulation)]
        totals = self.accelerator.reduce(torch.stack(sums).sum(0), "sum")
        gradients = [parameter.grad for parameter in self.head.parameters() if parameter.grad is not None]
        weights, rows, hits = totals[1:].view(3, -1)  # each [depths]
        total_weight = weights.sum().clamp_min(1e-9)

        # Processes average their gradients. Dividing by the weight of all of them makes the split irrelevant.
        scale = self.accelerator.num_processes / total_weight
        norm = whole(torch.nn.utils.get_total_norm(gradients)) * scale
        torch._foreach_mul_(gradients, scale * (self.config.clip / norm).clamp_max(1))

        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("lr_factor", 1)
            optimizer.step()
            optimizer.zero_grad()
        return torch.cat([torch.stack([totals[0] / total_weight, norm]), hits / rows.clamp_min(1)])

    def _backward(self, inputs: StepInput, number: int, micro_step: int, softmax: Softmax | None) -> Tensor:
        """Add one micro-batch's gradients. Returns its summed loss, and then its tallies."""
        config = self.config
        micro_batch = inputs.documents[micro_step :: config.accumulation]
        weight = 0.0 if inputs.idle or not micro_batch else 1.0
        batch = self.collator.pack(micro_batch or inputs.documents[:1], f"{self.seed}/{number}", weight)
        # DDP exchanges gradients once, after the last micro-batch. FSDP would have to hold them unsharded for that.
        defers_sync = micro_step + 1 < config.accumulation and not config.fsdp
        with self.accelerator.no_sync(self.objective) if defers_sync else nullcontext():
            with computing_in(config.precision, self.head, self.device):
                loss, tallies = self.objective(batch, softmax)
            self.accelerator.backward(loss)
        return torch.cat([loss.detach()[None], tallies.flatten()])

    def state(self) -> State:
        """All that a resumed run needs, whole and on the CPU. Every process must call this."""
        tensors = dict(self.head.state_dict())
        for name, held in self._optimizer_states().items():
            tensors |= {f"{name}:{kind}": held[kind] for kind in sorted(held)}
        return {name: whole(tensor).detach().cpu().contiguous() for name, tensor in tensors.items()}

    def snapshot(self) -> Head | None:
        """A copy of the head for decoding, with any LoRA merged. Every process must call this; the first gets it."""
        weights = {name: whole(tensor).detach() for name, tensor in self.head.state_dict().items()}
        if not self.accelerator.is_main_process:
            return None
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            raise UserError("The weights are not finite. The last checkpoint is untouched. Lower train.lr.")
        head = copy_head(self._unsharded_head).eval()
        head.load_state_dict(weights)
        merge_lora(head)
        return head

    def _distribute(self, objective: Objective) -> Any:
        if not self.config.fsdp:
            return self.accelerator.prepare_model(objective)
        # accelerate's own FSDP set-up runs on GPUs only; this one is the same everywhere.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        return fully_shard(objective, mesh=init_device_mesh(self.device.type, (self.accelerator.num_processes,)))

    def _optimizer_states(self) -> dict[str, State]:
        """For each trained weight, by its name, the very dict that its optimizer keeps for it."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.head.named_parameters()}
        groups = [(optimizer, group["params"]) for optimizer in self.optimizers for group in optimizer.param_groups]
        return {names[weight]: optimizer.state[weight] for optimizer, weights in groups for weight in weights}


def add_lora(head: Head, rank: int) -> None:
    """Freeze the head and add adapters. Its output matrix stays as it is."""
    from peft import LoraConfig, inject_adapter_in_model  # It is slow to import, and few runs need it.

    config = LoraConfig(r=rank, lora_alpha=ADAPTER_SCALE * rank, target_modules=list(hidden_linears(head)))
    inject_adapter_in_model(config, head)


def merge_lora(head: Head) -> None:
    """Add any adapters into their matrices, which leaves a plain head with its original tensor names."""
    for name, module in list(head.named_modules()):
        # peft wraps each adapted layer, and keeps the original as base_layer.
        if hasattr(module, "base_layer"):
            module.merge()
            head.set_submodule(name, module.get_submodule("base_layer"))
