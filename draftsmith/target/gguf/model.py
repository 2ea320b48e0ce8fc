"""A GGUF file as transformers would describe it: a config, a tokenizer, and weights under transformers' names."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from tokenizers import pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from draftsmith.errors import UserError, first_line
from draftsmith.kernel.quantise import Weight, map_rows, to_dtype
from draftsmith.target.gguf import names
from draftsmith.target.gguf.file import FLOAT_TENSORS, GgufFile
from draftsmith.terminal import log

#: These are read here, tensor by tensor. Mistral's files are `llama` too. transformers reads the others, whole.
OWN_ARCHITECTURES = ("llama", "qwen2", "qwen3")
#: From the settings of transformers' config to the keys that follow the architecture's name.
SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
#: Holds what each of RoPE's frequencies is divided by. All models of Llama 3 make that by one rule, with these values.
ROPE_FACTORS = "rope_freqs.weight"
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
#: A file names one end token. As in llama.cpp, a control token with one of these texts ends an answer too.
END_TEXTS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>")
CONTROL_TOKEN = 3
#: These pre-tokenizers first cut numbers into digits, which transformers leaves out.
DIGIT_SPLITTERS = ("smollm", "starcoder", "refact", "command-r")


class GgufModel:
    """A language model in a GGUF file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = GgufFile(path)
        metadata = self.file.metadata
        self.architecture = metadata.get("general.architecture")
        if EMBEDDING not in self.file.tensors or self._setting("target_layers"):
            kind = metadata.get("general.type") or "model"
            raise UserError(
                f"{path} is not a whole language model: its architecture is {self.architecture}, and its type {kind}. "
                "Give the file that llama.cpp takes with -m."
            )
        #: Whether `read` works, so that the model need never be whole in memory.
        self.by_tensor = self.architecture in OWN_ARCHITECTURES and not self._setting("expert_count")
        self.tied = OUTPUT not in self.file.tensors

    def _setting(self, key: str) -> Any:
        return self.file.metadata.get(f"{self.architecture}.{key}")

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        try:
            if self.by_tensor:
                return self._own_config()
            return AutoConfig.from_pretrained(self.path.parent, gguf_file=self.path.name)
        except Exception as error:
            raise UserError(
                f"Could not run {self.path} ({self.architecture}): {first_line(error)}. Use the original model."
            ) from error

    def _own_config(self) -> PreTrainedConfig:
        tensors = self.file.tensors
        options = {name: self._setting(key) for name, key in SIZES.items()}
        for name, key in SIZES.items():
            if options[name] is None:
                raise ValueError(f"its metadata lacks {self.architecture}.{key}")
        heads = options["num_attention_heads"]
        options |= {
            "vocab_size": tensors[EMBEDDING].shape[0],
            "num_key_value_heads": self._setting("attention.head_count_kv") or heads,
            "head_dim": self._setting("attention.key_length") or options["hidden_size"] // heads,
            "tie_word_embeddings": self.tied,
            "rope_parameters": self._rope_parameters(),
            **self._special_tokens(),
        }
        if self.architecture != "qwen2":  # which always has biases for its queries, keys and values
            options["attention_bias"] = "blk.0.attn_q.bias" in tensors
        if self.architecture == "llama":
            options["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
        if self._setting("rope.dimension_count") not in (None, options["head_dim"]):
            raise ValueError("it rotates only a part of each head")
        config = AutoConfig.for_model(self.architecture, **options)
        if ROPE_FACTORS in tensors:
            self._check_rope_factors(config)
        return config

    def _rope_parameters(self) -> dict[str, Any]:
        rope = {"rope_type": "default", "rope_theta": self._setting("rope.freq_base") or 10_000.0}
        if ROPE_FACTORS in self.file.tensors:
            factor = float(self.file.read(ROPE_FACTORS).float().max())
            return rope | {"rope_type": "llama3", "factor": factor, **LLAMA3_ROPE}
        factor = self._setting("rope.scaling.factor") or self._setting("rope.scale_linear")
        kind = self._setting("rope.scaling.type") or "linear"
        if kind == "none" or not factor:
            return rope
        if kind not in ("linear", "yarn"):
            raise ValueError(f"its RoPE scaling, {kind}, is not supported")
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            original = self._setting("rope.scaling.original_context_length") or self._setting("context_length")
            rope["original_max_position_embeddings"] = original
            for name in ("beta_fast", "beta_slow"):
                if value := self._setting(f"rope.scaling.yarn_{name}"):
                    rope[name] = value
        return rope

    def _check_rope_factors(self, config: PreTrainedConfig) -> None:
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        stored = config.rope_parameters["rope_theta"] ** -exponents / self.file.read(ROPE_FACTORS).float()
        frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        if not torch.allclose(stored, frequencies, rtol=1e-3, atol=0):
            raise ValueError("its RoPE frequencies follow another rule than Llama 3's")

    def _special_tokens(self) -> dict[str, Any]:
        def entry(key: str) -> Any:
            return self.file.metadata.get(f"tokenizer.ggml.{key}")

        ends = [entry(f"{name}_token_id") for name in ("eos", "eot", "eom")]
        for token, (text, kind) in enumerate(zip(entry("tokens") or [], entry("token_type") or [], strict=False)):
            if kind == CONTROL_TOKEN and text in END_TEXTS:
                ends.append(token)
        ends = [token for token in dict.fromkeys(ends) if token is not None]
        return {"bos_token_id": entry("bos_token_id"), "eos_token_id": ends or None}

    def generation_config(self) -> GenerationConfig:
        sampling = {name: self.file.metadata.get(f"general.sampling.{name}") for name in ("top_k", "top_p")}
        sampling = {name: value for name, value in sampling.items() if value is not None}
        padding = self.file.metadata.get("tokenizer.ggml.padding_token_id")
        return GenerationConfig(**self._special_tokens(), pad_token_id=padding, do_sample=bool(sampling), **sampling)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Built from the file alone. `AutoTokenizer` would also read any other model's files that lie beside it."""
        from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer  # slow to import

        try:
            architecture, description, options = get_gguf_tokenizer(str(self.file.first_path))
            core, _ = convert_gguf_tokenizer(architecture, description)
            if description.get("pre_tokenizer_type") in DIGIT_SPLITTERS:
                digits = pre_tokenizers.Digits(individual_digits=True)
                core.pre_tokenizer = pre_tokenizers.Sequence([digits, core.pre_tokenizer])
            return PreTrainedTokenizerFast(tokenizer_object=core, name_or_path=str(self.path), **options)
        except Exception as error:
            raise UserError(
                f"Could not read the tokenizer in {self.path} ({first_line(error)}). Use the original model."
            ) from error

    def check_tensors(self, skeleton: PreTrainedModel) -> None:
        """Refuse a file whose tensors are not exactly the parameters of the model that its metadata describes."""
        expected = {self._stored_name(name): tuple(value.shape) for name, value in skeleton.named_parameters()}
        found = {name: stored.shape for name, stored in self.file.tensors.items() if name != ROPE_FACTORS}
        for name in sorted(expected.keys() | found.keys()):
            if expected.get(name) != found.get(name):
                raise UserError(
                    f"{self.path} is not a plain {self.architecture} model: {name} should be "
                    f"{expected.get(name, 'absent')}, and is {found.get(name, 'absent')}. Use the original model."
                )

    def _stored_name(self, name: str) -> str:
        stored = names.gguf_name(name.removeprefix("model."), {})
        return EMBEDDING if stored == OUTPUT and self.tied else stored

    def kind_of(self, name: str) -> str:
        """The type that one of transformers' parameters is stored in, such as `Q4_K`."""
        return self.file.tensors[self._stored_name(name)].kind

    @property
    def quantised_kinds(self) -> set[str]:
        return {stored.kind for stored in self.file.tensors.values()} - set(FLOAT_TENSORS)

    def read(self, name: str) -> Weight:
        """One of transformers' parameters, as `GgufFile.read` gives it."""
        weight = self.file.read(self._stored_name(name))
        if self.architecture == "llama" and name.replace(".bias", ".weight").endswith(names.ROTATED):
            return map_rows(weight, lambda rows: names.neighbours_to_halves(rows, self.config.head_dim))
        return weight

    def load_model(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        """The whole model, in floats."""
        if self.quantised_kinds:
            log.info("Expanding the weights of %s to %s.", self.path.name, str(dtype).removeprefix("torch."))
        if self.by_tensor:
            with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
                model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=dtype)
            self.check_tensors(model)
            for name, _ in list(model.named_parameters()):
                set_module_tensor_to_device(model, name, device, to_dtype(self.read(name), dtype))
            model.tie_weights()
        else:
            model = AutoModelForCausalLM.from_pretrained(
                self.path.parent, gguf_file=self.path.name, dtype=dtype, use_kernels=False
            )
        model.generation_config = self.generation_config()
        return model.to(device).eval()
