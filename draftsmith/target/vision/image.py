"""An image as its file's bytes, and the limits on what is decoded. Nothing here fetches anything."""

import base64
import functools
import hashlib
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftsmith.errors import UserError, first_line

if TYPE_CHECKING:
    import PIL.Image

MOST_BYTES = 20 * 2**20
MOST_PIXELS = 50_000_000
TOO_MANY_PIXELS = f"has over {MOST_PIXELS:,} pixels. Scale it down"
#: Pillow knows many more, some of which it hands to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
#: How the files of `FORMATS` begin in base64, which is how Ollama, Anthropic and Gemini send them.
BASE64 = re.compile(r"(iVBORw0K|/9j/|UklGR|R0lGOD|Qk)[A-Za-z0-9+/=\s]{32,}")
#: Where an object has its image, in transformers, OpenAI, Anthropic, Gemini and datasets.
SOURCE_KEYS = ("image", "image_url", "url", "bytes", "path", "base64", "source", "inlinedata", "inline_data", "data")
LONGEST_NAME = 80


class BadImage(UserError):
    """An image that is missing, broken or too large."""


class Image:
    """One that could not be read has a `fault`, which is raised only if a model is to see it."""

    def __init__(self, data: bytes = b"", path: str | None = None, fault: str | None = None) -> None:
        self.data = data
        #: As it was written, if it came from a file.
        self.path = path
        self.fault = fault

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """When upright. All of it is decoded for this, so that a broken one is found before the engine has it."""
        return self.decode().size

    def __repr__(self) -> str:
        """Hashes of rows and questions are taken from this."""
        return f"Image({(self.path, self.fault) if self.fault else self.digest})"

    def error(self, fault: str) -> BadImage:
        return BadImage(f"The image {self.path[-LONGEST_NAME:]!a} {fault}." if self.path else f"An image {fault}.")

    def open(self) -> "PIL.Image.Image":
        """It reads only the header, so it is quick whatever size that claims."""
        try:
            import PIL.Image
        except ImportError:
            raise UserError("Images need Pillow. Install draftsmith with its extra `images`.") from None
        if self.fault:
            raise self.error(self.fault)
        try:
            picture = PIL.Image.open(io.BytesIO(self.data), formats=FORMATS)
            # A camera's JPEG may hold a second picture, such as a preview.
            is_animated = picture.format != "MPO" and getattr(picture, "is_animated", False)
        except PIL.Image.DecompressionBombError:
            raise self.error(TOO_MANY_PIXELS) from None
        except Exception:  # Each format's reader raises its own kinds.
            raise self.error(f"is broken, or of an unknown format. Use one of {', '.join(FORMATS)}") from None
        if picture.width * picture.height > MOST_PIXELS:
            raise self.error(TOO_MANY_PIXELS)
        if is_animated:
            raise self.error("is animated, and draftsmith reads no video. Give one frame")
        return picture

    def decode(self) -> "PIL.Image.Image":
        """Upright, and in RGB on white, as in vLLM."""
        picture = self.open()
        import PIL.ImageOps

        try:
            upright = _as_rgba(PIL.ImageOps.exif_transpose(picture))
            return PIL.Image.alpha_composite(PIL.Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
        except Exception as error:
            raise self.error(f"is broken ({first_line(error)}). Replace it") from None


def _as_rgba(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    if picture.mode.startswith("I;16"):  # Pillow would clip 16-bit grey, and so make nearly all of it white.
        picture = picture.convert("I").point(lambda level: level / 257 + 0.5)
    return picture.convert("RGBA")


def source_in(part: Any) -> Any:
    """What stands for the image in a part of a message: a URL, a path, bytes or a picture. None if nothing does."""
    while isinstance(part, dict):
        fields = {str(key).lower(): value for key, value in part.items()}
        part = next((fields[key] for key in SOURCE_KEYS if fields.get(key) is not None), None)
    return part


def is_picture(value: object) -> bool:
    """Whether it is an image of Pillow's."""
    return hasattr(value, "getexif")


def read_image(part: Any, folder: Path | None) -> Image:
    """A path counts from `folder`. With none, no file is opened."""
    source = source_in(part)
    if isinstance(source, Image):
        return source
    is_encoded = isinstance(source, str) and bool(DATA_URL.match(source) or BASE64.fullmatch(source))
    path = str(source) if isinstance(source, str | Path) and not is_encoded else None
    try:
        if is_picture(source):
            if source.width * source.height > MOST_PIXELS:
                raise BadImage(TOO_MANY_PIXELS)
            file = io.BytesIO()
            _as_rgba(source).save(file, "PNG", compress_level=1, exif=source.getexif())
            return Image(file.getvalue())
        if is_encoded:
            source = base64.b64decode(source.rpartition(",")[2])
        elif path is not None:
            source = _read_file(path, folder)
        if not isinstance(source, bytes):
            raise BadImage("is missing. Give it as a data: URL, a path, bytes or a PIL image")
        if len(source) > MOST_BYTES:
            raise BadImage(f"has over {MOST_BYTES // 2**20} MiB. Scale it down")
    except BadImage as error:
        return Image(path=path, fault=str(error))
    except Exception as error:  # Pillow reads a picture only now, and its file may be cut off or closed.
        return Image(path=path, fault=f"cannot be read ({first_line(error)}). Replace it")
    return Image(source, path)


def _read_file(path: str, folder: Path | None) -> bytes:
    if folder is None:
        raise BadImage("is not a data: URL in base64, and nothing is fetched or opened for it. Give it as one")
    if URL.match(path):
        raise BadImage("is a URL, and draftsmith fetches nothing. Download it, and give its path")
    file = Path(path).expanduser() if path.startswith("~/") else folder / path
    if not file.is_file():  # Reading a pipe or a device might never end.
        raise BadImage(f"is no file in {folder.absolute()}. Correct its path")
    with file.open("rb") as handle:
        return handle.read(MOST_BYTES + 1)
