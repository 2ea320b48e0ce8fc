"""The model's own processor: what tokens an image becomes, and what its vision tower is given."""

import copy
import functools
import inspect
import itertools
import weakref
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from draftsmith.errors import explained, first_line, require_choice
from draftsmith.target.vision.image import BadImage, Image
from draftsmith.target.vision.spans import ImageSpan, with_spans

#: By the `model_type` of the whole model.
VISION_FAMILIES = (
    "idefics3", "smolvlm", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe",
)  # fmt: skip
TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


class Expansion(NamedTuple):
    """What takes the place of the one token that a chat template writes for an image."""

    text: str
    spans: list[ImageSpan]


class ImageProcessor:
    """Its files are read when the first image comes."""

    def __init__(
        self, name: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, arguments: dict[str, Any]
    ) -> None:
        self.name = name
        self.config = config
        self.tokenizer = tokenizer
        self.arguments = arguments
        self.reads_images = config.model_type in VISION_FAMILIES
        # A conversation is rendered many times. Pixels are not kept, as they may take a hundred times the file.
        self._expansions: weakref.WeakKeyDictionary[Image, tuple[str, list[int], int]] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def processor(self) -> ProcessorMixin:
        """It is built without its part for video, which would need torchvision."""
        fix = "Install draftsmith with its extra `images`, and check that the model has its processor's files."
        with explained(f"Could not load the image processor of {self.name}", fix):
            # These are slow to import, and need Pillow.
            from transformers.models.auto.image_processing_auto import AutoImageProcessor
            from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

            whole = PROCESSOR_MAPPING[type(self.config)]
            parts = {
                "image_processor": AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False),
                "tokenizer": copy.deepcopy(self.tokenizer),  # SmolVLM's processor writes to it.
            }
            kind: Any = type(whole.__name__, (whole,), {"get_attributes": staticmethod(lambda: list(parts))})
            settings = whole.get_processor_dict(self.name)[0] | parts | {"video_processor": None}
            known = inspect.signature(whole.__init__).parameters
            return kind(**{key: value for key, value in settings.items() if key in known})

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(self.processor.image_token)

    def inputs(self, images: list[Image]) -> dict[str, Tensor]:
        """The tokens and the pixels of these images."""
        processor = self.processor
        for name in self.arguments:
            require_choice(
                "target.processor_args: the key", name, processor.image_processor.valid_kwargs.__annotations__
            )
        pictures = [image.decode() for image in images]
        text = self.placeholder * len(images)
        options = {"images_kwargs": dict(self.arguments), "text_kwargs": {"add_special_tokens": False}}
        try:
            return dict(processor(images=[pictures], text=[text], return_tensors="pt", **options))
        except Exception as error:  # such as Qwen's, for an image that is far longer than wide
            raise images[0].error(f"is refused by the model's processor ({first_line(error)})") from error

    def expansion(self, image: Image) -> Expansion:
        if image not in self._expansions:
            inputs = self.inputs([image])
            tokens = inputs["input_ids"][0].tolist()
            grid = inputs.get("image_grid_thw")  # [1, 3]: the patches in time, height and width
            grid_width = 0 if grid is None else int(grid[0, 2]) // self.config.vision_config.spatial_merge_size
            text = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            self._expansions[image] = text, list(self._runs(tokens).values()), grid_width
        text, lengths, grid_width = self._expansions[image]
        bidirectional = self.config.model_type == "gemma3"
        runs = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
        return Expansion(text, [ImageSpan(image, first, length, grid_width, bidirectional) for first, length in runs])

    def expand(self, text: str, images: list[Image]) -> str:
        """A rendered conversation, with the tokens of each image in place of the one that the template wrote."""
        first, *pieces = text.split(self.placeholder)
        return first + "".join(self.expansion(image).text + piece for image, piece in zip(images, pieces, strict=True))

    def attach(self, tokens: list[int], images: list[Image]) -> list[int]:
        """The tokens of an expanded text, carrying its images."""
        runs = self._runs(tokens)
        spans = [span for image in images for span in self.expansion(image).spans]
        if list(runs.values()) != [span.length for span in spans]:
            raise BadImage("A text beside an image spells the model's token for images. Leave that out.")
        return with_spans(tokens, dict(zip(runs, spans, strict=True)))

    def _runs(self, tokens: list[int]) -> dict[int, int]:
        """The length of each run of placeholders, by its start."""
        placeholder = self.config.image_token_id
        groups = itertools.groupby(range(len(tokens)), key=lambda place: tokens[place] == placeholder)
        runs = [list(places) for is_image, places in groups if is_image]
        return {places[0]: len(places) for places in runs}
