"""The model's own vision tower, which turns an image into embeddings."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from draftsmith.target.vision.image import Image
from draftsmith.target.vision.processor import TOWER_INPUTS, ImageProcessor


class VisionTower:
    """Its weights are read when they are first needed, so a model that is given only text takes no room for them."""

    def __init__(self, processor: ImageProcessor, load: Callable[[], PreTrainedModel]) -> None:
        """`load` gives the whole model, of which only the tower need have weights."""
        self.processor = processor
        self.load = functools.cache(load)

    @torch.inference_mode()
    def embed(self, image: Image) -> Tensor:
        """`[tokens, width]`. As in vLLM, what Qwen3-VL adds after its first layers (DeepStack) follows in each row."""
        model = self.load()
        weight = next(model.get_encoder("image").parameters())
        inputs = self.processor.inputs([image.decode()])
        pixels = {name: inputs[name].to(weight.device) for name in TOWER_INPUTS if name in inputs}
        output = model.base_model.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or [])]
        # Each is a tensor or a list of them, with rows or with rows for each tile.
        return torch.cat([torch.vstack(list(level)).flatten(0, -2) for level in levels], dim=1)

    def for_generate(
        self, model: PreTrainedModel, input_ids: Tensor, images: list[Image]
    ) -> tuple[PreTrainedModel, dict[str, Tensor]]:
        """The model with this tower, and what transformers' `generate` needs beside `input_ids`."""
        text, model = model, self.load()
        model.set_decoder(text.get_decoder())
        model.set_output_embeddings(text.get_output_embeddings())
        inputs = self.processor.inputs([image.decode() for image in images])
        is_image = (input_ids == model.config.image_token_id).long()
        types = {name: is_image for name in inputs if name.endswith("token_type_ids")}
        return model, types | {name: inputs[name].to(input_ids.device) for name in TOWER_INPUTS if name in inputs}
