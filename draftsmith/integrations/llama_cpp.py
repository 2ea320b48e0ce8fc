"""llama.cpp: one GGUF file, and `llama-server`, whose draft length is fixed when it starts."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.adapters.block import BlockAdapter
from draftsmith.heads.adapters.decoder import DecoderAdapter
from draftsmith.heads.adapters.formats import EMBEDDING, has_reduced_vocabulary
from draftsmith.heads.base import Head
from draftsmith.heads.layers import DecoderHead
from draftsmith.integrations.base import NGRAMS, DraftCounts, DraftMode, ExportedHead, ServerIntegration, cast, listed
from draftsmith.integrations.target import FLOAT_DTYPES, ExportTarget
from draftsmith.target.gguf import names
from draftsmith.target.gguf.file import import_gguf, is_gguf

if TYPE_CHECKING:
    from gguf import GGUFWriter

# The architecture's graph fills `t_layer_inp`.
SUPPORTED = """
    deepseek_v4 gemma4_text gpt_oss granite granitemoe granitemoehybrid lfm2 lfm2_moe llama mimo_v2_flash minimax_m2
    mistral mixtral nemotron_h qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl_text"""
UNSUPPORTED = """
    bloom cohere cohere2 deepseek_v2 deepseek_v3 falcon gemma gemma2 gemma3_text gemma3n_text glm4 glm4_moe gpt2
    gpt_neox llama4_text olmo olmo2 olmoe phi phi3 qwen2 qwen2_moe smollm3 stablelm starcoder2"""

FILE = "head.gguf"
# In GGUF this tensor holds the target's ids themselves, and not offsets.
VOCABULARY_TENSOR = "d2t"
# Stands for the target in the command. llama.cpp's converter makes it.
TARGET_FILE = "TARGET.gguf"
Q8_0 = "q8_0"
# In Q8_0, this many neighbours in a row share one scale.
Q8_0_BLOCK = 32

# A draft ends at the first token whose share of the head's ten likeliest is below this.
LEAST_PROBABILITY = 0.5
# llama.cpp's defaults, a match of 12 tokens and a draft of 48, suit only long verbatim copies.
NGRAM_DRAFTED = 4
NGRAM_FLAGS = (
    # This n-gram drafter looks only at the request itself, so that sending a prompt again gains nothing.
    *("--spec-type", "ngram-simple"),
    *("--spec-ngram-simple-size-n", "3"),
    *("--spec-ngram-simple-size-m", str(NGRAM_DRAFTED)),
)


class LlamaCpp(ServerIntegration):
    format = "gguf"
    files = (FILE,)
    reads_hub = False
    dtypes = (*FLOAT_DTYPES, Q8_0)
    engine = "llama.cpp"
    title = "llama.cpp"
    checked_version = "llama.cpp f5e6915"
    draft_model_method = "simple"
    version_field = ("/props", "build_info")
    draft_flag_patterns = ("--spec-*", "--*draft*", "-md", "-hfd", "-hfrd")
    counter_flags = ("--metrics",)
    metrics_prefix = "llamacpp"
    completion_path = "/completion"
    detokenized_key = "content"
    template_flag = "--chat-template-file"

    def requirements(self, adapter: Adapter[Head], target: ExportTarget) -> list[str]:
        notes = ["Use llama.cpp at commit 0c1e570 or later. Build 9222 is too old."]
        if not is_gguf(target.served):
            notes.append(f"Its converter makes the target: convert_hf_to_gguf.py <its folder> --outfile {TARGET_FILE}")
        return notes

    def lora_flags(self, name: str, path: str, rank: int) -> tuple[list[str], str]:
        return ["--lora", f"{name}.gguf"], f"convert_lora_to_gguf.py makes that file from {path}."

    def obstacles(self, head: Head) -> list[str]:
        shape = head.builtin_options.get("shape") or {}
        return ["head.shape.rope_scaling is not written to GGUF"] if shape.get("rope_scaling") else []

    def exposes_layers(self, adapter: Adapter[Head]) -> bool | None:
        return listed(adapter, SUPPORTED, UNSUPPORTED)

    def auto_dtypes(self, target: ExportTarget) -> list[str]:
        """llama.cpp runs weights as they are stored, and a draft step takes as long as reading them does."""
        return [Q8_0, "bfloat16", "float32"]

    def write(self, adapter: Adapter[Head], target: ExportTarget, dtype: str, folder: Path) -> None:
        assert isinstance(adapter, DecoderAdapter)
        head = adapter.head
        architecture = "dflash" if isinstance(adapter, BlockAdapter) else "eagle3"
        with gguf_file(folder / FILE, architecture, _metadata(head) | adapter.gguf_metadata()) as writer:
            if isinstance(adapter, BlockAdapter):
                writer.add_mask_token_id(adapter.head.mask_token_id)
                text_config = target.source.config.get_text_config(decoder=True)
                if "mrope_section" in (getattr(text_config, "rope_parameters", None) or {}):
                    # It gets the target's three axes. All its channels turn with the first, the place in the text.
                    writer.add_rope_dimension_sections([head.shape.head_dim // 2, 0, 0, 0])
            add_tokens(writer, target.source.tokenizer, head.target.vocab_size)
            for name, tensor in adapter.weights().items():
                if _pairs_neighbours(adapter, name):
                    tensor = names.halves_to_neighbours(tensor, head.shape.head_dim)
                add_tensor(writer, names.gguf_name(name), tensor.contiguous(), dtype)
            if has_reduced_vocabulary(head):
                writer.add_tensor(VOCABULARY_TENSOR, head.vocabulary.numpy())

    def read_back(self, adapter: Adapter[Head], target: ExportTarget, folder: Path) -> Head:
        """This undoes `write` with the same tables, so it shows lost precision and not a wrong name or order.

        The tests hold those against llama.cpp's own converter.
        """
        assert isinstance(adapter, DecoderAdapter)
        gguf = import_gguf()
        own_names = {names.gguf_name(name): name for name in adapter.weights()}
        head = adapter.head_type(adapter.head.target, **adapter.head.builtin_options)
        tensors = dict(head.named_buffers())
        for stored in gguf.GGUFReader(folder / FILE).tensors:
            if stored.name == VOCABULARY_TENSOR:
                tensors["vocabulary"] = torch.tensor(stored.data)
                continue
            name = own_names[stored.name]
            tensors[name] = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
            if _pairs_neighbours(adapter, name):
                tensors[name] = names.neighbours_to_halves(tensors[name], adapter.head.shape.head_dim)
        if EMBEDDING in tensors:
            tensors["own_embedding"] = tensors.pop(EMBEDDING)
        head.load_state_dict(tensors)
        return head

    def head_path(self, export: Path) -> Path:
        return export / FILE

    def model_argument(self, model: str) -> tuple[str, str | None]:
        return (model, None) if is_gguf(model) else (TARGET_FILE, f"{TARGET_FILE} is a GGUF of {model}")

    def plain_command(self, model: str, target: ExportTarget) -> list[str]:
        return ["llama-server", "-m", model]

    def head_flags(self, head: ExportedHead, drafted: int, least_probability: float = 0.0) -> tuple[str, ...]:
        return (
            *("-md", str(head.path)),
            *("--spec-type", f"draft-{head.method}"),
            *("--spec-draft-n-max", str(drafted)),
            *("--spec-draft-p-min", f"{least_probability:g}"),  # always given: its default differs between releases
            # With sampling inside the head's graph, concurrent requests overwrite each other's drafts.
            "--no-spec-draft-backend-sampling",
        )

    def other_modes(self, head: ExportedHead, lengths: Sequence[int]) -> list[DraftMode]:
        confident = self.head_flags(head, max(lengths), LEAST_PROBABILITY)
        # With both, a round takes the n-grams' draft if there is one, and else the head's.
        both = (*self.head_flags(head, min(lengths)), *NGRAM_FLAGS)
        return [
            DraftMode(f"head, least probability {LEAST_PROBABILITY}", max(lengths), confident),
            DraftMode(NGRAMS, NGRAM_DRAFTED, NGRAM_FLAGS, uses_head=False),
            DraftMode("head and n-grams", max(min(lengths), NGRAM_DRAFTED), both),
        ]

    def completion_request(self, prompt: list[int], max_new_tokens: int) -> dict[str, Any]:
        return {
            "prompt": prompt,
            "n_predict": max_new_tokens,
            "temperature": 0,
            "repeat_penalty": 1.0,
            "cache_prompt": False,
            "return_tokens": True,
        }

    def read_completion(self, reply: Any) -> tuple[list[int], DraftCounts]:
        return reply["tokens"], DraftCounts()


def _pairs_neighbours(adapter: Adapter[Head], name: str) -> bool:
    """Whether llama.cpp's RoPE pairs neighbouring rows of this tensor, and not the two halves of an attention head."""
    return not isinstance(adapter, BlockAdapter) and name.endswith(names.ROTATED)


def add_tokens(writer: "GGUFWriter", tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
    """A drafter never tokenises, but llama.cpp sizes its vocabulary by this metadata, and warns of what looks wrong."""
    vocabulary = tokenizer.get_vocab()
    if "<0x0A>" in vocabulary:  # llama.cpp looks for the newline in the tokenizer's spelling. This is SentencePiece's.
        writer.add_tokenizer_model("llama")
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("default")
        writer.add_token_merges(["a b"])  # It needs one to load. The real ones are megabytes that are never used.

    kinds = import_gguf().TokenType
    words = {token: word for word, token in vocabulary.items()}
    control = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    types = dict.fromkeys(words, kinds.NORMAL) | dict.fromkeys(control, kinds.CONTROL)
    writer.add_token_list([words.get(token, f"[PAD{token}]") for token in range(vocab_size)])
    writer.add_token_types([types.get(token, kinds.UNUSED) for token in range(vocab_size)])
    if tokenizer.eos_token_id is not None:
        writer.add_eos_token_id(tokenizer.eos_token_id)


def _metadata(head: DecoderHead) -> dict[str, Any]:
    shape = head.shape
    return {
        "block_count": len(head.layers),
        "context_length": head.target.context,
        "embedding_length": shape.hidden_size,
        "feed_forward_length": shape.intermediate_size,
        "attention.head_count": shape.num_heads,
        "attention.head_count_kv": shape.num_kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": float(shape.norm_eps),
        "rope.dimension_count": shape.head_dim,
        "rope.freq_base": float(shape.rope_theta),
        "vocab_size": head.target.vocab_size,
        "target_layers": list(head.taps),
    }


@contextmanager
def gguf_file(path: Path, architecture: str, metadata: dict[str, Any]) -> Iterator["GGUFWriter"]:
    """A writer that has that architecture's `metadata`. The file is written when the block ends."""
    with closing(import_gguf().GGUFWriter(path, architecture)) as writer:
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
        for key, value in metadata.items():
            add[type(value)](f"{architecture}.{key}", value)
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def add_tensor(writer: "GGUFWriter", name: str, tensor: Tensor, dtype: str) -> None:
    gguf = import_gguf()
    # llama.cpp rounds a matmul's input as its weights are rounded. A few channels of the target's features, which `fc`
    # reads, are far larger than the rest: they would drown their neighbours in Q8_0, and can overflow float16.
    needs_range = name == "fc.weight" and dtype in (Q8_0, "float16")
    if tensor.ndim < 2:
        dtype = "float32"  # as llama.cpp wants norms and biases
    elif needs_range or (dtype == Q8_0 and tensor.shape[1] % Q8_0_BLOCK):
        dtype = "bfloat16"

    if dtype == Q8_0:
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, gguf.quantize(cast(name, tensor, "float32").numpy(), kind), raw_dtype=kind)
    elif dtype == "bfloat16":
        raw = cast(name, tensor, dtype).view(torch.uint8).numpy()  # numpy has no bfloat16
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, cast(name, tensor, dtype).numpy())
