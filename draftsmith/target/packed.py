"""The one way into the CPU kernel: pack a model's weights or map them from the cache, and check the backend on them.

transformers' own forward pass drives the packing. Each projection reads its weight when it is called, and each layer is
packed and dropped when it returns. So only one layer is in memory, and one reading of the files also gives the results
that the kernel is checked against.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from draftsmith.fallback import passes
from draftsmith.kernel import binding
from draftsmith.kernel.linear import KernelLinear, PanelLinear
from draftsmith.kernel.packing import LAYOUT_VERSION, narrowest_dtype, pack
from draftsmith.kernel.quantise import GROUP, Weight, quantise, row_chunks, to_dtype
from draftsmith.kernel.stack import MATRICES, KernelStack, pack_matrices
from draftsmith.ops.batch import Output
from draftsmith.target.backends.native_cpu import CpuBackend, sizes_of
from draftsmith.target.backends.parts import has_plain_projections, layer_parts, why_not_native
from draftsmith.target.devices import kernel_runs
from draftsmith.target.packed_cache import Sink, load_cached, pack_in_memory, worth_caching
from draftsmith.target.selfcheck import SelfCheck
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import fingerprint_of_samples, samples_of
from draftsmith.target.weights import embedding_names, open_weights
from draftsmith.terminal import log

# The parts besides the layers' matrices, which are `layers.<index>.<matrix>`.
OUTPUT = "output"
PARAMETERS = "parameters"  # all that is no linear layer's weight, under transformers' names
EXPECTED = "expected"  # what the self-check must find
ORIGINAL = "original"  # the fingerprint and the predictions of the model before it was quantised


class Packed(NamedTuple):
    """A model in the kernel."""

    backend: CpuBackend
    #: transformers' model, without the weights of its linear layers.
    skeleton: PreTrainedModel
    fingerprint: str
    #: Of a model that we quantised, what it predicted for the self-check's passage before, `[tokens, vocabulary]`.
    original_logprobs: Tensor | None


def load_packed(source: ModelSource, bits: int | None) -> Packed | None:
    """The model with weights of at most `bits` bits. None if the kernel cannot run it, or fails its check."""
    settings = source.settings
    wanted = source.device.type == "cpu" and settings.runtime == "auto" and not settings.device_map
    kernel = binding.library() if wanted and kernel_runs(source.config) else None
    if kernel is None:
        return None
    skeleton = source.build_skeleton()
    if why_not_native(skeleton) or (source.in_memory and not _is_like(source.load_model(), skeleton)):
        return None
    # A caller's own model is its own reference, as it may have hooks or patches that its config does not tell.
    is_reference = source.in_memory and not bits
    check = SelfCheck(source.load_model() if is_reference else skeleton, source.chat, source.spec)

    def pack(sink: Sink) -> None:
        with source.explaining_errors():
            WeightPacker(kernel, source, bits).pack(sink)

    if source.in_memory or not worth_caching(skeleton.num_parameters()):
        parts = pack_in_memory(pack)
    else:
        layout = [kernel.draftsmith_lanes(), kernel.draftsmith_fast_integers()]
        variant = [settings.adapter, str(source.dtype), bits, layout]
        key = [LAYOUT_VERSION, transformers.__version__, source.stamps, check.passage, check.text, check.layers]
        parts = load_cached(str(settings.name), variant, key, pack)

    skeleton.load_state_dict(parts[PARAMETERS], strict=False, assign=True)
    skeleton.tie_weights()
    layers = layer_parts(skeleton)
    matrices = [{name: parts[f"layers.{index}.{name}"] for name in MATRICES} for index in range(len(layers))]
    stack = KernelStack(kernel, layers, skeleton.get_decoder().norm, sizes_of(source.config), None, matrices)
    backend = CpuBackend(skeleton, stack, PanelLinear(kernel, parts[OUTPUT]))

    if not is_reference:
        check.expected = Output(**parts[EXPECTED])
    check.rounds_activations = backend.quantised
    warning = f"The {backend.name} runtime failed its check on {source.name}, so falling back"
    if not passes(functools.partial(check.compare, backend), warning):
        return None
    stored_in_16_bits = source.config.dtype in (torch.bfloat16, torch.float16)
    if settings.adapter and stored_in_16_bits and binding.Storage.FLOAT32 in stack.storages:
        log.info(
            "The adapter is merged exactly, in float32. Decoding then reads up to twice the bytes of the base model, "
            "and is slower. target.dtype=bfloat16 rounds the merged weights instead, which can change answers."
        )
    original = parts[ORIGINAL]
    return Packed(backend, skeleton, bytes(original["fingerprint"].tolist()).decode(), original.get("logprobs"))


def _is_like(model: PreTrainedModel, skeleton: PreTrainedModel) -> bool:
    """Whether a caller's model has just the parameters that its config describes, as ordinary tensors on the CPU."""
    own, described = (dict(one.named_parameters(remove_duplicate=False)) for one in (model, skeleton))
    if own.keys() != described.keys() or not has_plain_projections(model):
        return False
    return all(value.is_cpu and value.shape == described[name].shape for name, value in own.items())


class WeightPacker:
    """Reads a model's weights as the kernel is to run them, in at most `bits` bits. It serves for one call."""

    def __init__(self, kernel: ctypes.CDLL, source: ModelSource, bits: int | None) -> None:
        self.kernel = kernel
        self.source = source
        self.dtype = source.dtype
        self.bits = bits
        self.model = source.build_skeleton()
        self.embedding_name, self.output_name = embedding_names(self.model)
        self.axes = {name: value.ndim for name, value in self.model.named_parameters(remove_duplicate=False)}
        modules = self.model.named_modules()
        self.linears = {f"{name}.weight": module for name, module in modules if isinstance(module, nn.Linear)}
        self.reader = open_weights(source, self.model, self.axes)
        self.samples: dict[str, Tensor] = {}

    @torch.no_grad()
    def pack(self, sink: Sink) -> None:
        """Give each part to `sink` as soon as it is made."""
        model = self.model
        check = SelfCheck(model, self.source.chat, self.source.spec)
        parameters = self._other_parameters()
        sink(PARAMETERS, parameters)
        model.load_state_dict(parameters, strict=False, assign=True)
        model.get_input_embeddings().register_forward_hook(lambda module, ids, embedded: embedded.float())

        original = {}
        if self.bits and not (self.source.gguf and self.source.gguf.quantised_kinds):
            self._read_on_call(self._original)
            original["logprobs"] = model(input_ids=torch.tensor([check.passage])).logits[0].log_softmax(-1)

        # A model in half precision is multiplied in 16-bit integers, which are both faster and more precise.
        float_bits = 16 if self.dtype != torch.float32 and self.kernel.draftsmith_fast_integers() else None
        gated_attention = sizes_of(model.config).gated_attention
        layers = layer_parts(model)
        held: dict[nn.Module, Weight] = {}

        def pack_layer(index: int, *_: object) -> None:
            matrices = pack_matrices(self.kernel, layers[index], float_bits, held.pop, gated_attention)
            for name, packed in matrices.items():
                sink(f"layers.{index}.{name}", packed)

        self._read_on_call(lambda name: held.setdefault(self.linears[name], self._rounded(name)))
        for index, layer in enumerate(model.get_decoder().layers):
            layer.register_forward_hook(functools.partial(pack_layer, index))
        sink(EXPECTED, check.expected._asdict())
        sink(OUTPUT, pack(self.kernel, held.pop(model.lm_head), model.lm_head.bias, float_bits))
        sink(ORIGINAL, original | {"fingerprint": torch.tensor(list(self._fingerprint().encode()))})

    def quantised_model(self) -> PreTrainedModel:
        """transformers' model, whose linear layers run in the kernel."""
        parameters = {name: value.to(self.dtype) for name, value in self._other_parameters().items()}
        self.model.load_state_dict(parameters, strict=False, assign=True)
        for name, linear in self.linears.items():
            packed = KernelLinear(self.kernel, self._rounded(name), linear.bias)
            self.model.set_submodule(name.removesuffix(".weight"), packed)
        return self.model

    def _comes_quantised(self, name: str) -> bool:
        return self.source.gguf is not None and self.source.gguf.is_quantised(name)

    def _original(self, name: str) -> Weight:
        """A parameter as it is stored, rounded to the target's dtype if that is a half precision."""
        weight = self.reader.read(name)
        if self.dtype != torch.float32 and not self._comes_quantised(name):
            weight = to_dtype(weight, self.dtype)
        self.samples[name] = samples_of(weight)
        return weight

    def _rounded(self, name: str) -> Weight:
        """GGUF's other quantised types are held in 8 bits, whose rounding is small beside their own."""
        weight = self._original(name)
        if not (self.bits or self._comes_quantised(name)) or weight.shape[1] % GROUP:
            return weight
        # As in llama.cpp, the output matrix is spared: its errors go straight into the logits.
        return quantise(weight, 8 if name == self.output_name else self.bits or 8)

    def _other_parameters(self) -> dict[str, Tensor]:
        """All but the weights of linear layers: the embedding, and in float32 the norms, biases and convolutions."""
        small = [name for name in self.axes if name not in self.linears and name != self.embedding_name]
        parameters = {name: self._original(name).float().clone() for name in small}
        # A token reads one row of the embedding, so there is nothing to gain by quantising it.
        table = self._original(self.embedding_name)
        if type(self.model.get_input_embeddings()) is not nn.Embedding:
            dtype = self.dtype  # Gemma scales the rows in their own precision.
        elif isinstance(table, Tensor) and not self._comes_quantised(self.embedding_name):
            dtype = narrowest_dtype(table)
        else:
            dtype = torch.float16
        return parameters | {self.embedding_name: to_dtype(table, dtype)}

    def _read_on_call(self, read: Callable[[str], Weight]) -> None:
        def forward(name: str, bias: Tensor | None, x: Tensor) -> Tensor:
            """In float32, without a copy of the whole weight in that precision."""
            y = torch.cat([F.linear(x, chunk.float()) for chunk in row_chunks(read(name))], dim=-1)
            return y if bias is None else y + bias

        for name, linear in self.linears.items():
            linear.forward = functools.partial(forward, name, linear.bias)  # type: ignore[method-assign]

    def _fingerprint(self) -> str:
        """That of the loaded model, which counts a tied matrix once, and also those that no text reaches."""
        matrices = [name for name, axes in self.axes.items() if axes >= 2]
        if self.reader.tied:
            matrices.remove(self.output_name)
        for name in matrices - self.samples.keys():
            self._original(name)
        return fingerprint_of_samples(self.samples[name] for name in matrices)
