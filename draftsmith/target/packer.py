"""Pack a Llama-style model for the CPU kernel, with no more than one layer of it in memory.

transformers' own forward pass drives this. Each projection reads its weight when it is called, and each layer is packed
and dropped when it returns. So one reading of the files also gives the results that the kernel is checked against.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from draftsmith.kernel.packing import narrowest_dtype, pack
from draftsmith.kernel.quantise import GROUP, Grouped, Weight, quantise, row_chunks, to_dtype
from draftsmith.kernel.stack import pack_matrices
from draftsmith.target.backends.llama_cpu import float_bits, layer_parts
from draftsmith.target.gguf.file import FLOAT_TENSORS
from draftsmith.target.packed_cache import Sink
from draftsmith.target.selfcheck import SelfCheck
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import fingerprint_of_samples, samples_of
from draftsmith.target.stored import build_skeleton
from draftsmith.target.weights import LoadedWeights, Weights, embedding_names, open_weights
from draftsmith.target.windows import narrowed, wide_windows

# The parts besides the layers' matrices.
OUTPUT = "output"
PARAMETERS = "parameters"  # the embedding and the norms, under transformers' names
RECORD = "record"  # the fingerprint, what the self-check must find, and the unquantised model's predictions


def matrix_part(layer: int, matrix: str) -> str:
    return f"layers.{layer}.{matrix}"


class MatrixReader:
    """Reads a model's matrices as the kernel is to run them. `bits` is what `target.quantization` asks for."""

    def __init__(self, source: ModelSource, skeleton: PreTrainedModel, bits: int | None) -> None:
        self.source = source
        self.dtype = source.dtype
        self.bits = bits
        self.embedding_name, self.output_name = embedding_names(skeleton)
        self.weights = self._open(skeleton)

    def _open(self, skeleton: PreTrainedModel) -> Weights:
        source = self.source
        if not source.in_memory and not source.settings.adapter:
            weights = open_weights(source, skeleton)
            if weights and all(weights.shape_of(name) == value.shape for name, value in skeleton.named_parameters()):
                return weights
        # peft merges an adapter into a whole model. Of files that do not fit their config, loading says what is wrong.
        return LoadedWeights(source.load_model())

    def original(self, name: str) -> Weight:
        """A parameter as it is stored, rounded to the target's dtype if that is a half precision."""
        weight = self.weights.read(name)
        return weight if self.dtype == torch.float32 or self.comes_quantised(name) else to_dtype(weight, self.dtype)

    def comes_quantised(self, name: str) -> bool:
        gguf = self.source.gguf
        return gguf is not None and gguf.kind_of(name) not in FLOAT_TENSORS

    def rounded(self, name: str, original: Weight) -> Weight:
        """GGUF's other quantised types are held in 8 bits, whose rounding is small beside their own."""
        if not (self.bits or self.comes_quantised(name)) or original.shape[1] % GROUP:
            return original
        # As in llama.cpp, the output matrix is spared: its errors go straight into the logits.
        return quantise(original, 8 if name == self.output_name else self.bits or 8)

    def embedding(self) -> Tensor:
        """A token reads one row, so there is nothing to gain by quantising it."""
        table = self.original(self.embedding_name)
        if isinstance(table, Grouped) or self.comes_quantised(self.embedding_name):
            return to_dtype(table, torch.float16)
        return table.to(narrowest_dtype(table))


class Packer:
    """Packs once. With `compare`, it also records what the model predicts before it is quantised."""

    def __init__(self, kernel: ctypes.CDLL, source: ModelSource, bits: int | None, compare: bool, sink: Sink) -> None:
        self.kernel = kernel
        self.sink = sink
        self.compare = compare
        self.model = build_skeleton(source).eval()
        self.check = SelfCheck(self.model, source.chat, source.spec)
        self.reader = MatrixReader(source, self.model, bits)
        self.float_bits = float_bits(kernel, source.dtype)
        self.held: dict[nn.Module, Weight] = {}
        self.samples: dict[str, Tensor] = {}

    @torch.no_grad()
    def run(self) -> None:
        model = self.model
        reader = self.reader
        matrix_names = [name for name, value in model.named_parameters(remove_duplicate=False) if value.ndim == 2]
        # The first sequence meets the weights that are packed, and a second one the originals.
        tokens = torch.tensor([self.check.passage] * 2 if self.compare else [self.check.text])
        embedded = self._embed(tokens)
        self._prepare_model()
        past_windows = None
        if wide_windows(model.config):
            # The self-check narrows them, so such a model is read twice.
            with narrowed(model):
                past_windows = self._forward(embedded[:1], after_layer=lambda index: self.held.clear())
        output = self._forward(embedded, after_layer=self._pack_layer)
        self.sink(OUTPUT, pack(self.kernel, self.held.pop(model.lm_head), model.lm_head.bias, self.float_bits))

        if reader.weights.tied:
            matrix_names.remove(reader.output_name)
        fingerprint = fingerprint_of_samples(self.samples[name] for name in matrix_names)
        expected = self.check.expected_in(past_windows or output)
        record = {"fingerprint": torch.tensor(list(fingerprint.encode())), **expected._asdict()}
        if self.compare:
            record["original_logprobs"] = output.logits[1].log_softmax(-1)
        self.sink(RECORD, {name: tensor.clone() for name, tensor in record.items()})

    def _embed(self, tokens: Tensor) -> Tensor:
        """Also stores the embedding, with the norms and biases, and gives the model those."""
        reader = self.reader
        self.samples[reader.embedding_name] = samples_of(reader.original(reader.embedding_name))
        vectors = {}
        for name, value in list(self.model.named_parameters()):
            if value.ndim == 1:
                vectors[name] = reader.original(name).float().clone()
        set_parameters(self.model, vectors)
        table = reader.embedding()
        self.sink(PARAMETERS, {reader.embedding_name: table, **vectors})
        return table[tokens].float()

    def _prepare_model(self) -> None:
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Linear):
                module.forward = functools.partial(self._project, module, f"{name}.weight")  # type: ignore[method-assign]

    def _forward(self, embedded: Tensor, after_layer: Callable[[int], None]) -> Any:
        with contextlib.ExitStack() as hooks:
            for index, layer in enumerate(self.model.model.layers):
                hooks.enter_context(layer.register_forward_hook(lambda *_, index=index: after_layer(index)))
            return self.model(inputs_embeds=embedded, output_hidden_states=True, use_cache=False)

    def _project(self, linear: nn.Linear, name: str, x: Tensor) -> Tensor:
        original = self.reader.original(name)
        self.samples[name] = samples_of(original)
        self.held[linear] = self.reader.rounded(name, original)
        # [sequences, tokens, outputs]
        y = torch.stack(
            [_product(rows, weight) for rows, weight in zip(x, (self.held[linear], original), strict=False)]
        )
        return y if linear.bias is None else y + linear.bias

    def _pack_layer(self, index: int) -> None:
        layer = layer_parts(self.model)[index]
        for name, packed in pack_matrices(self.kernel, layer, self.float_bits, self.held.pop).items():
            self.sink(matrix_part(index, name), packed)


def _product(x: Tensor, weight: Weight) -> Tensor:
    """In float32, without a copy of the whole weight in that precision."""
    return torch.cat([F.linear(x, chunk.float()) for chunk in row_chunks(weight)], dim=-1)


def set_parameters(model: PreTrainedModel, tensors: dict[str, Tensor]) -> None:
    """Give a skeleton these tensors themselves, in their own precision."""
    for name, tensor in tensors.items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, nn.Parameter(tensor, requires_grad=False))
