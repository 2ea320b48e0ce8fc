"""Which engines run a head as it was trained. They ignore what they do not know without a word."""

from draftsmith.export.config import FORMATS
from draftsmith.heads.base import Head
from draftsmith.heads.dflash import DFlash
from draftsmith.heads.dspark import DSpark
from draftsmith.heads.eagle import Eagle
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.heads.medusa import Medusa

METHODS = {Medusa: "medusa", Eagle: "eagle", Eagle3: "eagle3", DFlash: "dflash", DSpark: "dspark"}
SERVED = {
    "vllm": ("medusa", "eagle", "eagle3", "dflash", "dspark"),
    "sglang": ("eagle", "eagle3", "dflash", "dspark"),
    "speculators": ("eagle3", "dflash", "dspark"),
    "gguf": ("eagle3", "dflash", "dspark"),
    "transformers": ("dflash",),
}
# Options that an engine ignores, or reads differently, when they are on.
IGNORED = {
    ("vllm", "eagle"): ("bias",),
    ("sglang", "eagle3"): ("norm_before_residual",),
    ("gguf", "eagle3"): ("norm_output", "fc_norm"),
}
GGUF_UNTAPPED = ("qwen2", "gpt_neox", "gpt2")


def method_of(head: Head) -> str | None:
    """A subclass may compute anything, so only our own classes count."""
    return METHODS.get(type(head))


def obstacles(head: Head, engine: str) -> list[str]:
    """Why `engine` would not draft the tokens that we do."""
    method, options, target, taps = method_of(head), head.options, head.target, list(head.taps)
    if method not in SERVED[engine]:
        return [f"it serves only head={', '.join(SERVED[engine])}"]
    found = [f"it ignores head.{name}=true" for name in IGNORED.get((engine, str(method)), ()) if options[name]]
    if method in ("eagle3", "dflash", "dspark"):
        lowest = 0 if method == "eagle3" and engine != "sglang" else 1
        if taps != sorted(set(taps)) or taps[0] < lowest or taps[-1] >= target.num_layers:
            found.append(f"head.taps={taps} must ascend from {lowest} to at most {target.num_layers - 1}")
    if method == "eagle3" and engine in ("sglang", "gguf") and options["num_layers"] > 1:
        found.append(f"it does not run head.num_layers={options['num_layers']} as trained")
    if method in ("eagle", "dflash", "dspark") and "gemma" in target.model_type and engine != "transformers":
        found.append("it may not scale this target's embeddings for the head")
    if engine == "gguf":
        if method == "eagle3" and len(taps) != 3:
            found.append(f"it needs three head.taps, not {len(taps)}")
        if (options["shape"] or {}).get("rope_scaling"):
            found.append("head.shape.rope_scaling is not written to GGUF")
        if target.model_type in GGUF_UNTAPPED:
            found.append(f"llama.cpp does not expose the layers of {target.model_type} targets")
    return found


def portability_warnings(head: Head) -> list[str]:
    """What stands between this head and the engines that serve its kind."""
    engines = [engine for engine in FORMATS if method_of(head) in SERVED[engine]]
    if not engines:
        return [f"No serving engine runs a {type(head).__name__} head. It decodes in draftsmith only."]
    return [f"This head will not export to {e}: {'; '.join(found)}." for e in engines if (found := obstacles(head, e))]
