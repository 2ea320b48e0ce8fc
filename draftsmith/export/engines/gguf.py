"""llama.cpp, with a GGUF file."""

import shlex
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.export import llama_cpp
from draftsmith.export.engines.base import Engine
from draftsmith.export.job import Job
from draftsmith.heads.adapters.base import Adapter, GgufLayout
from draftsmith.heads.adapters.mappings import has_reduced_vocabulary
from draftsmith.heads.base import Head

if TYPE_CHECKING:
    from gguf import GGUFWriter

FILE = "head.gguf"
# In GGUF this tensor holds the target's ids themselves, and not offsets.
VOCABULARY_TENSOR = "d2t"
# llama.cpp keeps the inputs of a target's layers only in some architectures. These are known to lack them.
UNTAPPED_TARGETS = ("qwen2", "gpt_neox", "gpt2")


class LlamaCpp(Engine):
    name = "gguf"
    files = (FILE,)
    reads_hub = False

    def obstacles(self, head: Head) -> list[str]:
        found = []
        shape = head.builtin_options.get("shape") or {}
        if shape.get("rope_scaling"):
            found.append("head.shape.rope_scaling is not written to GGUF")
        if head.target.model_type in UNTAPPED_TARGETS:
            found.append(f"llama.cpp does not expose the layers of {head.target.model_type} targets")
        return found

    def write(self, job: Job, folder: Path) -> None:
        layout = job.adapter.gguf()
        writer = _import_gguf().GGUFWriter(folder / FILE, layout.architecture)
        _add_metadata(writer, layout, job.head)
        _add_tokens(writer, job)
        for name, tensor in layout.tensors.items():
            if layout.rotates_neighbours and name.endswith(llama_cpp.ROTATED):
                tensor = llama_cpp.halves_to_neighbours(tensor, layout.shape.head_dim)
            _add_tensor(writer, llama_cpp.gguf_name(name, layout.module_names), tensor.contiguous(), job.dtype)
        if has_reduced_vocabulary(job.head):
            writer.add_tensor(VOCABULARY_TENSOR, job.head.vocabulary.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def read_back(self, job: Job, folder: Path) -> Head:
        """This undoes `write` with the same tables, so it shows lost precision and not a wrong name or order.

        The tests hold those against llama.cpp's own converter.
        """
        gguf = _import_gguf()
        layout = job.adapter.gguf()
        own_names = {llama_cpp.gguf_name(name, layout.module_names): name for name in layout.tensors}
        head = job.adapter.head_type(job.head.target, **job.head.builtin_options)
        tensors = dict(head.named_buffers())
        for stored in gguf.GGUFReader(folder / FILE).tensors:
            if stored.name == VOCABULARY_TENSOR:
                tensors["vocabulary"] = torch.tensor(stored.data)
                continue
            name = own_names[stored.name]
            tensors[name] = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
            if layout.rotates_neighbours and name.endswith(llama_cpp.ROTATED):
                tensors[name] = llama_cpp.neighbours_to_halves(tensors[name], layout.shape.head_dim)
        head.load_state_dict(tensors)
        return head

    def serve_command(self, adapter: Adapter[Head], model: str, export: Path) -> str:
        words = ["llama-server", "-m", "TARGET.gguf", "-md", str(export / FILE)]
        words += ["--spec-type", f"draft-{adapter.method}"]
        words += ["--spec-draft-n-max", str(adapter.draft_tokens)]
        return shlex.join(words)


def _import_gguf() -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise UserError("export.format=gguf needs the gguf package. Install draftsmith[gguf].") from error
    return gguf


def _add_metadata(writer: "GGUFWriter", layout: GgufLayout, head: Head) -> None:
    shape = layout.shape
    sizes = {
        "block_count": layout.num_layers,
        "context_length": head.target.context,
        "embedding_length": shape.hidden_size,
        "feed_forward_length": shape.intermediate_size,
        "attention.head_count": shape.num_heads,
        "attention.head_count_kv": shape.num_kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "rope.dimension_count": shape.head_dim,
        "vocab_size": head.target.vocab_size,
        **layout.sizes,
    }
    if layout.mask_token_id is not None:
        writer.add_mask_token_id(layout.mask_token_id)
    for key, size in sizes.items():
        writer.add_uint32(f"{layout.architecture}.{key}", size)
    for key, flag in layout.flags.items():
        writer.add_bool(f"{layout.architecture}.{key}", flag)
    writer.add_array(f"{layout.architecture}.target_layers", list(head.taps))
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)


def _add_tokens(writer: "GGUFWriter", job: Job) -> None:
    """A head never tokenises. It needs only the target's list of tokens, so the simplest tokenizer kind will do."""
    words = {token: word for word, token in job.source.tokenizer.get_vocab().items()}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([words.get(token, f"[PAD{token}]") for token in range(job.head.target.vocab_size)])


def _add_tensor(writer: "GGUFWriter", name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    """Only matrices take the export's precision. llama.cpp wants norms and biases in float32."""
    if tensor.ndim == 2 and dtype == torch.bfloat16:
        raw = tensor.bfloat16().view(torch.uint8).numpy()  # numpy has no bfloat16
        writer.add_tensor(name, raw, raw_dtype=_import_gguf().GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, tensor.numpy())
