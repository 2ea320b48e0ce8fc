"""The small model of a target's family, which can draft for it and train its head."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from huggingface_hub import try_to_load_from_cache
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from draftsmith.errors import UserError, first_line
from draftsmith.target.chat import Chat
from draftsmith.target.source import ModelSource
from draftsmith.target.weights import file_of_each_tensor
from draftsmith.terminal import log

# An instruction-tuned model may add a few special tokens to its base model's: at most this many, and one in a hundred.
MAX_DIFFERING_TOKENS = 64
# A family's sizes pad their vocabularies differently, and fine-tunes add tokens.
VOCABULARY_TOLERANCE = 0.01
# A small model pays only where a token of the target reads this many times as many weights.
MIN_RATIO = 4


class OtherTokenizer(UserError):
    """Two models' token ids mean different things."""


class SmallModel(NamedTuple):
    """A family is told by its config, which renaming, fine-tuning and quantising leave as it is."""

    name: str
    parameters: float
    download_gb: float
    model_types: tuple[str, ...]
    vocab_size: int


SMALL_MODELS = (
    SmallModel("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, 0.3, ("llama",), 49_152),
    SmallModel("meta-llama/Llama-3.2-1B-Instruct", 1236e6, 2.5, ("llama",), 128_256),
    SmallModel("Qwen/Qwen2.5-0.5B-Instruct", 494e6, 1.0, ("qwen2", "qwen2_moe"), 151_936),
    SmallModel("Qwen/Qwen3-0.6B", 596e6, 1.5, ("qwen3", "qwen3_moe", "qwen3_next"), 151_936),
    SmallModel("Qwen/Qwen3.5-0.8B", 752e6, 1.7, ("qwen3_5_text", "qwen3_5_moe_text"), 248_320),
    SmallModel("google/gemma-3-270m-it", 268e6, 0.5, ("gemma3_text",), 262_144),
)

_found: WeakKeyDictionary[ModelSource, dict[str, ModelSource | None]] = WeakKeyDictionary()


def small_model_name(source: ModelSource) -> str | None:
    """The hub id of the family's small model, if it is known and far cheaper than the target. Contacts nobody."""
    small = _small_model(source)
    return small.name if small else None


def find_small_model(source: ModelSource, name: str = "auto") -> ModelSource | None:
    """That model, or the one named, with its weights on disk. If it cannot be had, the log says why, and only once."""
    found = _found.setdefault(source, {})
    if name not in found:
        if name != "auto" and not _is_at_hand(name):
            log.info("Downloading the small model %s.", name)
        found[name] = _find_in_family(source) if name == "auto" else _fetch(source, name)
    return found[name]


def open_small_model(source: ModelSource, name: str, trust_remote_code: bool = False) -> ModelSource:
    """The model `name`, to be run as the target is. It must have the target's tokenizer. No weights are fetched."""
    settings = replace(source.settings, name=name, adapter=None, device_map=None, trust_remote_code=trust_remote_code)
    small = ModelSource.find(settings)
    require_same_tokens(source.chat, small.chat, source.name, name)
    return small


def require_same_tokens(target: Chat, draft: Chat, target_name: str, draft_name: str) -> None:
    """Refuse a model whose token ids mean something else than the target's."""
    target_vocabulary = target.tokenizer.get_vocab()
    differing = target_vocabulary.items() ^ draft.tokenizer.get_vocab().items()
    if len(differing) > min(len(target_vocabulary) // 100, MAX_DIFFERING_TOKENS):
        raise OtherTokenizer(
            f"{draft_name} and {target_name} have different tokenizers, so neither can draft or train for the other. "
            "Choose a model of the same family."
        )


def _small_model(source: ModelSource) -> SmallModel | None:
    spec = source.spec
    for small in SMALL_MODELS:
        same_vocabulary = abs(spec.vocab_size / small.vocab_size - 1) <= VOCABULARY_TOLERANCE
        if spec.model_type in small.model_types and same_vocabulary:
            return small if _active_parameters(source) >= MIN_RATIO * small.parameters else None
    return None


def _active_parameters(source: ModelSource) -> int:
    """About how many weights one token reads. Of a mixture of experts, only those that it is routed to count."""
    spec = source.spec
    text = source.config.get_text_config(decoder=True)
    experts = getattr(text, "num_experts_per_tok", 0) * getattr(text, "moe_intermediate_size", 0)
    feed_forward = 3 * (experts + getattr(text, "shared_expert_intermediate_size", 0) or spec.intermediate_size)
    attention = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
    return spec.hidden_size * (spec.num_layers * (attention + feed_forward) + spec.vocab_size)


def _find_in_family(source: ModelSource) -> ModelSource | None:
    small = _small_model(source)
    if small is None:
        return None
    if source.in_memory or Path(str(source.settings.name)).is_absolute():
        log.info("A small model can train a head sooner, and draft too. To use one, add train.proxy=%s", small.name)
        return None
    download = f"Downloading {small.name} (about {small.download_gb} GB)"
    doing = f"Using {small.name}" if _is_at_hand(small.name) else download
    log.info("%s, the small model of this family. train.proxy=null turns that off.", doing)
    return _fetch(source, small.name)


def _is_at_hand(name: str) -> bool:
    """Whether no weights would be downloaded: they are in the hub's cache, or `name` is no hub id."""
    try:
        cached = [try_to_load_from_cache(name, file) for file in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)]
    except ValueError:
        return True
    return Path(name).exists() or any(isinstance(path, str) for path in cached)


def _fetch(source: ModelSource, name: str) -> ModelSource | None:
    try:
        small = open_small_model(source, name)
        if not small.gguf:
            for file in set(file_of_each_tensor(str(small.settings.name)).values()):
                cached_file(small.settings.name, file)
    except Exception as error:  # The hub client and safetensors raise their own kinds.
        log.warning("Going on without the small model %s. %s", name, first_line(error))
        return None
    return small
