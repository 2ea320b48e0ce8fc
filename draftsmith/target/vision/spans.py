"""Where the images lie in a list of tokens.

A prompt stays a list of ints. The first token of each run of placeholders is an `ImageToken`, so the images go along
when a prompt is copied, cut or continued. Tensors, JSON and heads see only the placeholder's id.
"""

from typing import NamedTuple

from draftsmith.target.vision.image import Image


class ImageSpan(NamedTuple):
    """A run of tokens that stand for an image, or for one of the tiles that it is split into."""

    image: Image
    #: The first of the image's embeddings that it takes, and how many.
    first: int
    length: int
    #: With Qwen's 3-D positions, the tokens in a row of the image. Otherwise 0.
    grid_width: int = 0
    #: Whether its tokens all see each other, as in Gemma 3.
    bidirectional: bool = False

    @property
    def position_offset(self) -> int:
        """What it adds to all later positions. A grid takes only as many as its longer side has."""
        return max(self.grid_width, self.length // self.grid_width) - self.length if self.grid_width else 0


class ImageToken(int):
    """The placeholder with which a span begins."""

    span: ImageSpan


#: By the place of their first token.
Spans = dict[int, ImageSpan]


def spans_in(tokens: list[int]) -> Spans:
    return {start: token.span for start, token in enumerate(tokens) if isinstance(token, ImageToken)}


def images_in(tokens: list[int]) -> list[Image]:
    return [span.image for span in spans_in(tokens).values() if span.first == 0]


def with_spans(tokens: list[int], spans: Spans) -> list[int]:
    marked = list(tokens)
    for start, span in spans.items():
        marked[start] = token = ImageToken(tokens[start])
        token.span = span
    return marked


def without_images(tokens: list[int]) -> list[int]:
    return list(map(int, tokens))


def token_key(token: int) -> int:
    """A number that tells one image's token from another's too."""
    return int(token.span.image.digest, 16) if isinstance(token, ImageToken) else token


def chunk_end(spans: Spans, end: int) -> int:
    """`end`, or the end of the image that a pass may not be cut in there."""
    for start, span in spans.items():
        if span.bidirectional and start < end < start + span.length:
            return start + span.length
    return end
