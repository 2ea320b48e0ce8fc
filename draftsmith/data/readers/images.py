"""A row's images: in its messages' parts, or in a column beside them, as LLaVA, TRL and LLaMA-Factory have them."""

from pathlib import Path
from typing import Any

from draftsmith.data.readers.rows import Dropped
from draftsmith.data.readers.values import list_or_value
from draftsmith.files import atomic
from draftsmith.target.messages import IMAGE_MARK, Message, listed
from draftsmith.target.vision.image import Image, is_picture, read_image, source_in

#: Where a text has the next image of the column.
IMAGE_TAG = "<image>"


def read_images(messages: list[Message], column: Any, folder: Path | None) -> None:
    """Turn each message's `images` into `Image`s. The column's go to the empty parts or the tags, or else first."""
    beside = listed(list_or_value(column))
    questions = [message for message in messages if message["role"] == "user"]
    if beside and not any("images" in question for question in questions):
        if not any(IMAGE_TAG in question["content"] for question in questions):
            questions[0]["content"] = IMAGE_TAG * len(beside) + questions[0]["content"]
        for question in questions:
            if count := question["content"].count(IMAGE_TAG):
                question.update(content=question["content"].replace(IMAGE_TAG, IMAGE_MARK), images=[None] * count)

    places = sum(source_in(part) is None for question in questions for part in question.get("images", []))
    if places != len(beside):
        raise Dropped("its images do not match their places in the messages")
    for question in questions:
        if "images" in question:
            parts = (beside.pop(0) if source_in(part) is None else part for part in question["images"])
            question["images"] = [read_image(part, folder) for part in parts]


def with_image_files(value: Any, images: list[Image], folder: Path) -> Any:
    """A row from Python, fit for a file in `folder`. Its `images` are copied there, unless they are in base64."""
    if isinstance(value, dict):
        return {key: with_image_files(item, images, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [with_image_files(item, images, folder) for item in value]
    is_path = isinstance(value, str | Path) and any(image.path == str(value) for image in images)
    if not is_path and not isinstance(value, bytes) and not is_picture(value):
        return value
    image = read_image(value, Path())
    if image.fault or all(image.digest != one.digest for one in images):
        return value
    with atomic(folder / "images" / image.digest) as scratch:
        scratch.write_bytes(image.data)
    return f"images/{image.digest}"
