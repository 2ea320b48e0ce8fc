"""The block heads, DFlash and DSpark, in the layouts of vLLM, SGLang, speculators, GGUF and transformers."""

from typing import ClassVar, TypeVar

from draftsmith.heads.adapters.base import (
    Adapter,
    Checkpoint,
    ForeignHead,
    GgufLayout,
    Imported,
    ReadMatrices,
    SpeculatorsLayout,
)
from draftsmith.heads.adapters.mappings import (
    Config,
    TensorNames,
    Tensors,
    count_numbered,
    engine_tensors,
    is_speculators,
    layer_config,
    output_ids,
    shape_from,
    taps_from,
    unsupported,
)
from draftsmith.heads.dflash import DFlash
from draftsmith.heads.dspark import DSpark

BlockHead = TypeVar("BlockHead", bound=DFlash, covariant=True)

# transformers has DFlash as the assistant of one model family, and runs it with any target.
TRANSFORMERS_MODEL_TYPE = "muse_glimmer_assistant"
TRANSFORMERS_ROPE_THETA = 500_000
TRANSFORMERS_NAMES = TensorNames({"fc.": "encoder.fc.", "hidden_norm.": "encoder.output_norm_enc."})
#: Some checkpoints have a learned vector in this file, in place of the mask token's embedding.
MASK_VECTOR_FILE = "mask_embedding.pt"
MARKOV_TABLE = "markov_head.markov_w1.weight"


def _is_block_head(tensors: Tensors) -> bool:
    return "hidden_norm.weight" in TRANSFORMERS_NAMES.to_ours(tensors)


class BlockAdapter(Adapter[BlockHead]):
    """What the two block heads share. Their layers are Qwen3's, whatever the target is."""

    flat_architecture: ClassVar[str]
    speculators_architecture: ClassVar[str]
    #: Whether the root's own slot drafts a token. Formats call the root the anchor.
    samples_from_anchor: ClassVar[bool]

    def obstacles(self, engine: str) -> list[str]:
        found = super().obstacles(engine) + self.tap_obstacles(lowest=1)  # tap 0 has no output id
        if engine != "transformers":
            found += self.embedding_obstacles()
        if engine != "gguf":
            found += self.config_obstacles(self._layer_config())
        return found

    def _layer_config(self, model_type: str = "qwen3") -> Config:
        return layer_config(self.head.shape, len(self.head.layers), self.head.target, model_type)

    def _block_config(self) -> Config:
        return {"mask_token_id": self.head.mask_token_id, "target_layer_ids": output_ids(self.head.taps)}

    def _sampling_config(self) -> Config:
        """How the block's slots become tokens."""
        return {"sample_from_anchor": self.samples_from_anchor}

    def vllm(self, read_matrices: ReadMatrices) -> Checkpoint:
        config = {
            **self._layer_config(),
            "block_size": self.head.block_size,
            "num_target_layers": self.head.target.num_layers,
            "architectures": [self.flat_architecture],
            "dflash_config": self._block_config(),
        }
        return Checkpoint(config, engine_tensors(self.head))

    def speculators(self, read_matrices: ReadMatrices) -> SpeculatorsLayout:
        # A copy, as a tied target's embedding goes into the same file, and safetensors refuses shared memory.
        output = read_matrices().unembedding.clone()
        return SpeculatorsLayout(
            architecture=self.speculators_architecture,
            layer_config=self._layer_config(),
            config={
                "aux_hidden_state_layer_ids": list(self.head.taps),
                "block_size": self.head.block_size,
                "mask_token_id": self.head.mask_token_id,
                **self._sampling_config(),
            },
            tensors=engine_tensors(self.head) | {"lm_head.weight": output},
        )

    def gguf(self) -> GgufLayout:
        return GgufLayout(
            architecture="dflash",
            shape=self.head.shape,
            num_layers=len(self.head.layers),
            tensors=engine_tensors(self.head),
            module_names={"fc": "fc", "hidden_norm": "enc.output_norm"},
            rotates_neighbours=False,
            sizes={"block_size": self.head.block_size},
            mask_token_id=self.head.mask_token_id,
        )

    @classmethod
    def read(cls, foreign: ForeignHead) -> Imported:
        config = foreign.config | (foreign.config.get("dflash_config") or {})
        tensors = TRANSFORMERS_NAMES.to_ours(foreign.tensors)
        cls._refuse_other_variants(foreign, config)

        # The target's output matrix is used in place of any copy, which must therefore be whole.
        output = tensors.pop("lm_head.weight", None)
        offsets = tensors.pop("d2t", None)
        has_fewer_rows = output is not None and len(output) != foreign.target.vocab_size
        if has_fewer_rows or (offsets is not None and offsets.any()):
            raise unsupported("a reduced vocabulary in a block head")

        if foreign.config.get("model_type") == TRANSFORMERS_MODEL_TYPE:
            shape = shape_from(foreign.config, default_theta=TRANSFORMERS_ROPE_THETA)
        else:
            shape = shape_from(foreign.config)
        options = {
            "taps": config.get("aux_hidden_state_layer_ids") or taps_from(config["target_layer_ids"]),
            "block_size": config["block_size"],
            "num_layers": count_numbered(tensors, "layers.{}."),
            "mask_token_id": config["mask_token_id"],
            "shape": shape,
        }
        return Imported(options, tensors)

    @classmethod
    def _refuse_other_variants(cls, foreign: ForeignHead, config: Config) -> None:
        if config.get("causal") or config.get("is_causal") or (foreign.folder / MASK_VECTOR_FILE).exists():
            raise unsupported("a causal block or a learned mask vector")
        # Where the key is absent, engines take it as false in the speculators layout, and else go by the method.
        assumed = cls.samples_from_anchor and not is_speculators(config)
        if config.get("sample_from_anchor", assumed) != cls.samples_from_anchor:
            raise unsupported(f"sample_from_anchor={not cls.samples_from_anchor}")
        if config.get("markov_head_type", "vanilla") != "vanilla":
            raise unsupported(f"a {config['markov_head_type']} Markov head")


class DFlashAdapter(BlockAdapter[DFlash]):
    head_type = DFlash
    class_path = "draftsmith.heads.dflash.DFlash"
    method = "dflash"
    engines = ("vllm", "sglang", "speculators", "gguf", "transformers")
    flat_architecture = "DFlashDraftModel"
    speculators_architecture = "DFlashDraftModel"
    samples_from_anchor = False

    def transformers(self) -> Checkpoint:
        config = {
            **self._layer_config(TRANSFORMERS_MODEL_TYPE),
            "architectures": ["MuseGlimmerAssistantModel"],
            "block_size": self.head.block_size,
            **self._block_config(),
            # The class's defaults are tokens of its own model family.
            "bos_token_id": None,
            "eos_token_id": None,
            "pad_token_id": None,
        }
        return Checkpoint(config, TRANSFORMERS_NAMES.to_theirs(engine_tensors(self.head)))

    @classmethod
    def recognises(cls, tensors: Tensors) -> bool:
        return _is_block_head(tensors) and MARKOV_TABLE not in tensors


class DSparkAdapter(BlockAdapter[DSpark]):
    head_type = DSpark
    class_path = "draftsmith.heads.dspark.DSpark"
    method = "dspark"
    engines = ("vllm", "sglang", "speculators", "gguf")
    flat_architecture = "Qwen3DSparkModel"
    speculators_architecture = "DSparkDraftModel"
    samples_from_anchor = True

    def _sampling_config(self) -> Config:
        has_confidence = bool(self.head.confidence_head)
        return {
            "markov_rank": self.head.builtin_options["markov_rank"],
            "markov_head_type": "vanilla",
            **super()._sampling_config(),
            "enable_confidence_head": has_confidence,
            "confidence_head_with_markov": has_confidence,
        }

    def vllm(self, read_matrices: ReadMatrices) -> Checkpoint:
        config, tensors = super().vllm(read_matrices)
        # For DSpark, engines look for the block's keys at the top level.
        return Checkpoint(config | self._block_config() | self._sampling_config(), tensors)

    def gguf(self) -> GgufLayout:
        layout = super().gguf()
        layout.module_names |= {
            "markov_head.markov_w1": "markov_w1",
            "markov_head.markov_w2": "markov_w2",
            "confidence_head.proj": "conf_proj",
        }
        layout.flags = {"sample_from_anchor": True, "has_confidence_head": bool(self.head.confidence_head)}
        return layout

    @classmethod
    def recognises(cls, tensors: Tensors) -> bool:
        return _is_block_head(tensors) and MARKOV_TABLE in tensors

    @classmethod
    def read(cls, foreign: ForeignHead) -> Imported:
        options, tensors = super().read(foreign)
        options["markov_rank"] = tensors[MARKOV_TABLE].shape[1]
        options["confidence"] = "confidence_head.proj.weight" in tensors
        return Imported(options, tensors)
