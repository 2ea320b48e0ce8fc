"""The `target.*` settings."""

from dataclasses import dataclass, field
from typing import Any

from draftsmith.errors import require_choice

#: A Mac's GPU is much nearer to a CPU than to a server's GPU, so it gets the same short answers and small batches.
SLOW_DEVICES = ("cpu", "mps")
#: Default answers are this many times as long for a model that thinks.
THINKING_FACTOR = 4

QUANTIZATION_BITS = {"none": None, "int8": 8, "int4": 4, "fp8": 8}


@dataclass
class TargetConfig:
    """The model that is made faster, and how it is loaded and run."""

    name: str | None = None
    """A hub id, a folder with safetensors weights, or a `.gguf` file. By default, the head's or store's target."""
    adapter: str | None = None
    """A PEFT adapter to merge in: a hub id, or a folder, whose tokenizer is used if it has one."""
    dtype: str = "auto"
    """`float32`, `bfloat16` or `float16`. `auto` is bfloat16 where the hardware has it, and else float16 on a GPU
    and float32 on a CPU. For Llama-like models in the CPU kernel it is float32, with training data in int8."""
    device: str = "auto"
    """A torch device. `auto` prefers an accelerator."""
    device_map: str | None = None
    """A transformers device map, such as `auto`, to spread the model over GPUs."""
    runtime: str = "auto"
    """The first runtime to try: `auto` (the fastest), `triton` (the GPU kernels), `compiled` (native, with
    `torch.compile`), `eager` (native, without) or `generic` (the unmodified model)."""
    trust_remote_code: bool = False
    """Run the model's own code, and import the class that a stored head or run names."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Chat template arguments, as in `target.template_args.enable_thinking=false`."""
    processor_args: dict[str, Any] = field(default_factory=dict)
    """Image processor arguments, as in `target.processor_args.do_image_splitting=false`."""
    quantization: str = "none"
    """Quantise the weights to `int8` or `int4`, or on a GPU that has it to `fp8`. `none` uses them as stored."""

    @property
    def bits(self) -> int | None:
        """The bits of a weight that `quantization` asks for."""
        return QUANTIZATION_BITS[self.quantization]

    @property
    def loads_whole(self) -> bool:
        """Whether these settings need transformers to load all of any model."""
        return bool(self.adapter or self.device_map or self.runtime != "auto")

    def __post_init__(self) -> None:
        require_choice("target.dtype", self.dtype, ["auto", "float32", "bfloat16", "float16"])
        require_choice("target.quantization", self.quantization, list(QUANTIZATION_BITS))
        require_choice("target.runtime", self.runtime, ["auto", "triton", "compiled", "eager", "generic"])
