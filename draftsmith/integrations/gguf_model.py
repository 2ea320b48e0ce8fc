"""A small Llama or Qwen as a GGUF file in Q8_0, for llama.cpp to draft with."""

from pathlib import Path

import torch

from draftsmith.errors import UserError
from draftsmith.integrations.llama_cpp import Q8_0, add_tensor, add_tokens, gguf_file
from draftsmith.target.gguf import names
from draftsmith.target.gguf.model import OWN_ARCHITECTURES, ROPE_FACTORS, SIZES
from draftsmith.target.source import ModelSource
from draftsmith.target.weights import embedding_names, open_weights


def write_draft_model(model: ModelSource, target: ModelSource, path: Path) -> None:
    """It gets the target's tokens, which llama.cpp compares one by one. Without their merges, it can only draft."""
    spec = model.spec
    rope_type = (getattr(model.config, "rope_parameters", None) or {}).get("rope_type")
    is_plain = rope_type in ("default", "llama3") and not getattr(model.config, "quantization_config", None)
    if model.config.model_type not in OWN_ARCHITECTURES or not is_plain:
        raise UserError(f"draftsmith cannot convert {model.name} to GGUF. Set drafter.model to a .gguf file of it.")

    skeleton = model.build_skeleton()
    parameters = [name for name, _ in skeleton.named_parameters(remove_duplicate=False)]
    reader = open_weights(model, skeleton, parameters)
    if reader.tied:
        parameters.remove(embedding_names(skeleton)[1])

    metadata = {key: getattr(model.config, name) for name, key in SIZES.items()}
    metadata |= dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], spec.head_dim)
    metadata |= {"attention.head_count_kv": spec.num_kv_heads, "rope.freq_base": float(spec.rope_theta)}
    with gguf_file(path, spec.model_type, metadata) as writer:
        tokenizer = target.tokenizer
        add_tokens(writer, tokenizer, spec.vocab_size)
        writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
        if tokenizer.bos_token_id is not None:
            writer.add_bos_token_id(tokenizer.bos_token_id)
        if rope_type == "llama3":
            # What each of RoPE's plain frequencies is divided by.
            plain = spec.rope_theta ** -(torch.arange(0, spec.head_dim, 2) / spec.head_dim)
            add_tensor(writer, ROPE_FACTORS, plain / skeleton.get_decoder().rotary_emb.inv_freq, "float32")
        for name in parameters:
            tensor = reader.read(name)
            assert isinstance(tensor, torch.Tensor)
            if spec.model_type == "llama" and name.replace(".bias", ".weight").endswith(names.ROTATED):
                tensor = names.halves_to_neighbours(tensor, spec.head_dim)
            add_tensor(writer, names.gguf_name(name.removeprefix("model.")), tensor.cpu().contiguous(), Q8_0)
