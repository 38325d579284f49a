"""Ours, between our router and a worker with a projector: where images lie in a prompt.

An image is one chunk of KV cells or several, with the model's own tokens around them. In a prompt,
each of those cells is a negative id that is drawn from the image's digest. So caches and placement
match images as they match text, and two images of one size have different ids.
"""

import hashlib
from typing import Annotated

from msgspec import Meta, Struct

FEATURE_PREFIX = "projector "  # before its digest, among a worker's features

# The top two bits of a cell's id: both are set, unless the cell is the last of its chunk.
INNER_CELL_BITS, _LAST_CELL_BITS = 0xC0, 0x80
_AS_INNER = bytes(byte | INNER_CELL_BITS for byte in range(256))

_Side = Annotated[int, Meta(ge=1, lt=2**31)]


class MeasureImage(Struct, array_like=True, frozen=True):
    """Asks a worker for the `ImageLayout` of any image of this size."""

    width: _Side
    height: _Side


class ImageLayout(Struct, array_like=True, tag=True):
    """What stands for an image in a prompt: token ids, and -N for each chunk of N cells."""

    engine_index: int
    size: MeasureImage
    pieces: list[Annotated[int, Meta(gt=-(2**20), lt=2**31)]]  # empty if the size cannot be taken


class AttachedImage(Struct, array_like=True, frozen=True):
    """An image's file, beside a request whose prompt has `chunks` chunks of cells for it."""

    digest: bytes
    chunks: Annotated[int, Meta(ge=1)]
    file: bytes


def cell_ids(digest: bytes, chunk: int, count: int) -> bytes:
    """Returns the packed ids of the `count` cells in one of an image's chunks."""
    ids = bytearray(hashlib.shake_128(b"%b%d" % (digest, chunk)).digest(4 * count))
    ids[3::4] = ids[3::4].translate(_AS_INNER)
    ids[-1] ^= INNER_CELL_BITS ^ _LAST_CELL_BITS
    return bytes(ids)


def is_last_cell(token: int) -> bool:
    """Says whether an id is that of the last cell in a chunk."""
    return token >> 24 & INNER_CELL_BITS == _LAST_CELL_BITS
