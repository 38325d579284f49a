"""A request's images, and where their cells are among its tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from tokenloom.protocol.engine.images import AttachedImage, is_last_cell
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.worker.backend import EncodedChunk, ImageRows


class _Chunk(NamedTuple):
    start: int
    end: int
    image: int
    number: int  # among the image's chunks


class PromptImages:
    """The images of one prompt. It holds on to the encoding of the one that it has reached."""

    def __init__(self, tokens: list[int], images: Sequence[AttachedImage]) -> None:
        """Raises `InvalidRequest` unless the prompt has just the chunks that the images claim."""
        self.attached = images
        spans, start = [], 0
        for index, token in enumerate(tokens):
            if token >= 0 and start != index:
                raise _mismatch()
            if token >= 0 or is_last_cell(token):
                spans += [(start, index + 1)] * (token < 0)
                start = index + 1
        if len(spans) != sum(image.chunks for image in images) or tokens[-1] < 0:
            raise _mismatch()
        owners = ((n, chunk) for n, image in enumerate(images) for chunk in range(image.chunks))
        self._chunks = [_Chunk(*span, *owner) for span, owner in zip(spans, owners, strict=True)]
        self._held: tuple[int, list[EncodedChunk]] = -1, []

    @property
    def edges(self) -> list[int]:
        """Where each chunk begins and ends, in order."""
        return sorted({edge for chunk in self._chunks for edge in chunk[:2]})

    def number_at(self, index: int) -> int:
        """Returns the number of the image that the token at `index` is a cell of."""
        return self._chunk_at(index).image

    def is_encoded_at(self, index: int) -> bool:
        """Says whether it holds the encoding of the image at `index`."""
        return self.number_at(index) == self._held[0]

    def hold(self, number: int, encoded: list[EncodedChunk]) -> None:
        """Takes an image's encoding. Raises `InvalidRequest` if the prompt has other cells."""
        sizes = [chunk.end - chunk.start for chunk in self._chunks if chunk.image == number]
        if sizes != [len(chunk.embeddings) for chunk in encoded]:
            raise _mismatch()
        self._held = number, encoded

    def rows_at(self, index: int) -> ImageRows:
        """Returns the embeddings from the cell at `index` on, whose image it must hold."""
        chunk = self._chunk_at(index)
        return ImageRows(self._held[1][chunk.number], index - chunk.start)

    def _chunk_at(self, index: int) -> _Chunk:
        return self._chunks[bisect_right(self._chunks, index, key=lambda chunk: chunk.start) - 1]


def _mismatch() -> InvalidRequest:
    return InvalidRequest("an image does not fit its cells in the prompt; save it again")
