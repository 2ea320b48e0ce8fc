"""The flat layout that vLLM reads. SGLang's differs from it in a few places."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from draftsmith.export.common import (
    Job,
    Tensors,
    decoder_config,
    dspark_config,
    plain_tensors,
    vocabulary_maps,
    write_checkpoint,
)
from draftsmith.heads.foreign import EAGLE3_NORMS


def _medusa(job: Job) -> tuple[dict[str, Any], Tensors]:
    head, tensors = job.head, plain_tensors(job.head)
    tensors = {re.sub(r"(\d+)\.linear", r"layers.\1", name): tensor for name, tensor in tensors.items()}
    shared = len(head.lm_heads) < head.depth
    if shared:
        own = tensors.pop("lm_heads.0.weight", None)
        tensors["lm_head.weight"] = (
            job.checkpoint().load_model().get_output_embeddings().weight.data if own is None else own
        )
    # vLLM takes any key with "num" and "heads" in it for the number of Medusa heads, so no other may appear.
    config = {"model_type": "medusa", "architectures": ["MedusaModel"], "num_heads": head.depth}
    config |= {"hidden_size": head.target.hidden_size, "vocab_size": head.target.vocab_size}
    config |= {"num_hidden_layers": head.options["blocks"], "medusa_fc_bias": True, "original_lm_head": shared}
    if vocabulary_maps(head):
        config["truncated_vocab_size"], tensors["token_map"] = len(head.vocabulary), head.vocabulary
    return config, tensors


def _eagle3(head: Any) -> tuple[dict[str, Any], Tensors]:
    config = decoder_config(head, "llama") | {"architectures": ["LlamaForCausalLMEagle3"]}
    config |= {"draft_vocab_size": len(head.vocabulary), "num_aux_hidden_states": len(head.taps)}
    # Options that are off are left out: SpecForge reads norm_output=false as "no final norm at all".
    config |= {name: True for name in EAGLE3_NORMS if head.options[name]}
    config["eagle_aux_hidden_state_layer_ids"] = list(head.taps)
    config["eagle_config"] = {
        "eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in head.taps],
        "use_aux_hidden_state": True,
    }
    prefix = "midlayer." if len(head.layers) == 1 else "layers.0."
    tensors = {name.replace("layers.0.", prefix): tensor for name, tensor in plain_tensors(head).items()}
    return config, tensors | vocabulary_maps(head)


def _block_head(job: Job) -> dict[str, Any]:
    head = job.head
    block = {"mask_token_id": head.mask_token_id, "target_layer_ids": [tap - 1 for tap in head.taps]}
    config = decoder_config(head, "qwen3") | {
        "block_size": head.block_size,
        "num_target_layers": head.target.num_layers,
    }
    if job.method == "dflash":
        return config | {"architectures": ["DFlashDraftModel"], "dflash_config": block}
    return config | {"architectures": ["Qwen3DSparkModel"], "dflash_config": block} | block | dspark_config(head)


def flat_layout(job: Job) -> tuple[dict[str, Any], Tensors]:
    if job.method == "medusa":
        return _medusa(job)
    if job.method == "eagle3":
        return _eagle3(job.head)
    if job.method == "eagle":
        return decoder_config(job.head, "llama") | {"architectures": ["EagleLlamaForCausalLM"]}, plain_tensors(job.head)
    return _block_head(job), plain_tensors(job.head)


def write(job: Job, folder: Path) -> None:
    write_checkpoint(job, folder, *flat_layout(job))


def serve_command(job: Job) -> str:
    speculation = {"method": job.method, "model": str(job.folder), "num_speculative_tokens": job.draft_tokens}
    command = shlex.join(["vllm", "serve", job.model, "--speculative-config", json.dumps(speculation)])
    return command + ("  # needs vLLM 0.32 or older" if job.method == "medusa" else "")
