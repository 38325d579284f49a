"""Reading a user's image: its size from its header, and its pixels as a person would see them."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, UnidentifiedImageError

from tokenloom.protocol.errors import InvalidRequest, one_line
from tokenloom.protocol.images import IMAGE_FORMATS, check_image_size

# By the EXIF orientation. The last four swap the width and the height.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5

Image.MAX_IMAGE_PIXELS = None  # our own limit is lower, and its error names the size
warnings.filterwarnings("ignore", module="PIL")  # of odd metadata, which changes no pixel


def shown_size(file: bytes, number: int) -> tuple[int, int]:
    """Returns an image's width and height, without decoding it. Raises `InvalidRequest`."""
    with _opened(file, number) as (image, orientation):
        return image.size[::-1] if orientation >= _FIRST_SIDEWAYS else image.size


def decode(file: bytes, number: int) -> Image.Image:
    """Returns an image in RGB, upright and on white. Raises `InvalidRequest`."""
    with _opened(file, number) as (image, orientation):
        if image.mode.startswith("I"):  # converting would clip its 16 bits, and not scale them
            image = image.point(lambda value: value / 257)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB")
        return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


@contextmanager
def _opened(file: bytes, number: int) -> Iterator[tuple[Image.Image, int]]:
    """Yields an image that is within the limits, and its EXIF orientation."""
    try:
        with Image.open(io.BytesIO(file), formats=IMAGE_FORMATS) as image:
            check_image_size(*image.size, number)
            # A PNG's own method would decode it, in case the EXIF data follows the pixels.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            yield image, orientation if orientation in _TURNS else 1
    except InvalidRequest:
        raise
    except UnidentifiedImageError:
        raise InvalidRequest(
            f"image {number} is damaged, or is none of {', '.join(IMAGE_FORMATS)}; save it as one "
            "of those"
        ) from None
    except Exception as error:  # Pillow has no common base for what a damaged file raises
        raise InvalidRequest(
            f"image {number} is damaged ({one_line(str(error))}); send the whole file"
        ) from None
