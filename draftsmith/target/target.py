"""The frozen model behind the fastest runtime that passes its self-check."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from draftsmith.errors import UserError
from draftsmith.fallback import FastPath, find_fault
from draftsmith.kernel import product
from draftsmith.kernel.linear import cpu_has_bfloat16
from draftsmith.target.backends.base import Backend
from draftsmith.target.backends.generic import GenericBackend
from draftsmith.target.backends.llama_cpu import LlamaCpuBackend
from draftsmith.target.backends.llama_torch import LlamaTorchBackend, why_not_tuned
from draftsmith.target.backends.recurrent import ChainPool
from draftsmith.target.chat import Chat
from draftsmith.target.devices import KERNEL_WIDTH
from draftsmith.target.info import TargetInfo
from draftsmith.target.selfcheck import SelfCheck
from draftsmith.target.session import Session, SessionPool, TreePool
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import UNNAMED, TargetSpec, fingerprint
from draftsmith.terminal import log

#: A narrower model repays neither compiling nor 16-bit products.
TOY_WIDTH = 256

#: Makes a runtime for a model, or returns None if this machine cannot run it.
BackendBuilder = Callable[[PreTrainedModel], Backend | None]


class Target(TargetInfo):
    """A loaded model, which runs sequences in a `pool`.

    `runtime` is the setting `target.runtime`. With `int16_batches`, the CPU kernel may write training data in 16-bit
    integers, whose rounding that can afford. Decoding is never rounded by it.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        chat: Chat,
        runtime: str = "auto",
        name: str | None = None,
        *,
        adapter: str | None = None,
        int16_batches: bool = False,
    ) -> None:
        spec = TargetSpec.from_config(name or model.name_or_path or UNNAMED, model.config, fingerprint(model))
        super().__init__(model, chat, replace(spec, adapter=adapter))
        self.model = model.eval()
        self.int16_batches = int16_batches
        with torch.no_grad():
            #: The runtime that verifies trees, if `verifies_trees`.
            self.backend = self._choose_backend(runtime)

    @classmethod
    def load(cls, source: ModelSource) -> "Target":
        """Load the model, if it is not in memory, and choose its runtime."""
        settings = source.settings
        model = source.load_model()
        if source.in_memory:
            # The caller may go on training this model, and has chosen its precision.
            return cls(model, source.chat, settings.runtime, source.name)
        model.requires_grad_(False)
        # Integer weights are one more copy of the model, which a wide one cannot spare.
        int16_batches = settings.dtype == "auto" and TOY_WIDTH <= source.spec.hidden_size <= KERNEL_WIDTH
        return cls(
            model, source.chat, settings.runtime, source.name, adapter=settings.adapter, int16_batches=int16_batches
        )

    @property
    def verifies_trees(self) -> bool:
        """False for a model that verifies only chains, such as one with recurrent layers."""
        return self.backend is not None

    @property
    def runtime(self) -> str:
        """The runtime's name. tuning.json is keyed on it, so a new name discards stored tunings."""
        return self.backend.name if self.backend else ChainPool.name

    def pool(self, layers: tuple[int, ...] = (), for_data: bool = False) -> SessionPool:
        """Sequences that share a cache. Their features are the entries `layers` of transformers' `hidden_states`."""
        backend = self.backend
        in_float_kernel = isinstance(backend, LlamaCpuBackend) and not backend.stack.bits
        if for_data and self.int16_batches and in_float_kernel and product.available():
            backend = LlamaCpuBackend.for_model(self.model, int16=True)
        if backend is None:
            return ChainPool(self.model, layers)
        return TreePool(backend, layers)

    def session(self, layers: tuple[int, ...] = ()) -> Session:
        """One sequence with a cache of its own."""
        return self.pool(layers).open()

    def _choose_backend(self, runtime: str) -> Backend | None:
        """The first runtime that agrees with transformers on a tree. With none, the model must at least do chains."""
        name = f"{self.spec.name} ({self.spec.model_type})"
        check = SelfCheck(self.model, self.chat, self.spec)
        for build in self._backend_builders(runtime):
            try:
                backend = build(self.model)
            except NotImplementedError as error:
                log.info("%s cannot verify trees: %s.", name, error)
                continue
            if backend is None:
                continue
            fast_path = FastPath(f"The {backend.name} runtime failed its check on {name}, so falling back")
            if fast_path.passes(functools.partial(check.on_tree, backend)):
                return backend
        fault = find_fault(check.on_chain)
        if fault:
            raise UserError(f"draftsmith cannot verify drafts correctly on {name}: {fault}. Choose another model.")
        log.warning("%s decodes chains, not trees.", name)
        return None

    def _backend_builders(self, runtime: str) -> list[BackendBuilder]:
        """The runtimes to try, fastest first."""
        if runtime == "generic":
            return [GenericBackend]
        reason = why_not_tuned(self.model)
        if reason:
            log.info("Using the generic runtime: %s.", reason)
            return [GenericBackend]

        width = self.spec.hidden_size
        # For a wide model in half precision, oneDNN has the processor's own bfloat16 instructions.
        onednn_is_faster = width > KERNEL_WIDTH and self.dtype == torch.bfloat16 and cpu_has_bfloat16()
        # Calling compiled code costs a CPU more than fusing saves. A CUDA graph pays that only once.
        compiling_pays = width >= TOY_WIDTH and self.device.type == "cuda"

        builders: list[BackendBuilder] = []
        if runtime == "auto" and not onednn_is_faster:
            builders.append(LlamaCpuBackend.for_model)
        if runtime == "compiled" or (runtime == "auto" and compiling_pays):
            builders.append(functools.partial(LlamaTorchBackend, compiled=True))
        return [*builders, LlamaTorchBackend, GenericBackend]
