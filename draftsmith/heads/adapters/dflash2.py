"""DFlash 2 in the layouts of vLLM, SGLang and speculators: DFlash's, with four more keys and its further tensors."""

from typing import ClassVar

from draftsmith.heads.adapters.base import ForeignHead, Imported
from draftsmith.heads.adapters.block import SELECTOR_PROJECTION, BlockAdapter
from draftsmith.heads.adapters.mappings import Config, TensorNames, Tensors, layers_of, unsupported
from draftsmith.heads.dflash2 import DFlash2

#: The head's options that every format has under the same names.
KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
CODEBOOKS = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")
NAMES = TensorNames({f"{codebook}.weight": codebook for codebook in CODEBOOKS})


class DFlash2Adapter(BlockAdapter[DFlash2]):
    """Engines serve it as DFlash, and tell it from that by its architecture."""

    head_type = DFlash2
    class_path = "draftsmith.heads.dflash2.DFlash2"
    method = "dflash2"
    served_as: ClassVar[dict[str, str]] = {"vllm": "dflash", "speculators": "dflash", "sglang": "dflash"}
    engines = ("vllm", "sglang", "speculators")
    flat_architecture = "DFlash2DraftModel"
    speculators_architecture = "DFlash2DraftModel"
    samples_from_anchor = False

    def _tensors(self) -> Tensors:
        return NAMES.to_theirs(super()._tensors())

    def _own_keys(self) -> Config:
        return {key: self.head.builtin_options[key] for key in KEYS}

    def _block_config(self) -> Config:
        return super()._block_config() | self._own_keys()

    def _sampling_config(self) -> Config:
        return super()._sampling_config() | self._own_keys()

    @classmethod
    def recognises(cls, tensors: Tensors) -> bool:
        return SELECTOR_PROJECTION in tensors

    @classmethod
    def read(cls, foreign: ForeignHead) -> Imported:
        config = foreign.config | (foreign.config.get("dflash_config") or {})
        # These two leave a slot's own ranking as it is, but shift its weight against the selector's scores.
        if config.get("output_multiplier") not in (None, 1):
            raise unsupported(f"output_multiplier={config['output_multiplier']}")
        if config.get("final_logit_softcapping"):
            raise unsupported(f"final_logit_softcapping={config['final_logit_softcapping']}")
        if layers_of(foreign.config).get("no_rope_layers"):
            raise unsupported("layers without rotary positions")
        options, tensors = super().read(foreign)
        if "draft_vocab_size" in options:
            raise unsupported("a reduced vocabulary with a candidate selector")
        return Imported(options | {key: config[key] for key in KEYS}, NAMES.to_ours(tensors))
