"""Read the checkpoints of EAGLE, Medusa, SpecForge, speculators and DFlash, and our own exports."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.errors import UserError, first_line
from draftsmith.target.spec import TargetSpec

Tensors = dict[str, Tensor]
Found = tuple[dict[str, Any], Tensors]
RENAMES = {
    r"^(model|medusa_head)\.": "",
    r"^midlayer\.": "layers.0.",
    r"^encoder\.fc\.": "fc.",
    r"^encoder\.output_norm_enc\.": "hidden_norm.",
}
# Copies of the target's own tensors, and tables that follow from others.
BORROWED = r"embed_tokens\.weight|t2d|verifier_(lm_head|norm)\.weight|.*rotary_emb\.inv_freq"
EAGLE3_NORMS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


def _renamed(name: str, renames: dict[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _read_tensors(folder: Path) -> Tensors:
    files = sorted(folder.glob("*.safetensors")) or [
        *folder.glob("pytorch_model*.bin"),
        *folder.glob("medusa_lm_head.pt"),
    ]
    if not files:
        raise UserError(f"{folder} has no weights. A head needs model.safetensors or pytorch_model.bin.")
    tensors: Tensors = {}
    for file in files:
        try:
            part = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
            tensors |= {_renamed(name, RENAMES): tensor.detach() for name, tensor in part.items()}
        except Exception as error:  # Damaged and unsafe files fail in many ways.
            raise UserError(f"{file} is damaged, or holds more than plain tensors. Use a safetensors copy.") from error
    return {name: tensor for name, tensor in tensors.items() if not re.fullmatch(BORROWED, name)}


def _count(tensors: Tensors, pattern: str) -> int:
    return len({match[1] for name in tensors if (match := re.match(pattern, name))})


def _unsupported(what: str) -> UserError:
    return UserError(f"This head uses {what}, which draftsmith does not run. Train a head with draftsmith instead.")


def _shape(config: dict[str, Any], default_theta: float) -> dict[str, Any]:
    layer = config.get("transformer_layer_config", config)
    rope = dict(layer.get("rope_parameters") or layer.get("rope_scaling") or {})
    theta, kind = rope.pop("rope_theta", layer.get("rope_theta", default_theta)), rope.pop("type", None)
    rope["rope_type"] = rope.get("rope_type", kind or "default")
    if rope["rope_type"] in ("dynamic", "longrope") or layer.get("hidden_act", "silu") != "silu":
        raise _unsupported("an unusual activation or rotary scaling")
    if "sliding_attention" in (layer.get("layer_types") or []):
        raise _unsupported("sliding attention")
    heads = layer["num_attention_heads"]
    return {
        "num_heads": heads,
        "num_kv_heads": layer.get("num_key_value_heads") or heads,
        "head_dim": layer.get("head_dim") or layer["hidden_size"] // heads,
        "intermediate_size": layer["intermediate_size"],
        "norm_eps": layer.get("rms_norm_eps", 1e-6),
        "rope_theta": float(theta),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
    }


def _eagle3(config: dict[str, Any], tensors: Tensors, target: TargetSpec) -> Found:
    nested, depth = config.get("eagle_config") or {}, target.num_layers
    outputs = nested.get("eagle_aux_hidden_state_layer_ids")
    taps = (
        config.get("eagle_aux_hidden_state_layer_ids") or [i + 1 for i in outputs or []] or [2, depth // 2, depth - 3]
    )
    norms = {name: bool(config.get(name, nested.get(name, False))) for name in EAGLE3_NORMS}
    if "transformer_layer_config" in config:
        norms["norm_before_residual"] = config.get("norm_before_residual", True)
    if (offsets := tensors.pop("d2t", None)) is not None:
        tensors["vocabulary"] = offsets.long() + torch.arange(len(offsets))
    options = {"taps": taps, "num_layers": _count(tensors, r"layers\.(\d+)\."), "shape": _shape(config, 10_000)}
    options |= {"vocab_size": len(tensors["lm_head.weight"]), **norms}
    return {"_target_": "draftsmith.heads.eagle3.Eagle3", **options}, tensors


def _eagle(config: dict[str, Any], tensors: Tensors) -> Found:
    if "fc.bias" in tensors and not tensors["fc.bias"].any():
        del tensors["fc.bias"]
    options = {"bias": "fc.bias" in tensors, "shape": _shape(config, 10_000)}
    return {"_target_": "draftsmith.heads.eagle.Eagle", **options}, tensors


def _block_head(config: dict[str, Any], tensors: Tensors, folder: Path, target: TargetSpec) -> Found:
    settings = config | (config.get("dflash_config") or {})
    markov, flat = "markov_head.markov_w1.weight" in tensors, "transformer_layer_config" not in config
    if settings.get("causal") or settings.get("is_causal") or (folder / "mask_embedding.pt").exists():
        raise _unsupported("a causal block or a learned mask vector")
    if settings.get("sample_from_anchor", markov and flat) != markov:
        raise _unsupported(f"sample_from_anchor={not markov}")
    if settings.get("markov_head_type", "vanilla") != "vanilla":
        raise _unsupported(f"a {settings['markov_head_type']} Markov head")
    if (
        len(tensors.pop("lm_head.weight", range(target.vocab_size))) != target.vocab_size
        or tensors.pop("d2t", torch.zeros(1)).any()
    ):
        raise _unsupported("a reduced vocabulary in a block head")
    options = {
        "_target_": "draftsmith.heads.dspark.DSpark" if markov else "draftsmith.heads.dflash.DFlash",
        "taps": config.get("aux_hidden_state_layer_ids") or [i + 1 for i in settings["target_layer_ids"]],
        "block_size": settings["block_size"],
        "num_layers": _count(tensors, r"layers\.(\d+)\."),
        "mask_token_id": settings["mask_token_id"],
        "shape": _shape(config, 500_000 if config.get("model_type") == "muse_glimmer_assistant" else 10_000),
    }
    if markov:
        options["markov_rank"] = tensors["markov_head.markov_w1.weight"].shape[1]
        options["confidence"] = "confidence_head.proj.weight" in tensors
    return options, tensors


def _medusa(tensors: Tensors) -> Found:
    renames = {
        r"^(\d+)\.(\d+)\.linear\.": r"blocks.\1.\2.linear.",
        r"^(\d+)\.\d+\.weight": r"lm_heads.\1.weight",
        r"^blocks\.(\d+)\.layers\.(\d+)\.": r"blocks.\1.\2.linear.",
        r"^lm_head\.": "lm_heads.0.",
        r"^token_map": "vocabulary",
    }
    tensors = {_renamed(name, renames): tensor for name, tensor in tensors.items()}
    for name, weight in list(tensors.items()):
        if name.endswith("linear.weight"):
            tensors.setdefault(name.replace("weight", "bias"), torch.zeros(len(weight)))
    outputs = _count(tensors, r"lm_heads\.(\d+)\.")
    options = {"depth": _count(tensors, r"blocks\.(\d+)\."), "blocks": _count(tensors, r"blocks\.0\.(\d+)\.")}
    if outputs:
        options |= {"vocab_size": len(tensors["lm_heads.0.weight"])}
    return {
        "_target_": "draftsmith.heads.medusa.Medusa",
        "output": ("target", "shared", "separate")[min(outputs, 2)],
        **options,
    }, tensors


def read_foreign(folder: Path, config: dict[str, Any], target: TargetSpec) -> Found:
    """A head's options and tensors in our terms. Its kind is told from its tensors, as configs vary."""
    tensors = _read_tensors(folder)
    try:
        if "layers.0.hidden_norm.weight" in tensors:
            return _eagle3(config, tensors, target)
        if "hidden_norm.weight" in tensors:
            return _block_head(config, tensors, folder, target)
        if "fc.weight" in tensors:
            return _eagle(config, tensors)
    except (KeyError, TypeError) as error:
        raise UserError(f"The head in {folder} lacks {first_line(error)}. Use a whole checkpoint.") from error
    if any(re.match(r"(blocks\.)?0\.", name) for name in tensors):
        return _medusa(tensors)
    raise UserError(f"{folder} is not a Medusa, EAGLE, DFlash or DSpark head. For a small model, use drafter.model.")
