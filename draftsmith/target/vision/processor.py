"""The model's own processor: what tokens an image becomes, and what its vision tower is given."""

import copy
import functools
import inspect
import itertools
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from draftsmith.errors import UserError, explained, first_line, require_choice
from draftsmith.target.vision.image import BadImage, Image
from draftsmith.target.vision.spans import ImageSpan, with_spans

#: By the `model_type` of the whole model.
VISION_FAMILIES = (
    "idefics3", "smolvlm", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe",
)  # fmt: skip
TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
CACHED_SIZES = 1024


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
        # An image's tokens follow from its size, so its pixels are processed only when the tower needs them.
        self._tokens_for = functools.lru_cache(CACHED_SIZES)(self._process_blank)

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

    def inputs(self, pictures: list[Any]) -> dict[str, Tensor]:
        """The tokens and the pixels of these decoded images."""
        options = {"images_kwargs": dict(self.arguments), "text_kwargs": {"add_special_tokens": False}}
        text = self.placeholder * len(pictures)
        return dict(self.processor(images=[pictures], text=[text], return_tensors="pt", **options))

    def expansion(self, image: Image) -> Expansion:
        """Raises `BadImage` for any that the tower could not be given."""
        size = image.size
        for name in self.arguments:
            known = self.processor.image_processor.valid_kwargs.__annotations__
            require_choice("target.processor_args: the key", name, known)
        try:
            text, lengths, grid_width = self._tokens_for(size)
        except UserError:
            raise
        except Exception as error:  # such as Qwen's, for an image that is far longer than wide
            raise image.error(f"is refused by the model's processor ({first_line(error)})") from error
        bidirectional = self.config.model_type == "gemma3"
        runs = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
        return Expansion(text, [ImageSpan(image, first, length, grid_width, bidirectional) for first, length in runs])

    def _process_blank(self, size: tuple[int, int]) -> tuple[str, list[int], int]:
        """The text of an image of this size, the lengths of its spans, and their `grid_width`."""
        import PIL.Image

        inputs = self.inputs([PIL.Image.new("RGB", size)])
        tokens = inputs["input_ids"][0].tolist()
        grid = inputs.get("image_grid_thw")  # [1, 3]: the patches in time, height and width
        grid_width = 0 if grid is None else int(grid[0, 2]) // self.config.vision_config.spatial_merge_size
        text = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text, list(self._runs(tokens).values()), grid_width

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
