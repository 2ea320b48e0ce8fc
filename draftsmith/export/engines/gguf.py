"""llama.cpp, with a GGUF file."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from draftsmith.export.config import GGUF_DTYPES
from draftsmith.export.engines import families
from draftsmith.export.engines.base import Engine, cast
from draftsmith.export.engines.gguf_tokens import add_tokens
from draftsmith.export.job import Job
from draftsmith.heads.adapters.base import Adapter, GgufLayout
from draftsmith.heads.adapters.mappings import EMBEDDING, has_reduced_vocabulary
from draftsmith.heads.base import Head
from draftsmith.target.gguf import names
from draftsmith.target.gguf.file import import_gguf, is_gguf

if TYPE_CHECKING:
    from gguf import GGUFWriter

FILE = "head.gguf"
# In GGUF this tensor holds the target's ids themselves, and not offsets.
VOCABULARY_TENSOR = "d2t"
# Stands for the target in the command. llama.cpp's converter makes it.
TARGET_FILE = "TARGET.gguf"
# In Q8_0, this many neighbours in a row share one scale.
Q8_0_BLOCK = 32


class LlamaCpp(Engine):
    """One GGUF file, for llama.cpp."""

    name = "gguf"
    files = (FILE,)
    reads_hub = False
    dtypes = GGUF_DTYPES

    def obstacles(self, head: Head) -> list[str]:
        shape = head.builtin_options.get("shape") or {}
        return ["head.shape.rope_scaling is not written to GGUF"] if shape.get("rope_scaling") else []

    def families(self, adapter: Adapter[Head]) -> families.Families:
        return families.LLAMA_CPP

    def auto_dtypes(self, job: Job) -> list[str]:
        """llama.cpp runs weights as they are stored, and a draft step takes as long as reading them does."""
        return ["q8_0", "bfloat16", "float32"]

    def write(self, job: Job, dtype: str, folder: Path) -> None:
        layout = job.adapter.gguf()
        writer = import_gguf().GGUFWriter(folder / FILE, layout.architecture)
        _add_metadata(writer, layout, job.head)
        if layout.takes_target_positions and _has_mrope(job):
            # All of the head's channels turn with the first axis, which is the place in the text.
            writer.add_rope_dimension_sections([layout.shape.head_dim // 2, 0, 0, 0])
        add_tokens(writer, job.target.source.tokenizer, job.head.target.vocab_size)
        for name, tensor in layout.tensors.items():
            if layout.rotates_neighbours and name.endswith(names.ROTATED):
                tensor = names.halves_to_neighbours(tensor, layout.shape.head_dim)
            gguf_name = names.gguf_name(name, layout.module_names)
            _add_tensor(writer, gguf_name, tensor.contiguous(), _dtype_for(tensor, dtype, name in layout.read_features))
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
        gguf = import_gguf()
        layout = job.adapter.gguf()
        own_names = {names.gguf_name(name, layout.module_names): name for name in layout.tensors}
        head = job.adapter.head_type(job.head.target, **job.head.builtin_options)
        tensors = dict(head.named_buffers())
        for stored in gguf.GGUFReader(folder / FILE).tensors:
            if stored.name == VOCABULARY_TENSOR:
                tensors["vocabulary"] = torch.tensor(stored.data)
                continue
            name = own_names[stored.name]
            tensors[name] = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
            if layout.rotates_neighbours and name.endswith(names.ROTATED):
                tensors[name] = names.neighbours_to_halves(tensors[name], layout.shape.head_dim)
        if EMBEDDING in tensors:
            tensors["own_embedding"] = tensors.pop(EMBEDDING)
        head.load_state_dict(tensors)
        return head

    def head_path(self, export: Path) -> Path:
        return export / FILE

    def model_word(self, model: str) -> str:
        return model if is_gguf(model) else TARGET_FILE

    def model_note(self, model: str) -> str | None:
        return None if is_gguf(model) else f"{TARGET_FILE} is a GGUF of {model}"

    def serve_command(self, job: Job, model: str, export: Path) -> str:
        adapter = job.adapter
        words = ["llama-server", "-m", model, "-md", str(self.head_path(export))]
        words += ["--spec-type", f"draft-{adapter.method}"]
        words += ["--spec-draft-n-max", str(adapter.draft_tokens)]
        # With sampling inside the head's graph, requests that run at once overwrite each other's drafts.
        words += ["--no-spec-draft-backend-sampling"]
        return shlex.join(words)


def _has_mrope(job: Job) -> bool:
    text_config = job.target.source.config.get_text_config(decoder=True)
    return "mrope_section" in (getattr(text_config, "rope_parameters", None) or {})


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
    for key, array in {"target_layers": list(head.taps), **layout.arrays}.items():
        writer.add_array(f"{layout.architecture}.{key}", array)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)


def _dtype_for(tensor: Tensor, dtype: str, reads_features: bool) -> str:
    """Only matrices take the export's precision. llama.cpp wants norms and biases in float32."""
    if tensor.ndim < 2:
        return "float32"
    # llama.cpp rounds a product's input as its weights are rounded. A few channels of a target's features are far
    # larger than the rest: they would drown their neighbours in a block of Q8_0, and can overflow float16.
    if reads_features and dtype in ("q8_0", "float16"):
        return "bfloat16"
    if dtype == "q8_0" and tensor.shape[1] % Q8_0_BLOCK:
        return "bfloat16"
    return dtype


def _add_tensor(writer: "GGUFWriter", name: str, tensor: Tensor, dtype: str) -> None:
    gguf = import_gguf()
    if dtype == "q8_0":
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, gguf.quantize(cast(name, tensor, "float32").numpy(), kind), raw_dtype=kind)
    elif dtype == "bfloat16":
        raw = cast(name, tensor, dtype).view(torch.uint8).numpy()  # numpy has no bfloat16
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor(name, cast(name, tensor, dtype).numpy())
