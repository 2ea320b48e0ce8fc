"""Find a model, choose its device and precision, and load it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from draftsmith.errors import UserError, first_line
from draftsmith.files import digest
from draftsmith.kernel import binding
from draftsmith.kernel.linear import cpu_has_bfloat16
from draftsmith.paths import anchored
from draftsmith.target.backends.llama_torch import FAMILY
from draftsmith.target.chat import Chat
from draftsmith.target.config import TargetConfig
from draftsmith.target.spec import TargetSpec

KERNEL_WIDTH = 2048


def choose_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        name = accelerator.type if accelerator else "cpu"
    try:
        device = torch.device(name)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"target.device={name} cannot be used here: {first_line(error)}. Try auto.") from error


def fast_bfloat16(device: torch.device) -> bool:
    """Without the instructions for it, bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu" or cpu_has_bfloat16()


def choose_dtype(name: str, device: torch.device, config: Any) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type != "cpu":
        return torch.bfloat16 if fast_bfloat16(device) else torch.float16
    # The CPU kernel reads 16-bit weights in float32 too, and is exact. It holds the model three times over.
    small = config.model_type in FAMILY and config.hidden_size <= KERNEL_WIDTH
    return torch.float32 if not cpu_has_bfloat16() or (small and binding.library()) else torch.bfloat16


def _stamp(name: str, index_file: str) -> str:
    """Changes when the weights do, without reading them all: a hub commit, or samples of local files."""
    if not Path(name).is_dir():
        return Path(cached_file(name, index_file)).parent.name
    samples = [(Path(name) / index_file).read_text()]
    for file in sorted(Path(name).glob("*.safetensors")):
        size = file.stat().st_size
        with file.open("rb") as handle:
            for offset in range(0, size, max(256, size // 4096)):
                handle.seek(offset)
                samples.append(handle.read(256).hex())
    return digest(samples)


def _unopened(name: str, error: Exception) -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(f"{name} needs its own code. If you trust it, add target.trust_remote_code=true.")
    return UserError(
        f"Could not open the model {name!r}. Give a hub id or a folder with config.json and a tokenizer; "
        f"log in for gated models. ({first_line(error)})"
    )


def read_config(settings: TargetConfig) -> Any:
    if not (name := settings.name):
        raise UserError("No model was named. Add target.name=<hub id or folder>.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # The hub client and JSON each raise their own kinds.
        raise _unopened(name, error) from error
    if getattr(config, "is_encoder_decoder", False):
        raise UserError(f"{name} ({config.model_type}) is an encoder-decoder model. Choose a causal language model.")
    return config


@dataclass
class ModelSource:
    """A model whose config and tokenizer are read, which is quick, and whose weights are not."""

    settings: TargetConfig
    config: Any
    tokenizer: Any

    @classmethod
    def find(cls, settings: TargetConfig) -> "ModelSource":
        settings = replace(settings, name=anchored(settings.name), adapter=anchored(settings.adapter))
        config = read_config(settings)
        # An adapter that was trained with its own chat template ships its own tokenizer.
        adapted = settings.adapter and Path(settings.adapter, "tokenizer_config.json").exists()
        try:
            source = settings.adapter if adapted else settings.name
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=settings.trust_remote_code)
        except Exception as error:
            raise _unopened(str(source), error) from error
        if len(tokenizer) < 3:
            raise _unopened(str(source), FileNotFoundError("it has no tokenizer files"))
        return cls(settings, config, tokenizer)

    @property
    def name(self) -> str:
        name, adapter = str(self.settings.name), self.settings.adapter
        return f"{name} + {adapter}" if adapter else name

    @property
    def spec(self) -> TargetSpec:
        return replace(TargetSpec.from_config(self.name, self.config), adapter=self.settings.adapter)

    @property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.settings.template_args)

    def revision(self) -> str:
        stamp, adapter = _stamp(str(self.settings.name), "config.json"), self.settings.adapter
        try:
            return f"{stamp}+{_stamp(adapter, 'adapter_config.json')}" if adapter else stamp
        except (OSError, ValueError) as error:
            raise _bad_adapter(adapter, error) from error

    def load_model(self) -> Any:
        settings, device = self.settings, choose_device(self.settings.device)
        kind = self.config.model_type
        multimodal = kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and (
            kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        )
        try:
            model, report = (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_pretrained(
                settings.name,
                dtype=choose_dtype(settings.dtype, device, self.config),
                device_map=settings.device_map or {"": device},
                trust_remote_code=settings.trust_remote_code,
                use_safetensors=True,
                output_loading_info=True,
            )
        except Exception as error:
            raise UserError(f"Could not load {settings.name} as a causal model: {first_line(error)}") from error
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{settings.name} lacks {len(missing)} tensors, such as {missing[0]}. Use a whole checkpoint."
            )
        return _merge_adapter(model, settings.adapter) if settings.adapter else model


def _bad_adapter(adapter: str | None, error: Exception) -> UserError:
    return UserError(
        f"Could not apply the adapter {adapter!r}. Give a PEFT folder made for this model. ({first_line(error)})"
    )


def _merge_adapter(model: Any, adapter: str) -> Any:
    from peft import PeftModel

    try:
        cached_file(adapter, "adapter_model.safetensors")  # raises, where peft would fall back to a pickle
        return PeftModel.from_pretrained(model, adapter).merge_and_unload()
    except Exception as error:
        raise _bad_adapter(adapter, error) from error
