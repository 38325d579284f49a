import io
import random

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.tiny_projectors import picture, saved
from tokenloom.models.image_files import decode, shown_size
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.images import IMAGE_FORMATS


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_as_its_exif_says(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(picture(0), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert decode(file, 0).tobytes() == expected.tobytes()
    assert shown_size(file, 0) == expected.size == ((24, 40) if 5 <= orientation <= 8 else (40, 24))


def test_every_mode_gives_the_colour_that_a_viewer_shows():
    palette = Image.new("P", (2, 2))
    palette.putpalette([9, 9, 9])
    for file, colour in [
        (saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "WEBP", lossless=True), (255, 204, 204)),
        (saved(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
        (saved(palette, transparency=0), (255, 255, 255)),
        (saved(palette, "GIF"), (9, 9, 9)),
        (saved(Image.new("I;16", (2, 2), 100 * 257)), (100, 100, 100)),
        (saved(Image.new("1", (2, 2), 1), "BMP"), (255, 255, 255)),
        (saved(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    ]:
        np.testing.assert_allclose(decode(file, 0).getpixel((1, 1)), colour, atol=1)


def test_the_limits_are_checked_from_the_header_alone():
    header = saved(Image.new("1", (8193, 8192)))[:50]
    with pytest.raises(InvalidRequest, match="image 3 has 8193 by 8192 pixels"):
        shown_size(header, 3)
    assert shown_size(saved(Image.new("1", (8192, 8192)))[:50], 0) == (8192, 8192)
    with pytest.raises(InvalidRequest, match="is none of JPEG"):
        shown_size(saved(picture(0), "TIFF"), 0)


@pytest.mark.parametrize("kind", IMAGE_FORMATS)
def test_a_damaged_file_is_refused_or_has_the_size_that_its_header_gave(kind):
    rng, whole, refused = random.Random(0), saved(picture(0), kind), 0
    for _ in range(60):
        file = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        file[rng.randrange(len(file))] = rng.randrange(256)
        try:
            assert decode(bytes(file), 0).size == shown_size(bytes(file), 0)
        except InvalidRequest:
            refused += 1
    assert refused
