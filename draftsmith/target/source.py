"""Find a model, tell its revision, and load it."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from draftsmith.errors import UserError, first_line
from draftsmith.files import digest
from draftsmith.memory import is_out_of_memory, out_of_memory_error
from draftsmith.paths import absolute, anchored
from draftsmith.target.adapter import ADAPTER_WEIGHTS, base_of, resize_for, vocabulary_size
from draftsmith.target.chat import Chat
from draftsmith.target.config import TargetConfig
from draftsmith.target.devices import choose_device, choose_dtype
from draftsmith.target.gguf.file import is_gguf, split_paths
from draftsmith.target.gguf.model import GgufModel
from draftsmith.target.spec import UNNAMED, TargetSpec, fingerprint
from draftsmith.target.template import processor_template
from draftsmith.terminal import log

# A local file of weights is told from another by this many evenly spaced samples of this many bytes.
SAMPLES_PER_FILE = 4096
SAMPLE_BYTES = 256
#: Where tokenizer files are missing, transformers makes up a tokenizer with fewer tokens than this.
FEWEST_TOKENS = 3
SAVED_COPY = re.compile(r"\.(modules_to_save|original_module)\.")


@dataclass
class ModelSource:
    """A model whose config and tokenizer are read, which is quick, and whose weights need not be.

    Make one with `find` for a hub id, a folder or a GGUF file, or with `from_model` for a model that is loaded already.
    """

    settings: TargetConfig
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    _model: PreTrainedModel | None = field(default=None, repr=False)
    gguf: GgufModel | None = field(default=None, repr=False)

    @classmethod
    def find(cls, settings: TargetConfig) -> "ModelSource":
        """The model that `settings` names. Its own settings have absolute paths."""
        settings = _located(settings)
        gguf = GgufModel(Path(str(settings.name))) if is_gguf(settings.name) else None
        config = gguf.config if gguf else read_config(settings)
        # An adapter that was trained with its own chat template ships its own tokenizer.
        if settings.adapter and Path(settings.adapter, "tokenizer_config.json").exists():
            tokenizer = _read_tokenizer(settings.adapter, settings)
        else:
            tokenizer = gguf.tokenizer() if gguf else _read_tokenizer(str(settings.name), settings)
        return cls(settings, config, tokenizer, gguf=gguf)

    @classmethod
    def from_model(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, settings: TargetConfig
    ) -> "ModelSource":
        """A caller's own model, which is used as it is. Without a tokenizer, the one stored with the model is read."""
        if not hasattr(model, "config"):
            raise UserError(f"A model is a hub id, a folder or a transformers model, not {type(model).__name__}.")
        own_dtype = str(model.dtype).removeprefix("torch.")
        if settings.adapter or settings.dtype not in ("auto", own_dtype):
            raise UserError(
                "A model object is used as it is. Set its dtype and merge its adapter yourself, or pass its name."
            )
        if hasattr(model, "merge_and_unload"):
            raise UserError("Merge the adapter first, with model = model.merge_and_unload(), or pass adapter=<folder>.")
        name = anchored(str(model.name_or_path or ""))
        if tokenizer is None:
            if not name:
                raise UserError("This model does not say where it came from. Pass tokenizer=<its tokenizer>.")
            tokenizer = _read_tokenizer(name, settings)
        settings = replace(settings, name=name or UNNAMED, device=str(model.device))
        return cls(settings, model.config, tokenizer, model)

    @property
    def in_memory(self) -> bool:
        """Whether the model is a caller's object. Any files of its name may then hold other weights."""
        return self._model is not None

    @property
    def name(self) -> str:
        """The model's hub id or folder, followed by its adapter's."""
        name = str(self.settings.name)
        adapter = self.settings.adapter
        return f"{name} + {adapter}" if adapter else name

    @property
    def spec(self) -> TargetSpec:
        """The name and the shapes, without a fingerprint of the weights."""
        return replace(TargetSpec.from_config(self.name, self.config), adapter=self.settings.adapter)

    @property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.settings.template_args)

    @property
    def device(self) -> torch.device:
        """Where the model is, or will be loaded. A `device_map` may put parts of it elsewhere."""
        if self._model is not None:
            return self._model.device
        return choose_device(self.settings.device)

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the model has, or will be loaded in."""
        if self._model is not None:
            return self._model.dtype
        return choose_dtype(self.settings.dtype, self.device, self.config, self.settings.loads_whole)

    @property
    def auto_class(self) -> type[AutoModelForCausalLM]:
        """The class of transformers that builds this model. Of a multimodal one, only the text side is ever run."""
        model_type = self.config.model_type
        causal = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        multimodal = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        return AutoModelForImageTextToText if multimodal and not causal else AutoModelForCausalLM

    def revision(self) -> str:
        """A text that changes when the weights do, found without reading them all."""
        if self._model is not None:
            return fingerprint(self._model)
        revision = _revision_of(str(self.settings.name), "config.json")
        adapter = self.settings.adapter
        if not adapter:
            return revision
        try:
            return f"{revision}+{_revision_of(adapter, 'adapter_config.json')}"
        except (OSError, ValueError) as error:
            raise _adapter_error(adapter, error) from error

    def adapter_weights(self) -> str | None:
        """The path of the adapter's safetensors file, if there is an adapter."""
        adapter = self.settings.adapter
        if not adapter:
            return None
        try:
            return cached_file(adapter, ADAPTER_WEIGHTS)
        except (OSError, ValueError) as error:
            raise _adapter_error(adapter, error) from error

    def load_model(self, device: torch.device | None = None) -> PreTrainedModel:
        """The model with all its weights, and its adapter merged in. `device` stands in for its own."""
        if self._model is not None:
            return self._model
        self.adapter_weights()  # This raises without safetensors, where peft would go on to load a pickle.
        device = device or self.device
        try:
            model = self.gguf.load_model(self.dtype, device) if self.gguf else self._load_pretrained(device)
        except UserError:
            raise
        except Exception as error:
            raise self.load_error(error) from error
        adapter = self.settings.adapter
        return _merge_adapter(model, adapter) if adapter else model

    def _load_pretrained(self, device: torch.device) -> PreTrainedModel:
        settings = self.settings
        model, report = self.auto_class.from_pretrained(
            settings.name,
            dtype=self.dtype,
            device_map=settings.device_map or {"": device},
            trust_remote_code=settings.trust_remote_code,
            use_safetensors=True,
            use_kernels=settings.trust_remote_code,  # by default, transformers fetches code from the hub for a GPU
            output_loading_info=True,
        )
        missing = sorted(report["missing_keys"])
        if missing:
            raise UserError(
                f"{settings.name} lacks {len(missing)} tensors, such as {missing[0]}. Use a whole checkpoint."
            )
        if getattr(self.config, "quantization_config", None) and not getattr(model.config, "quantization_config", None):
            log.warning(
                "%s is stored quantised, but this machine cannot run that format, so it is held in 16 bits or more. "
                "MXFP4 needs an NVIDIA GPU and the packages triton and kernels.",
                settings.name,
            )
        return model

    def load_error(self, cause: Exception) -> UserError:
        """The error to raise when building the model or reading its weights fails."""
        if is_out_of_memory(cause):
            return out_of_memory_error("target", cause)
        return UserError(f"Could not load {self.settings.name} as a causal model: {first_line(cause)}")


def read_config(settings: TargetConfig) -> PreTrainedConfig:
    """The config of the model that `settings` names."""
    settings = _located(settings)
    name = settings.name
    if not name:
        raise UserError("No model was named. Add target.name=<hub id or folder>.")
    if is_gguf(name):
        return GgufModel(Path(name)).config
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # The hub client and JSON each raise their own kinds.
        raise _open_error(name, error) from error
    if getattr(config, "is_encoder_decoder", False):
        raise UserError(f"{name} ({config.model_type}) is an encoder-decoder model. Choose a causal language model.")
    if settings.adapter and (rows := vocabulary_size(settings.adapter)):
        config.get_text_config(decoder=True).vocab_size = rows
    return config


def _located(settings: TargetConfig) -> TargetConfig:
    """With absolute paths. An adapter that is named as the model becomes the adapter of its own base."""
    name = _locate(settings.name, "model")
    adapter = _locate(settings.adapter, "adapter")
    base = base_of(name) if name else None
    if base and adapter not in (None, name):
        raise UserError(f"target.name={name} is an adapter already. Give its model there, or leave out target.adapter.")
    return replace(settings, name=anchored(base) or name, adapter=name if base else adapter)


def _locate(name: str | None, what: str) -> str | None:
    """A hub id as it is, or a path made absolute. A path that is missing is refused before the hub is asked."""
    name = anchored(name)
    if name and is_gguf(name) and not Path(name).exists():
        raise UserError(
            f"Could not open the {what} {name!r}: there is no file {absolute(name)}. Correct the path. "
            "For a file on the hub, run `hf download <repository> <file>`, and give the path that it prints."
        )
    if name and _is_path(name) and not Path(name).exists():
        raise UserError(
            f"Could not open the {what} {name!r}: there is no folder {absolute(name)}. Correct the path, "
            "or give a hub id, which has the form owner/name."
        )
    return name


def _is_path(name: str) -> bool:
    """Whether a name cannot be a hub id, which is `name` or `owner/name`."""
    return name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1 or "\\" in name


def _read_tokenizer(name: str, settings: TargetConfig) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        raise _open_error(name, error) from error
    if len(tokenizer) < FEWEST_TOKENS:
        raise _open_error(name, FileNotFoundError("it has no tokenizer files"))
    tokenizer.chat_template = tokenizer.chat_template or processor_template(name)
    return tokenizer


def _revision_of(name: str, config_file: str) -> str:
    """The commit of a hub repository, or a digest of a folder's config and of samples of its weights."""
    if is_gguf(name):
        return digest(_samples_of(weight_files(name)))
    if not Path(name).is_dir():
        # The hub's cache keeps each file in a folder named after the commit.
        return Path(cached_file(name, config_file)).parent.name
    return digest([Path(name, config_file).read_text(), *_samples_of(weight_files(name))])


def weight_files(name: str) -> list[Path]:
    """The files that hold the weights of a local model or adapter. A hub id has none."""
    return split_paths(Path(name)) if is_gguf(name) else sorted(Path(name).glob("*.safetensors"))


def _samples_of(files: list[Path]) -> list[str]:
    samples = []
    for file in files:
        size = file.stat().st_size
        spacing = max(SAMPLE_BYTES, size // SAMPLES_PER_FILE)
        with file.open("rb") as handle:
            for offset in range(0, size, spacing):
                handle.seek(offset)
                samples.append(handle.read(SAMPLE_BYTES).hex())
    return samples


def _merge_adapter(model: PreTrainedModel, adapter: str) -> PreTrainedModel:
    from peft import PeftModel  # slow to import

    resize_for(model, adapter)
    try:
        tuned = PeftModel.from_pretrained(model, adapter, strict_adapter_check="ignore")
        # peft only warns of names that fit no layer, and its strict check refuses the copies that it saves itself.
        report = tuned.load_adapter(adapter, "default", strict_adapter_check="ignore")
        strays = [key for key in report.unexpected_keys if not SAVED_COPY.search(key)]
        if misfits := report.missing_keys + strays:
            raise ValueError(f"{len(misfits)} tensors fit no layer or are missing, such as {misfits[0]}")
        return tuned.merge_and_unload()
    except Exception as error:
        raise _adapter_error(adapter, error) from error


def _open_error(name: str, cause: Exception) -> UserError:
    if (files := sorted(Path(name).glob("*.gguf"))) and not weight_files(name):
        return UserError(f"{name} is a folder of GGUF files. Name one of them, such as {files[0]}.")
    if "trust_remote_code" in str(cause):
        return UserError(f"{name} needs its own code. If you trust it, add target.trust_remote_code=true.")
    return UserError(
        f"Could not open the model {name!r}. Give a hub id, a .gguf file, or a folder with config.json and a "
        f"tokenizer; log in for gated models. ({first_line(cause)})"
    )


def _adapter_error(adapter: str, cause: Exception) -> UserError:
    return UserError(
        f"Could not apply the adapter {adapter!r}. Give a PEFT folder made for this model. ({first_line(cause)})"
    )
