"""The frozen model behind the fastest runtime that passes its self-check."""

import functools
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

from draftsmith.errors import UserError
from draftsmith.fallback import find_fault, passes
from draftsmith.ops import graphs
from draftsmith.ops.batch import Output
from draftsmith.ops.triton import why_not_triton
from draftsmith.target.backends.base import Backend
from draftsmith.target.backends.chains import ChainBackend
from draftsmith.target.backends.families import LLAMA_FAMILY
from draftsmith.target.backends.generic import GenericBackend, why_no_trees
from draftsmith.target.backends.native_torch import TorchBackend
from draftsmith.target.backends.parts import why_not_native
from draftsmith.target.info import TargetInfo
from draftsmith.target.packed import Packed, WeightPacker, load_packed
from draftsmith.target.quantisation import load_quantised, require_fp8
from draftsmith.target.runner import StaticRunner
from draftsmith.target.selfcheck import SelfCheck
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import comes_quantised, fingerprint, snapshot
from draftsmith.target.vision.tower import VisionTower
from draftsmith.target.weights import load_vision_tower
from draftsmith.terminal import log

#: A narrower model repays neither compiling nor a second packing for data.
TOY_WIDTH = 256


class Target(TargetInfo):
    """A loaded model, whose `backend` computes batches. Make one with `load`."""

    def __init__(self, source: ModelSource, digest: str, model: PreTrainedModel | None, packed: Packed | None) -> None:
        """Its weights are the kernel's if it is `packed`, and otherwise the model's. `digest` is their fingerprint."""
        super().__init__(source, digest, model)
        self._model = model
        self._packed = packed
        self._data_backend: Callable[[], Backend | None] = lambda: None
        if self.device.type == "cuda":
            # cuDNN's attention builds a plan for each new shape, in up to 0.4 s, and decoding meets one at every step.
            torch.backends.cuda.enable_cudnn_sdp(False)
        with torch.no_grad():
            self.backend: Backend = packed.backend if packed else self._choose_backend()
        if source.image_processor.reads_images:
            load_tower = functools.partial(load_vision_tower, source, model)
            self.backend.vision_tower = VisionTower(source.image_processor, load_tower)
        self._snapshot = None if model is None else snapshot(model)

    @classmethod
    def load(cls, source: ModelSource) -> "Target":
        """Pack the model for the CPU kernel if that runs it, and otherwise have transformers load it."""
        bits = source.settings.bits
        if source.settings.runtime == "triton" and (reason := why_not_triton(source.device)):
            raise UserError(f"target.runtime=triton cannot run here, as {reason}. Leave it out.")
        if source.settings.quantization == "fp8":
            require_fp8(source)
        model = source.load_model().eval() if source.in_memory else None
        if packed := load_packed(source, bits):
            return cls(source, packed.fingerprint, model, packed)
        if bits:
            model, original = load_quantised(source, bits)
            return cls(source, original, model, None)
        model = source.load_model()
        return cls(source, fingerprint(model), model, None)

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model. A packed target reads it when it is first asked for, which costs its memory."""
        if self._model is None:
            assert self._packed is not None
            source, backend = self.source, self._packed.backend
            if backend.quantised:
                with source.explaining_errors():
                    model = WeightPacker(backend.stack.kernel, source, source.settings.bits).quantised_model()
            else:
                model = source.load_model()
            model.generation_config = self.generation_model.generation_config
            self._model = self.generation_model = model
            self._snapshot = snapshot(model)
        return self._model

    def check_unchanged(self) -> None:
        """Runtimes hold copies of the weights, and caches hold what was computed with them."""
        if self._model is not None and snapshot(self._model) != self._snapshot:
            raise UserError("The model has been changed or moved since it was loaded. Pass it to draftsmith again.")

    def modules(self) -> list[nn.Module]:
        """All that holds its weights. The first has every parameter, some perhaps on the meta device."""
        if self._packed is None:
            return [self.model]
        backend = self._packed.backend
        linears = [part for part in backend.stack.owned if isinstance(part, nn.Module)]
        return [self._packed.skeleton, *linears, backend.unembed]

    @torch.inference_mode()
    def divergence(self) -> float | None:
        """The mean KL divergence from the unquantised model on a short passage, in nats, where that is known."""
        if self._packed is None or (original := self._packed.original_logprobs) is None:
            return None
        passage = SelfCheck(self._packed.skeleton, self.chat, self.spec).passage
        logprobs = self.prefill(passage, logits=len(passage)).logits.log_softmax(-1)
        return float((original.exp() * (original - logprobs)).sum(-1).mean())

    @property
    def runtime(self) -> str:
        """The runtime's name, with any quantisation."""
        name = self.backend.name
        settings = self.source.settings
        return f"{name}, {settings.quantization}" if settings.bits and not self._packed else name

    def prefill(self, tokens: list[int], layers: tuple[int, ...] = (), logits: int = 1) -> Output:
        """One text from its start: the hidden states `layers` of all its tokens, and the `logits` of its last ones."""
        return StaticRunner(self.backend, layers, [len(tokens)]).prefill([tokens], [logits])

    @property
    def data_in_int8(self) -> bool:
        """Whether the kernel writes data in int8, as it may with `target.dtype=auto`. A store's key records that."""
        if self._packed is None or self.source.in_memory or self.source.settings.dtype != "auto":
            return False
        backend = self._packed.backend
        pays = self.spec.hidden_size >= TOY_WIDTH and backend.stack.kernel.draftsmith_fast_groups()
        return bool(pays) and not backend.quantised and self.spec.model_type in LLAMA_FAMILY

    def data_backend(self) -> Backend:
        """The runtime that writes training data. All who hold it at one time share it."""
        if held := self._data_backend():
            return held
        packed = load_packed(self.source, bits=8) if self.data_in_int8 else None
        if packed is None:
            return self.backend
        packed.backend.vision_tower = self.backend.vision_tower
        self._data_backend = weakref.ref(packed.backend)
        return packed.backend

    def _choose_backend(self) -> Backend:
        """The first runtime that agrees with transformers on a tree. With none, the model must at least do chains."""
        name = f"{self.spec.name} ({self.spec.model_type})"
        if comes_quantised(self.model.config):
            # compressed-tensors unpacks its weights in the model's first pass.
            self.model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device))
        check = SelfCheck(self.model, self.chat, self.spec)
        for backend in self._tree_backends(name):
            with_graphs = " with CUDA graphs" if backend.captures else ""
            warning = f"The {backend.name} runtime{with_graphs} failed its check on {name}, so falling back"
            if passes(functools.partial(check.compare, backend), warning):
                return backend
        chains = ChainBackend(self.model)
        if fault := find_fault(functools.partial(check.compare, chains)):
            fix = "Upgrade transformers, or choose another model."
            raise UserError(f"draftsmith cannot verify drafts correctly on {name}: {fault}. {fix}")
        log.warning("%s decodes chains, not trees.", name)
        return chains

    def _tree_backends(self, name: str) -> Iterator[Backend]:
        """The runtimes to try, fastest first. Each is built only once those before it have failed."""
        if self.source.settings.runtime != "generic":
            if reason := why_not_native(self.model):
                log.info("Using the generic runtime: %s.", reason)
            else:
                yield from self._native_backends(self.source.settings.runtime)
        if reason := why_no_trees(self.model.config.get_text_config(decoder=True)):
            log.info("%s cannot verify trees: %s.", name, reason)
        else:
            yield GenericBackend(self.model)

    def _native_backends(self, runtime: str) -> Iterator[Backend]:
        auto_on_cuda = runtime == "auto" and self.device.type == "cuda"
        captures = graphs.captures(self.device)
        if runtime == "triton" or (auto_on_cuda and not why_not_triton(self.device)):
            from draftsmith.target.backends.native_triton import TritonBackend

            yield TritonBackend(self.model, graphs=captures)
        # Calling compiled code costs a CPU more than fusing saves. A CUDA graph pays that only once.
        if runtime == "compiled" or (auto_on_cuda and self.spec.hidden_size >= TOY_WIDTH):
            yield TorchBackend(self.model, compiled=True, graphs=captures)
        if captures:
            yield TorchBackend(self.model, graphs=True)
        yield TorchBackend(self.model)
