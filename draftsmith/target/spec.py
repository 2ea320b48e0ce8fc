"""What heads and stores know of a target without its layers, and how their files name it."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from draftsmith import migrations
from draftsmith.errors import UserError, explained
from draftsmith.kernel.quantise import GROUP, Grouped, Weight
from draftsmith.paths import absolute, relocated

#: The name of a model object that does not say where it came from.
UNNAMED = "the model"
#: The context of a model that states none, such as a recurrent one.
UNLIMITED_CONTEXT = 2**20
#: A model without attention heads is described as if it had heads of this size.
USUAL_HEAD_DIM = 64
FINAL_NORM_NAMES = ("norm", "ln_f", "norm_f", "final_layer_norm", "final_layernorm", "embedding_norm")

# Stored heads, stores and tunings hold fingerprints, so these two must not change.
FINGERPRINT_SAMPLES = 1024  # from each matrix
SMALLEST_SAMPLE = 1e-3  # Float16 cannot hold the smallest bfloat16 values, so those count as 0.
SNAPSHOT_SAMPLES = 16  # from each parameter

Number = TypeVar("Number", int, float)
JOINER = " + "  # between a model and its adapter, in a target's name


@dataclass(frozen=True)
class TargetSpec:
    """A target's identity and shapes. Heads and stores record it, so a new field needs a default."""

    name: str
    model_type: str
    hidden_size: int
    vocab_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    #: The most positions that a sequence may have.
    context: int
    rope_theta: float
    norm_eps: float
    #: Tells these weights from others of the same shapes. It is empty if they have not been read.
    fingerprint: str = ""
    #: The adapter that is merged in. `name` then ends with it.
    adapter: str | None = None
    #: The `model_type` of the multimodal model around the decoder, which some engines go by.
    outer_type: str | None = field(default=None, compare=False)

    @classmethod
    def from_config(cls, name: str, config: PreTrainedConfig) -> "TargetSpec":
        """The shapes of a model's text decoder. What its config does not state gets the value that is usual."""
        text = config.get_text_config(decoder=True)
        # Gemma 4's layers differ in their heads, and its config refuses to give one size for all.
        first_layer = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text

        def read(*keys: str, default: Number) -> Number:
            """The first of these settings that is one number. Some models have a list, with one for each layer."""
            for key in keys:
                if isinstance(getattr(first_layer, key, None), int | float):
                    return getattr(first_layer, key)
            return default

        heads = read("num_attention_heads", default=max(1, text.hidden_size // USUAL_HEAD_DIM))
        rope = getattr(text, "rope_parameters", None) or {}
        context = _context_length(read("max_position_embeddings", "max_seq_len", default=UNLIMITED_CONTEXT), rope)
        rope = rope.get("full_attention", rope)  # Gemma 3 has parameters for each type of layer.
        return cls(
            name=name,
            model_type=text.model_type,
            hidden_size=text.hidden_size,
            vocab_size=text.vocab_size,
            num_layers=text.num_hidden_layers,
            num_heads=heads,
            num_kv_heads=read("num_key_value_heads", default=heads),
            head_dim=read("head_dim", default=text.hidden_size // heads),
            intermediate_size=read("intermediate_size", default=4 * text.hidden_size),
            context=context,
            rope_theta=float(rope.get("rope_theta", 10_000.0)),
            norm_eps=read("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", default=1e-5),
            outer_type=None if text is config else config.model_type,
        )

    @property
    def model(self) -> str:
        """The hub id or folder of the model, without its adapter."""
        return self.name.removesuffix(JOINER + self.adapter) if self.adapter else self.name

    @property
    def default_taps(self) -> tuple[int, ...]:
        """Inputs of an early, a middle and the last layer. Engines cannot tap later than that."""
        early = min(2, self.num_layers // 4)
        middle = self.num_layers // 2
        last = self.num_layers - 1
        return tuple(sorted({early, middle, last}))

    @property
    def pre_norm_tap(self) -> int:
        """The tap of the last layer's output before the final norm, which transformers' `hidden_states` lacks."""
        return self.num_layers + 1

    @property
    def shape(self) -> str:
        """The main sizes, in words for a message."""
        return f"width {self.hidden_size}, {self.num_layers} layers, vocabulary {self.vocab_size}"


def _context_length(stated: int, rope: dict[str, Any]) -> int:
    """How many positions a model can read, given its `max_position_embeddings` and its `rope_parameters`."""
    kind = rope.get("rope_type")
    trained = rope.get("original_max_position_embeddings") or stated
    if kind == "longrope":
        # Past this point the model changes the frequencies of all earlier positions, which no cache survives.
        return trained
    if kind in ("yarn", "linear"):
        # These spread the trained positions over `factor` times as many, whatever is stated.
        return max(stated, int(trained * (rope.get("factor") or 1)))
    return stated


@dataclass
class SharedEmbeddings:
    """The target's input embedding and output matrix, both `[vocabulary, width]`, which heads borrow."""

    embedding: Tensor
    unembedding: Tensor


def final_norm(model: Any) -> nn.Module:
    """The norm that follows a transformers model's last layer."""
    decoder = model.get_decoder()
    for name in FINAL_NORM_NAMES:
        if isinstance(norm := getattr(decoder, name, None), nn.Module):
            return norm
    raise UserError(
        f"The final norm of {type(model).__name__} was not found. "
        "Neither data.features=vllm nor a head that reads the state before that norm works with this model."
    )


def fingerprint(model: nn.Module) -> str:
    """A hash of samples of every matrix, the same at any precision that the model is loaded in."""
    # An offloaded matrix is on the meta device.
    matrices = (parameter for parameter in model.parameters() if parameter.ndim >= 2 and not parameter.is_meta)
    return fingerprint_of_samples(map(samples_of, matrices))


def fingerprint_of_samples(samples: Iterable[Tensor]) -> str:
    """The same from `samples_of` each matrix, in the order of the model's parameters."""
    hashed = hashlib.sha256()
    for values in samples:
        rounded = values.bfloat16().float()
        rounded = torch.where(rounded.abs() < SMALLEST_SAMPLE, 0, rounded)
        hashed.update(rounded.cpu().numpy().tobytes())
    return hashed.hexdigest()[:16]


def samples_of(weight: Weight, samples: int = FINGERPRINT_SAMPLES) -> Tensor:
    """Evenly spaced values of a matrix, copied out in float32."""
    while is_wrapped(weight):
        inner_names, _ = weight.__tensor_flatten__()  # type: ignore[union-attr]
        weight = getattr(weight, inner_names[0])
    count = weight.shape.numel()
    spacing = max(1, count // samples)
    if isinstance(weight, Grouped):
        places = torch.arange(0, count, spacing)
        return weight.integers.flatten()[places] * weight.scales.flatten()[places // GROUP].float()
    return weight.detach().flatten()[::spacing].to(torch.float32, copy=True)


def snapshot(model: nn.Module) -> object:
    """A value that differs once the model is trained, moved or given other weights. It takes a few milliseconds."""
    parameters = [parameter for parameter in model.parameters() if not parameter.is_meta]
    # torch counts the writes to a tensor, except those through `.data`, which only its values show.
    writes = [0 if parameter.is_inference() else parameter._version for parameter in parameters]
    first = parameters[0]
    values = torch.cat([samples_of(parameter, SNAPSHOT_SAMPLES).to(first.device) for parameter in parameters])
    return first.device, first.dtype, writes, values.view(torch.int32).tolist()


def comes_quantised(config: PreTrainedConfig) -> bool:
    """Whether a checkpoint is stored in a quantised format, which transformers loads."""
    return bool(getattr(config, "quantization_config", None))


def is_quantised(model: PreTrainedModel) -> bool:
    """Whether a transformers model came quantised, or has been made so."""
    if comes_quantised(model.config) or any(map(is_wrapped, model.parameters())):
        return True
    return any(hasattr(module, "is_quantised") for module in model.modules())


def is_wrapped(weight: Weight) -> bool:
    """Whether a tensor stands for others, as torchao's do for integers and scales. It supports few operations."""
    return hasattr(weight, "__tensor_flatten__")


def target_record(spec: TargetSpec, folder: Path) -> dict[str, Any]:
    """The keys that name the target in a JSON file of `folder`."""
    shapes = asdict(spec)
    if spec.outer_type is None:
        del shapes["outer_type"]
    origin = {"model": spec.model, "adapter": shapes.pop("adapter")}
    if any(name and Path(name).is_absolute() for name in origin.values()):
        origin["saved_in"] = str(absolute(folder))
    return {"target": shapes, "origin": origin}


def recorded_target(record: dict[str, Any], folder: Path) -> TargetSpec:
    """The target that a JSON file of `folder` names, with its paths as they are today."""
    with explained(f"The record of the target in {folder} is damaged", "Restore it.", KeyError, TypeError):
        spec = TargetSpec(**record["target"])
        origin: dict[str, Any] = record.get("origin") or migrations.target_origin(spec.name, absolute(folder))
        model, adapter = origin["model"], origin["adapter"]
    if saved_in := origin.get("saved_in"):
        model = relocated(model, Path(saved_in), folder)
        adapter = adapter and relocated(adapter, Path(saved_in), folder)
    return replace(spec, name=JOINER.join(filter(None, [model, adapter])), adapter=adapter)
