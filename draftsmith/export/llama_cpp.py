"""GGUF files for llama.cpp."""

import re
import shlex
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.export.common import Job, plain_tensors, vocabulary_maps

FILE = "head.gguf"
IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "hidden_norm": "attn_norm_2",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
OUTSIDE_LAYERS = {
    "fc": "fc",
    "norm": "output_norm",
    "lm_head": "output",
    "input_norm": "enc.output_norm",
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}


def _gguf() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise UserError("export.format=gguf needs the gguf package. Install draftsmith[gguf].") from error
    return gguf


def _gguf_name(name: str) -> str:
    module, _, kind = name.rpartition(".")
    if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
        return f"blk.{layer[1]}.{IN_LAYERS[layer[2]]}.{kind}"
    return f"{OUTSIDE_LAYERS[module]}.{kind}"


def _reordered(job: Job, name: str, tensor: Tensor, back: bool = False) -> Tensor:
    """llama.cpp's EAGLE-3 rotates neighbouring channels, where transformers rotates a head's two halves."""
    if job.method != "eagle3" or not name.endswith(("q_proj.weight", "k_proj.weight")):
        return tensor
    half = job.head.shape.head_dim // 2
    return tensor.unflatten(0, (-1, half, 2) if back else (-1, 2, half)).transpose(1, 2).flatten(0, 2)


def _describe(job: Job, writer: Any) -> None:
    head, shape, tokenizer = job.head, job.head.shape, job.checkpoint().tokenizer
    sizes = {
        "block_count": len(head.layers),
        "context_length": head.target.context,
        "embedding_length": shape.hidden_size,
        "feed_forward_length": shape.intermediate_size,
        "attention.head_count": shape.num_heads,
        "attention.head_count_kv": shape.num_kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "rope.dimension_count": shape.head_dim,
        "vocab_size": head.target.vocab_size,
    }
    if job.method == "eagle3":
        sizes["target_hidden_size"] = head.target.hidden_size
        flags = {name: head.options[name] for name in ("norm_before_residual", "norm_before_fc")}
    else:
        sizes["block_size"] = head.block_size
        flags = (
            {"sample_from_anchor": True, "has_confidence_head": bool(head.confidence_head)}
            if job.method == "dspark"
            else {}
        )
        writer.add_mask_token_id(head.mask_token_id)
    for key, size in sizes.items():
        writer.add_uint32(f"{writer.arch}.{key}", size)
    for key, flag in flags.items():
        writer.add_bool(f"{writer.arch}.{key}", flag)
    writer.add_array(f"{writer.arch}.target_layers", list(head.taps))
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    # A head never tokenises. It needs only the target's list of tokens, so the simplest tokenizer kind will do.
    words = {token: word for word, token in tokenizer.get_vocab().items()}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([words.get(token, f"[PAD{token}]") for token in range(head.target.vocab_size)])


def write(job: Job, folder: Path) -> None:
    gguf = _gguf()
    writer = gguf.GGUFWriter(folder / FILE, "eagle3" if job.method == "eagle3" else "dflash")
    _describe(job, writer)
    for name, tensor in plain_tensors(job.head).items():
        tensor = _reordered(job, name, tensor).contiguous()
        if tensor.ndim == 2 and job.dtype == torch.bfloat16:
            writer.add_tensor(
                _gguf_name(name), tensor.bfloat16().view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(_gguf_name(name), tensor.numpy())
    if vocabulary_maps(job.head):
        writer.add_tensor("d2t", job.head.vocabulary.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_back(job: Job, folder: Path) -> dict[str, Tensor]:
    """The file's tensors under the head's own names."""
    gguf, names = _gguf(), {_gguf_name(name): name for name in plain_tensors(job.head)}
    tensors = {}
    for stored in gguf.GGUFReader(folder / FILE).tensors:
        if stored.name == "d2t":
            tensors["vocabulary"] = torch.tensor(stored.data)
        else:
            values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
            tensors[names[stored.name]] = _reordered(job, names[stored.name], values, back=True)
    return tensors


def serve_command(job: Job) -> str:
    draft = [
        "-md",
        str(job.folder / FILE),
        "--spec-type",
        f"draft-{job.method}",
        "--spec-draft-n-max",
        str(job.draft_tokens),
    ]
    return shlex.join(["llama-server", "-m", "TARGET.gguf", *draft])
