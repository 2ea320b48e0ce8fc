"""The layout of the speculators project, which vLLM serves too."""

from pathlib import Path
from typing import Any

from draftsmith.export import vllm
from draftsmith.export.common import (
    Job,
    decoder_config,
    dspark_config,
    plain_tensors,
    vocabulary_maps,
    write_checkpoint,
)
from draftsmith.heads.foreign import EAGLE3_NORMS

ARCHITECTURES = {"eagle3": "Eagle3DraftModel", "dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}
serve_command = vllm.serve_command


def write(job: Job, folder: Path) -> None:
    head, model = job.head, job.checkpoint().load_model()
    # Without an embedding in the file, speculators silently uses one that is not the target's.
    tensors = (
        plain_tensors(head) | vocabulary_maps(head) | {"embed_tokens.weight": model.get_input_embeddings().weight.data}
    )
    config: dict[str, Any] = {
        "architectures": [ARCHITECTURES[job.method]],
        "speculators_model_type": job.method,
        "draft_vocab_size": len(head.vocabulary),
        "transformer_layer_config": decoder_config(head, "llama" if job.method == "eagle3" else "qwen3"),
        "speculators_config": {
            "algorithm": job.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": job.draft_tokens}],
            "verifier": {"name_or_path": job.model, "architectures": [type(model).__name__]},
        },
    }
    if job.method == "eagle3":
        config |= {"eagle_aux_hidden_state_layer_ids": list(head.taps)} | {
            name: head.options[name] for name in EAGLE3_NORMS
        }
    else:
        config |= {"aux_hidden_state_layer_ids": list(head.taps), "block_size": head.block_size}
        config |= {"mask_token_id": head.mask_token_id} | (
            dspark_config(head) if job.method == "dspark" else {"sample_from_anchor": False}
        )
        tensors["lm_head.weight"] = model.get_output_embeddings().weight.data.clone()
    write_checkpoint(job, folder, config, tensors)
