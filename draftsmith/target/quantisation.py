"""Quantise a loaded transformers model by swapping its linear layers: for our kernels on a CPU and on CUDA, and
for torchao elsewhere.

A model that the CPU kernel runs whole does not come this way, but through packed.py.
"""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from draftsmith.errors import UserError, explained
from draftsmith.kernel import binding
from draftsmith.kernel.linear import KernelLinear
from draftsmith.kernel.quantise import GROUP, quantise
from draftsmith.ops.triton import why_not_triton
from draftsmith.target.gguf.model import GgufModel
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import comes_quantised, fingerprint
from draftsmith.terminal import log

SCALE_BITS = 16 / GROUP
FP8_CAPABILITY = (8, 9)
#: torch's products in FP8 take a multiple of this many outputs.
FP8_OUTPUTS = 16


def bits_per_weight(gguf: GgufModel | None, bits: int | None) -> float:
    """About how many bits a packed weight takes, with its share of a scale."""
    if bits is None and gguf and gguf.quantised_kinds:
        bits = 4 if "Q4_0" in gguf.quantised_kinds else 8
    return bits + SCALE_BITS if bits else 16


def require_fp8(source: ModelSource) -> None:
    """Refuse `target.quantization=fp8` where it cannot run."""
    device = source.device
    has_fp8 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= FP8_CAPABILITY
    if not (_in_triton(source) and has_fp8):
        raise UserError("target.quantization=fp8 needs Triton, and one NVIDIA GPU from Ada or Hopper on. Use int8.")


def _in_triton(source: ModelSource) -> bool:
    """A CPU interprets them only where that is asked for."""
    settings = source.settings
    is_wanted = source.device.type == "cuda" or settings.runtime == "triton"
    return is_wanted and not settings.device_map and not why_not_triton(source.device)


def load_quantised(source: ModelSource, bits: int) -> tuple[PreTrainedModel, str]:
    """The quantised model, and the fingerprint of its original weights, so that one head serves both."""
    setting = f"target.quantization={source.settings.quantization}"
    if source.in_memory:
        raise UserError(
            f"{setting} works on a model object only if the CPU kernel runs that model. "
            "Pass the model's name, or quantise it yourself."
        )
    if comes_quantised(source.config):
        raise UserError(f"{source.name} is quantised already, and runs as it is. Leave out {setting}.")
    if source.device.type != "cpu" and not _in_triton(source):
        torchao_config(bits, source.device, source.dtype)  # which refuses before any weights are read
    # Until it is quantised, the model may not fit on the device.
    spread = bool(source.settings.device_map)
    model = source.load_model(None if spread else torch.device("cpu"))
    original = fingerprint(model)
    quantise_model(model, source, bits, None if spread else source.device)
    return model, original


def quantise_model(model: PreTrainedModel, source: ModelSource, bits: int, device: torch.device | None) -> None:
    """Swap the linear layers in place, and move the model to `device`. Heads borrow the output matrix, which stays."""
    output = model.get_output_embeddings()
    # A vision tower runs once for an image, on many rows, so quantising would only round its embeddings.
    text = model.get_decoder() if source.image_processor.reads_images else model
    linears = {name: one for name, one in text.named_modules() if type(one) is nn.Linear and one is not output}
    linears = {name: linear for name, linear in linears.items() if not linear.in_features % GROUP}
    if is_fp8 := source.settings.quantization == "fp8":
        linears = {name: linear for name, linear in linears.items() if not linear.out_features % FP8_OUTPUTS}
    _warn_of_the_rest(text, list(linears.values()))
    if _in_triton(source):
        from draftsmith.ops.triton.linear import Fp8Linear, GroupedLinear

        while linears:  # One at a time, so the device never holds the whole model in floats.
            name, linear = linears.popitem()
            text.set_submodule(name, Fp8Linear(linear.to(device)) if is_fp8 else GroupedLinear(linear.to(device), bits))
        model.to(device)
    elif (device or model.device).type != "cpu":
        swap_for_torchao(model, list(linears.values()), bits, device)
    elif kernel := binding.library():
        while linears:
            name, linear = linears.popitem()
            text.set_submodule(name, KernelLinear(kernel, quantise(linear.weight.data, bits), linear.bias))
    else:
        log.warning("Without the CPU kernel the weights are rounded, but take the memory and the time of floats.")
        for linear in linears.values():
            linear.weight.data = quantise(linear.weight.data, bits).float().to(linear.weight.dtype)


def _warn_of_the_rest(model: PreTrainedModel, linears: list[nn.Linear]) -> None:
    shared = {layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer}
    in_layers = sum(parameter.numel() for parameter in model.parameters() if parameter not in shared)
    share = sum(linear.weight.numel() for linear in linears) / in_layers
    if share < 0.9:
        others = f"The others, such as experts, are not plain linear layers with a multiple of {GROUP} inputs."
        log.warning("Only %.0f%% of the layers' weights are quantised. %s", 100 * share, others)


def torchao_config(bits: int, device: torch.device, dtype: torch.dtype) -> Any:
    """Weights alone are quantised, as a GPU that decodes waits for memory and not for arithmetic."""
    with explained(f"target.quantization on {device.type} needs torchao", "Install draftsmith[gpu].", ImportError):
        from torchao.quantization import Int4WeightOnlyConfig, Int8WeightOnlyConfig, PerGroup
    if bits == 8:
        return Int8WeightOnlyConfig(granularity=PerGroup(GROUP), set_inductor_config=False)
    if device.type != "cuda" or dtype != torch.bfloat16:
        raise UserError("target.quantization=int4 runs on a CPU, or on CUDA in bfloat16. Use int8, or another device.")
    # This layout's kernel, tinygemm, is a part of torch.
    return Int4WeightOnlyConfig(GROUP, int4_packing_format="tile_packed_to_4d", set_inductor_config=False)


def swap_for_torchao(model: PreTrainedModel, linears: list[nn.Linear], bits: int, device: torch.device | None) -> None:
    """Each layer is moved just before it is quantised, so the device never holds the whole model in floats."""
    config = torchao_config(bits, device or model.device, model.dtype)
    from torchao.quantization import quantize_

    problem = "torchao could not quantise this model here"
    with explained(problem, "Leave out target.quantization.", RuntimeError, AssertionError):
        for linear in linears:
            quantize_(linear if device is None else linear.to(device), config)
    if device is not None:
        model.to(device)
