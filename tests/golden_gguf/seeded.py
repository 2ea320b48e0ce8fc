"""A tiny target and heads whose weights are the same to the bit on any machine, and a summary of a GGUF file."""

import hashlib
import zlib

import gguf
import numpy as np
import torch
from tiny import make_model, make_tokenizer

from draftsmith.heads.folder import build_head
from draftsmith.target.spec import SharedEmbeddings, TargetSpec

# Grouped keys and several key heads, so that a wrong reordering of either queries or keys shows.
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
HEADS = {
    "eagle3": ("eagle3.Eagle3", {"vocab_size": 200}),
    "eagle3-norms": ("eagle3.Eagle3", {"taps": [0, 1, 3], "norm_before_residual": True, "norm_before_fc": True}),
    "dflash": ("dflash.DFlash", {"num_layers": 2}),
    "dspark": ("dspark.DSpark", {"markov_rank": 8}),
    # Layouts that only imported heads have.
    "eagle3-narrow": ("eagle3.Eagle3", {"vocab_size": 200, "width": 32, "own_embedding": True}),
    "eagle3-shared-output": ("eagle3.Eagle3", {"own_output": False}),
    "dflash-sliding": ("dflash.DFlash", {"num_layers": 2, "sliding_window": 7, "sliding_layers": [0]}),
    "dflash-causal": ("dflash.DFlash", {"sliding_window": 7, "sliding_layers": [0], "causal_layers": [0]}),
    "dspark-reduced": ("dspark.DSpark", {"markov_rank": 8, "own_output": True, "draft_vocab_size": 200}),
}
# Sharp attention and a strong Markov head. Without them a block head drafts the same few tokens in any context.
ENLARGED = ("q_norm.weight", "markov_w1.weight")


def rng_for(name):
    """numpy promises that this generator's stream never changes. torch's normal draws depend on the processor."""
    return np.random.RandomState(zlib.crc32(name.encode()))


@torch.no_grad()
def fill(module):
    """No two tensors are equal, so a pair of swapped names shows. All arithmetic here is exact in float32."""
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            continue
        values = torch.from_numpy(rng_for(name).randint(-64, 65, tuple(tensor.shape))) / 256
        is_gain = tensor.ndim == 1 and not name.endswith("bias")
        tensor.copy_(1 + 2 * values if is_gain else values)
        if name.endswith(ENLARGED):
            tensor.mul_(8)
    return module


def seeded_model():
    return fill(make_model(**SIZES))


def save_seeded_model(folder):
    seeded_model().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def seeded_head(name, model):
    path, options = HEADS[name]
    spec = TargetSpec.from_config("seeded", model.config)
    head = fill(build_head(spec, {"_target_": f"draftsmith.heads.{path}", **options}))
    kept = rng_for("vocabulary").permutation(spec.vocab_size)[: len(head.vocabulary)]
    head.vocabulary.copy_(torch.from_numpy(np.sort(kept)))
    head.attach(SharedEmbeddings(model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data))
    return head.eval()


def summarise(file):
    """The metadata that shapes what a head computes, and each tensor's type, shape and hash."""
    reader = gguf.GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    kept = ("general.architecture", f"{architecture}.", "tokenizer.ggml.mask_token_id")
    metadata = {key: field.contents() for key, field in reader.fields.items() if key.startswith(kept)}
    tensors = {}
    for tensor in reader.tensors:
        digest = hashlib.sha256(tensor.data.tobytes()).hexdigest()[:12]
        tensors[tensor.name] = f"{tensor.tensor_type.name} {list(tensor.data.shape)} {digest}"
    return {"metadata": metadata, "tensors": tensors}
