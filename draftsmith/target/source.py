"""Find a model, tell its revision, and load it."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from accelerate import init_empty_weights
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.models.auto import modeling_auto
from transformers.utils import CONFIG_NAME, cached_file

from draftsmith.errors import UserError, first_line
from draftsmith.files import digest
from draftsmith.kernel.quantise import to_dtype
from draftsmith.memory import out_of_memory_advice
from draftsmith.paths import absolute, anchored
from draftsmith.target import adapter as adapters
from draftsmith.target.chat import Chat
from draftsmith.target.config import TargetConfig
from draftsmith.target.devices import choose_device, choose_dtype
from draftsmith.target.gguf.file import is_gguf, split_paths
from draftsmith.target.gguf.model import GgufModel
from draftsmith.target.spec import JOINER, UNNAMED, TargetSpec, comes_quantised, fingerprint
from draftsmith.target.template import processor_template
from draftsmith.target.vision.processor import ImageProcessor
from draftsmith.terminal import log

# A local file of weights is told from another by this many evenly spaced samples of this many bytes.
SAMPLES_PER_FILE = 4096
SAMPLE_BYTES = 256
#: Where tokenizer files are missing, transformers makes up a tokenizer with fewer tokens than this.
FEWEST_TOKENS = 3
HUB_FILE_ADVICE = "For a file on the hub, run `hf download <repository> <file>`, and give the path that it prints."


@dataclass(eq=False)
class ModelSource:
    """A model whose config and tokenizer are read, which is quick, and whose weights need not be.

    Make one with `find` for a hub id, a folder or a GGUF file, or with `from_model` for a model that is loaded already.
    """

    settings: TargetConfig
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    _model: PreTrainedModel | None = field(default=None, repr=False)
    gguf: GgufModel | None = field(default=None, repr=False)
    #: Of its files when it was found. Any write to one changes them.
    stamps: list[tuple[str, int, int, int]] = field(default_factory=list, repr=False)
    #: Whether the vision tower is wanted even of a model that has a class without it.
    with_vision: bool = False

    @classmethod
    def find(cls, settings: TargetConfig) -> "ModelSource":
        """The model that `settings` names. Its own settings have absolute paths."""
        settings = _located(settings)
        stamps = _stamps(settings)
        gguf = GgufModel(Path(str(settings.name))) if is_gguf(settings.name) else None
        config = gguf.config if gguf else read_config(settings)
        # An adapter that was trained with its own chat template ships its own tokenizer.
        if settings.adapter and Path(settings.adapter, "tokenizer_config.json").exists():
            tokenizer = _read_tokenizer(settings.adapter, settings)
        else:
            tokenizer = gguf.tokenizer() if gguf else _read_tokenizer(str(settings.name), settings)
        return cls(settings, config, tokenizer, gguf=gguf, stamps=stamps)

    @classmethod
    def from_model(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, settings: TargetConfig
    ) -> "ModelSource":
        """A caller's own model, which is used as it is. Without a tokenizer or processor, the model's is read."""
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
        if not isinstance(tokenizer, ProcessorMixin):
            return cls(settings, model.config, tokenizer, model)
        source = cls(settings, model.config, copy.deepcopy(tokenizer.tokenizer), model)
        source.tokenizer.chat_template = tokenizer.chat_template or source.tokenizer.chat_template
        source.image_processor.processor = tokenizer
        return source

    @property
    def in_memory(self) -> bool:
        """Whether the model is a caller's object. Any files of its name may then hold other weights."""
        return self._model is not None

    @property
    def name(self) -> str:
        """The model's hub id or folder, followed by its adapter's."""
        return JOINER.join(filter(None, [self.settings.name, self.settings.adapter]))

    @property
    def spec(self) -> TargetSpec:
        """The name and the shapes, without a fingerprint of the weights."""
        return replace(TargetSpec.from_config(self.name, self.config), adapter=self.settings.adapter)

    @property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.settings.template_args, self.image_processor)

    @functools.cached_property
    def image_processor(self) -> ImageProcessor:
        return ImageProcessor(str(self.settings.name), self.config, self.tokenizer, self.settings.processor_args)

    @property
    def device(self) -> torch.device:
        """Where the model is, or will be loaded. A `device_map` may put parts of it elsewhere."""
        return choose_device(self.settings.device) if self._model is None else self._model.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the model has, or will be loaded in."""
        if self._model is not None:
            return self._model.dtype
        return choose_dtype(self.settings.dtype, self.device, self.config, self.settings.loads_whole)

    @property
    def auto_class(self) -> type[AutoModelForCausalLM]:
        """The class of transformers that builds this model."""
        model_type = self.config.model_type
        if model_type not in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            return AutoModelForCausalLM
        # Qwen3.5 has both classes, and an adapter fits only the one that it was trained on.
        adapts_whole = "language_model" in adapters.adapted_modules(self.settings.adapter)
        needs_whole = self.with_vision or self.in_memory or adapts_whole
        has_text_class = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        return AutoModelForCausalLM if has_text_class and not needs_whole else AutoModelForImageTextToText

    def revision(self) -> str:
        """A text that changes when the weights do, found without reading them all."""
        if self._model is not None:
            return fingerprint(self._model)
        revision = _revision_of(str(self.settings.name), CONFIG_NAME)
        adapter = self.settings.adapter
        with self.explaining_errors():
            return f"{revision}+{_revision_of(adapter, adapters.ADAPTER_CONFIG)}" if adapter else revision

    def check_unchanged(self) -> None:
        """Weights are read at different times, and all must be those of one model."""
        if not self.in_memory and _stamps(self.settings) != self.stamps:
            raise UserError(f"The files of {self.name} have changed since it was opened. Load it again.")

    def build_skeleton(self) -> PreTrainedModel:
        """The model with its generation config and buffers. Its parameters are on the meta device, and take no room."""
        config = copy.deepcopy(self.config)  # Building writes to it.
        options = {"dtype": self.dtype, "trust_remote_code": self.settings.trust_remote_code}
        with self.explaining_errors():
            # Some layers draw their initial values before they move to the meta device, which must not disturb a seed.
            with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
                skeleton = self.auto_class.from_config(config, **options)
            skeleton.generation_config = self._generation_config()
        return skeleton.requires_grad_(False).eval()

    def _generation_config(self) -> GenerationConfig:
        """As transformers reads it when it loads a model: from generation_config.json, or else from config.json."""
        if self._model is not None:
            return self._model.generation_config
        if self.gguf:
            return self.gguf.generation_config()
        name = str(self.settings.name)
        try:
            return GenerationConfig.from_pretrained(name)
        except OSError:
            return GenerationConfig.from_pretrained(name, config_file_name=CONFIG_NAME, _from_model_config=True)

    def load_model(self, device: torch.device | None = None) -> PreTrainedModel:
        """The model with all its weights, and its adapter merged in. `device` stands in for its own."""
        if self._model is not None:  # It is not frozen, as its owner may go on training it.
            return self._model
        self.check_unchanged()
        device = device or self.device
        with self.explaining_errors():
            model = self._load_gguf(self.gguf, device) if self.gguf else self._load_pretrained(device)
        if self.settings.adapter:
            model = adapters.merge_adapter(model, self.settings.adapter)
        return model.requires_grad_(False).eval()

    def _load_gguf(self, gguf: GgufModel, device: torch.device) -> PreTrainedModel:
        if gguf.quantised_kinds:
            log.info("Expanding the weights of %s to %s.", gguf.path.name, str(self.dtype).removeprefix("torch."))
        if not gguf.by_tensor:
            model = self._from_pretrained(gguf.path.parent, gguf_file=gguf.path.name, use_kernels=False)
            model.generation_config = gguf.generation_config()
            return model.to(device)
        model = self.build_skeleton()
        gguf.check_tensors(model)
        tensors = {name: to_dtype(gguf.read(name), self.dtype).to(device) for name, _ in model.named_parameters()}
        model.load_state_dict(tensors, strict=False, assign=True)
        model.tie_weights()
        return model.to(device)

    def _load_pretrained(self, device: torch.device) -> PreTrainedModel:
        settings = self.settings
        model = self._from_pretrained(
            str(settings.name),
            device_map=settings.device_map or {"": device},
            trust_remote_code=settings.trust_remote_code,
            use_safetensors=True,
            use_kernels=settings.trust_remote_code,  # by default, transformers fetches code from the hub for a GPU
        )
        if comes_quantised(self.config) and not comes_quantised(model.config):
            log.warning(
                "%s is stored quantised, but this machine cannot run that format, so it is held in 16 bits or more. "
                "MXFP4 needs an NVIDIA GPU and the packages triton and kernels.",
                settings.name,
            )
        return model

    def _from_pretrained(self, name: str | Path, **options: object) -> PreTrainedModel:
        """transformers would fill a missing tensor with random values."""
        model, report = self.auto_class.from_pretrained(name, dtype=self.dtype, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"{self.settings.name} lacks {len(missing)} tensors, such as {missing[0]}. Use a whole checkpoint."
            )
        return model

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """For building the model or reading its weights. The hub client, JSON and safetensors raise their own kinds."""
        try:
            with out_of_memory_advice("target"):
                yield
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Could not load {self.name} as a causal model: {first_line(error)}") from error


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
    if settings.adapter and (rows := adapters.vocabulary_size(settings.adapter)):
        config.get_text_config(decoder=True).vocab_size = rows
    return config


def _located(settings: TargetConfig) -> TargetConfig:
    """With absolute paths. An adapter that is named as the model becomes the adapter of its own base."""
    name = _locate(settings.name, "model")
    adapter = _locate(settings.adapter, "adapter")
    base = adapters.base_of(name) if name else None
    if base and adapter not in (None, name):
        raise UserError(f"target.name={name} is an adapter already. Give its model there, or leave out target.adapter.")
    return replace(settings, name=anchored(base) or name, adapter=name if base else adapter)


def _locate(name: str | None, what: str) -> str | None:
    """A hub id as it is, or a path made absolute. A path that is missing is refused before the hub is asked."""
    name = anchored(name)
    if not name or Path(name).exists():
        return name
    problem = f"Could not open the {what} {name!r}: there is no"
    if is_gguf(name):
        raise UserError(f"{problem} file {absolute(name)}. Correct the path. {HUB_FILE_ADVICE}")
    is_no_hub_id = name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1 or "\\" in name
    if is_no_hub_id:
        raise UserError(f"{problem} folder {absolute(name)}. Correct the path. A hub id has the form owner/name.")
    return name


def _read_tokenizer(name: str, settings: TargetConfig) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
        if len(tokenizer) < FEWEST_TOKENS:
            raise FileNotFoundError("it has no tokenizer files")
    except Exception as error:
        raise _open_error(name, error) from error
    tokenizer.chat_template = tokenizer.chat_template or processor_template(name)
    return tokenizer


def _revision_of(name: str, config_file: str) -> str:
    """The commit of a hub repository, or a digest of a folder's config and of samples of its weights."""
    if is_gguf(name):
        return digest(_samples_of(_weight_files(name)))
    if not Path(name).is_dir():
        # The hub's cache keeps each file in a folder named after the commit.
        return Path(cached_file(name, config_file)).parent.name
    return digest([Path(name, config_file).read_text(), *_samples_of(_weight_files(name))])


def _weight_files(name: str) -> list[Path]:
    """The files that hold the weights of a local model or adapter. A hub id has none."""
    return split_paths(Path(name)) if is_gguf(name) else sorted(Path(name).glob("*.safetensors"))


def _stamps(settings: TargetConfig) -> list[tuple[str, int, int, int]]:
    """Images and archives set a file's mtime back, but cannot set its ctime. A hub file's path has its commit."""
    files: list[Path | str | None] = []
    for name, config in ((settings.name, CONFIG_NAME), (settings.adapter, adapters.ADAPTER_CONFIG)):
        if name:
            files += [adapters.find_file(name, config), *_weight_files(name)]
    stats = {str(file): Path(file).stat() for file in files if file and Path(file).exists()}
    return [(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()]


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


def _open_error(name: str, cause: Exception) -> UserError:
    if (files := sorted(Path(name).glob("*.gguf"))) and not _weight_files(name):
        return UserError(f"{name} is a folder of GGUF files. Name one of them, such as {files[0]}.")
    if "trust_remote_code" in str(cause):
        return UserError(f"{name} needs its own code. If you trust it, add target.trust_remote_code=true.")
    return UserError(
        f"Could not open the model {name!r}. Give a hub id, a .gguf file, or a folder with config.json and a "
        f"tokenizer; log in for gated models. ({first_line(cause)})"
    )
