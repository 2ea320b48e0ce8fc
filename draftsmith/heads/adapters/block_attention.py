"""Which layers of a block head slide or are causal, in the keys of each format."""

from typing import Any

from draftsmith.heads.adapters.mappings import Config, is_speculators, layers_of, unsupported
from draftsmith.heads.dflash import DFlash

SLIDING = "sliding_attention"
FULL = "full_attention"
# What transformers' class assumes where its config is silent.
TRANSFORMERS_WINDOW = 2048


def read_attention(config: Config, num_layers: int, block_size: int, is_transformers: bool) -> dict[str, Any]:
    """The head's options for its masks. There are none if every layer sees everything."""
    layer = layers_of(config)
    nested = config.get("dflash_config") or {}
    layer_types = layer.get("layer_types") or [SLIDING if is_transformers else FULL] * num_layers
    if other_types := set(layer_types) - {SLIDING, FULL}:
        raise unsupported(f"{other_types.pop()} layers")
    every_layer = list(range(num_layers))
    listed = [index for index, kind in enumerate(layer_types) if kind == SLIDING]
    sliding = listed or (every_layer if nested.get("use_swa") else [])

    options: dict[str, Any] = {}
    if sliding:
        if is_transformers:
            window = layer.get("sliding_window", TRANSFORMERS_WINDOW) + 1  # it also sees the key that far back
        else:
            window = nested.get("swa_window_size") or layer.get("sliding_window")
        if window is None:
            raise unsupported("sliding attention with no sliding_window in its config")
        if window < block_size:
            raise unsupported(f"a sliding window of {window}, which is shorter than its block")
        options |= {"sliding_window": window, "sliding_layers": sliding}

    causal = False if is_transformers else _stated_causality(config)
    if causal:
        options["causal_layers"] = every_layer
    elif causal is None and listed:
        options["causal_layers"] = listed  # as in vLLM
    return options


def _stated_causality(config: Config) -> bool | None:
    """Whether all layers are causal or none is, if the config says."""
    nested = config.get("dflash_config") or {}
    for stated in (config.get("is_causal"), nested.get("causal"), config.get("causal")):
        if stated is not None:
            return bool(stated)
    if is_speculators(config):
        return not config.get("sliding_window_non_causal", True)
    return None


def sliding_pattern(head: DFlash) -> list[bool]:
    return [index in head.builtin_options["sliding_layers"] for index in range(len(head.layers))]


def uniform_causality(head: DFlash) -> bool | None:
    """Whether all layers are causal or none is. None if only the sliding ones are."""
    causal_layers = head.builtin_options["causal_layers"]
    if 0 < len(causal_layers) < len(head.layers):
        return None
    return bool(causal_layers)


def attention_config(head: DFlash, is_transformers: bool = False) -> Config:
    """The keys of a flat config that `read_attention` turns into the head's masks."""
    window = head.builtin_options["sliding_window"]
    config: Config = {}
    if window:
        config["layer_types"] = [SLIDING if slides else FULL for slides in sliding_pattern(head)]
        config["sliding_window"] = window - 1 if is_transformers else window
    if is_transformers:
        return config
    if window:
        config["use_sliding_window"] = True  # or Qwen3's config forgets the window
    causal = uniform_causality(head)
    if causal or (window and causal is not None):
        config["is_causal"] = causal
    return config


def attention_obstacles(head: DFlash, engine: str) -> list[str]:
    causal_layers = head.builtin_options["causal_layers"]
    if engine in ("sglang", "speculators") and (causal_layers or head.builtin_options["sliding_window"]):
        return ["draftsmith does not write sliding or causal layers in this format"]
    if engine == "transformers" and causal_layers:
        return ["it has no causal layers"]
    if engine == "gguf" and uniform_causality(head) is None:
        return ["it cannot mix causal layers with two-way ones"]
    return []
