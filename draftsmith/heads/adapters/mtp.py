"""An MTP layer in its model's own files, which is where vLLM and SGLang look for it."""

from pathlib import Path
from typing import ClassVar

from draftsmith.heads.adapters.base import Adapter, Imported, Patch, ReadMatrices
from draftsmith.heads.adapters.mappings import Config, Tensors, unsupported
from draftsmith.heads.mtp import Mtp, files


class MtpAdapter(Adapter[Mtp]):
    """Its export is a copy of the target with the layer replaced."""

    head_type = Mtp
    class_path = "draftsmith.heads.mtp.Mtp"
    method = "mtp"
    served_as: ClassVar[dict[str, str]] = {"sglang": "nextn"}
    engines = ("vllm", "sglang")
    unrolls = True
    reads_inner_layers = False

    def patch(self, read_matrices: ReadMatrices) -> Patch:
        options = self.head.builtin_options
        naming = files.Naming.of(options["block"])
        state = {name: tensor for name, tensor in self.head.state_dict().items() if name != "vocabulary"}
        state = state if options["stacked_experts"] else files.split_experts(state)
        tensors = {naming.to_theirs(name): tensor for name, tensor in state.items()}
        if naming.copies:
            matrices = read_matrices()
            tensors |= zip(naming.copies, (matrices.embedding.clone(), matrices.unembedding.clone()), strict=True)
        # A router's bias decides between experts, and checkpoints keep it exact.
        exact = {name for name in tensors if name.endswith("correction_bias")}
        return Patch(tensors, exact, naming.holds, count_key=files.FAMILIES[options["block"]["model_type"]])

    @classmethod
    def recognises(cls, tensors: Tensors) -> bool:
        return False  # A whole model is too large to be read for that. See `read_from_model`.

    @classmethod
    def read_from_model(cls, folder: Path, config: Config) -> Imported | None:
        """The layer of the model in `folder`, if that is a model which has one."""
        text = files.text_config_of(config)
        layer_files = files.layer_files(str(folder), config)
        if text is None or not layer_files:
            return None
        if config.get("quantization_config"):
            raise unsupported("quantised weights")
        stored = files.read_layer(folder, layer_files, files.Naming.of(text))
        stacked = f"{files.EXPERTS}.down_proj" in stored
        options = {"_target_": cls.class_path, "block": text, "stacked_experts": stacked}
        return Imported(options, files.stack_experts(stored))
