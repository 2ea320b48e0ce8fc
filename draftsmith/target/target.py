"""The frozen model behind the fastest runtime that passes its self-check."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from draftsmith.errors import UserError
from draftsmith.kernel import product
from draftsmith.kernel.linear import cpu_has_bfloat16
from draftsmith.target.backends.base import Backend
from draftsmith.target.backends.generic import GenericBackend
from draftsmith.target.backends.llama_cpu import LlamaCpuBackend
from draftsmith.target.backends.llama_torch import LlamaTorchBackend, why_not_tuned
from draftsmith.target.chat import Chat
from draftsmith.target.selfcheck import find_fault
from draftsmith.target.session import ChainSession, Session, TreeSession
from draftsmith.target.slots import BatchedSlots, SerialSlots, Slots
from draftsmith.target.source import KERNEL_WIDTH, ModelSource
from draftsmith.target.spec import SharedEmbeddings, TargetSpec, fingerprint
from draftsmith.terminal import log

TOY_WIDTH = 256  # a narrower model repays neither compiling nor 16-bit products
CHECK_TEXT = (
    "The old ferry crossed the river twice a day, once in the morning and once again just before the sun went down."
)


class Target:
    """`backend` is None for a model that can only verify chains."""

    def __init__(self, model: Any, chat: Chat, runtime: str = "auto", name: str | None = None) -> None:
        self.model, self.chat = model.eval(), chat
        self.spec = TargetSpec.from_config(name or model.name_or_path or "the model", model.config, fingerprint(model))
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        #: Whether many sequences at once may run in 16 bits, which training data can afford.
        self.rounds_data = False
        with torch.no_grad():
            self.backend = self._choose_backend(runtime)

    @classmethod
    def load(cls, checkpoint: ModelSource) -> "Target":
        model = checkpoint.load_model().requires_grad_(False)
        target = cls(model, checkpoint.chat, checkpoint.settings.runtime, checkpoint.name)
        target.spec = replace(target.spec, adapter=checkpoint.settings.adapter)
        # That takes one more copy of the weights, which a wide model cannot spare.
        target.rounds_data = (
            checkpoint.settings.dtype == "auto" and TOY_WIDTH <= target.spec.hidden_size <= KERNEL_WIDTH
        )
        return target

    def _builders(self, runtime: str) -> list[Callable[..., Any]]:
        """The runtimes to try, fastest first."""
        if runtime == "generic":
            return [GenericBackend]
        if reason := why_not_tuned(self.model):
            log.info("Using the generic runtime: %s.", reason)
            return [GenericBackend]
        width, automatic = self.spec.hidden_size, runtime == "auto"
        # For a wide model in half precision, oneDNN has the processor's own bfloat16 instructions.
        wide_and_halved = width > KERNEL_WIDTH and self.dtype == torch.bfloat16 and cpu_has_bfloat16()
        # Calling compiled code costs a CPU more than fusing saves. A CUDA graph pays that only once.
        compiled = runtime == "compiled" or (automatic and width >= TOY_WIDTH and self.device.type == "cuda")
        builders: list[Callable[..., Any]] = [LlamaCpuBackend.for_model] if automatic and not wide_and_halved else []
        if compiled:
            builders.append(functools.partial(LlamaTorchBackend, compiled=True))
        return [*builders, LlamaTorchBackend, GenericBackend]

    def _choose_backend(self, runtime: str) -> Backend | None:
        model, name = self.model, f"{self.spec.name} ({self.spec.model_type})"
        text = self.chat.encode(CHECK_TEXT)
        text = [token % self.spec.vocab_size for token in [*text, *range(3, 19)]]
        for build in self._builders(runtime):
            try:
                backend = build(model)
            except NotImplementedError as error:
                log.info("%s cannot verify trees: %s.", name, error)
                continue
            if backend is None:
                continue
            if not (fault := find_fault(model, text, functools.partial(TreeSession, backend), tree=True)):
                return backend
            log.warning("The %s runtime failed its check on %s, so falling back: %s.", backend.name, name, fault)
        if fault := find_fault(model, text, functools.partial(ChainSession, model), tree=False):
            raise UserError(f"draftsmith cannot verify drafts correctly on {name}: {fault}. Choose another model.")
        log.warning("%s decodes chains, not trees.", name)
        return None

    @property
    def runtime(self) -> str:
        return self.backend.name if self.backend else "generic (chains)"

    @property
    def stop_tokens(self) -> set[int]:
        stops = self.model.generation_config.eos_token_id
        return set() if stops is None else {stops} if isinstance(stops, int) else set(stops)

    @functools.cached_property
    def frozen(self) -> SharedEmbeddings:
        embed = self.model.get_input_embeddings()
        with torch.no_grad():
            # Calling the module applies any scaling, as Gemma's does.
            plain = type(embed) is torch.nn.Embedding
            table = embed.weight if plain else embed(torch.arange(self.spec.vocab_size, device=embed.weight.device))
        output = self.model.get_output_embeddings().weight
        return SharedEmbeddings(table.detach().to(self.device), output.detach().to(self.device))

    def session(self, layers: tuple[int, ...] = ()) -> Session:
        """A sequence whose features are the entries `layers` of transformers' `hidden_states`."""
        return TreeSession(self.backend, layers) if self.backend else ChainSession(self.model, layers)

    def slots(self, count: int, capacity: int, layers: tuple[int, ...], prefix: list[int]) -> Slots:
        backend = self.backend
        if self.rounds_data and isinstance(backend, LlamaCpuBackend) and not backend.stack.bits and product.available():
            backend = LlamaCpuBackend.for_model(self.model, rounded=True)
        if backend:
            return BatchedSlots(backend, count, capacity, layers, prefix)
        return SerialSlots(lambda: self.session(layers))
