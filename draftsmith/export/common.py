"""What the engine formats share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from draftsmith.files import write_json
from draftsmith.heads.base import Head
from draftsmith.target.source import ModelSource

Tensors = dict[str, Tensor]


@dataclass
class Job:
    head: Any  # one of the classes in `portability.METHODS`
    method: str
    model: str  # what the engine is to load as the target
    folder: Path  # where the export will end up
    dtype: torch.dtype
    checkpoint: Callable[[], ModelSource]

    @property
    def draft_tokens(self) -> int:
        """Block heads see their whole block, so another length would change their drafts."""
        return min(3, self.head.depth) if self.method in ("eagle", "eagle3") else self.head.depth


def plain_tensors(head: Head) -> Tensors:
    """The head's weights as engines want them: the input scale folded into `fc`, and no vocabulary list."""
    tensors = {name: tensor for name, tensor in head.state_dict().items() if name != "vocabulary"}
    if (scale := tensors.pop("input_scale", None)) is not None:
        tensors["fc.weight"] = tensors["fc.weight"] * scale
    return tensors


def vocabulary_maps(head: Head) -> Tensors:
    kept = head.vocabulary
    if len(kept) == head.target.vocab_size:
        return {}
    member = torch.zeros(head.target.vocab_size, dtype=torch.bool).index_fill(0, kept, True)
    return {"d2t": kept - torch.arange(len(kept)), "t2d": member}


def decoder_config(head: Any, model_type: str) -> dict[str, Any]:
    shape, layers = head.shape, len(head.layers)
    config = {
        "model_type": model_type,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": layers,
        "num_attention_heads": shape.num_heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_eps,
        "max_position_embeddings": head.target.context,
        "vocab_size": head.target.vocab_size,
        "tie_word_embeddings": False,
        "rope_theta": shape.rope_theta,
        "rope_parameters": shape.rope_parameters,
    }
    return config if model_type == "llama" else config | {"layer_types": ["full_attention"] * layers}


def dspark_config(head: Any) -> dict[str, Any]:
    confident = bool(head.confidence_head)
    markov = {"markov_rank": head.options["markov_rank"], "markov_head_type": "vanilla", "sample_from_anchor": True}
    return markov | {"enable_confidence_head": confident, "confidence_head_with_markov": confident}


def write_checkpoint(job: Job, folder: Path, config: dict[str, Any], tensors: Tensors) -> None:
    cast = {name: t.to(job.dtype) if t.is_floating_point() else t for name, t in tensors.items()}
    save_file(
        {name: tensor.cpu().contiguous() for name, tensor in cast.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    write_json(folder / "config.json", config | {"dtype": str(job.dtype).removeprefix("torch.")})
