"""Pieces as checksummed chunks and back again, and the speed at which a link brings those."""

import hashlib
import math
import statistics
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.errors import MalformedFrame
from tokenloom.protocol.peer_wire import Chunk, Close, Done, PieceHead, ToFetcher, ToSource, Want
from tokenloom.runtime.prefix_tree import TOKEN_BYTES
from tokenloom.worker.cache.pieces import Piece

CHUNK_BYTES = 256 << 10

_LEAST_TIMED, _MOST_TIMED = 3, 15  # chunks, of whose speeds the median is the link's
_IDLE_SECONDS = 5.0  # after which the link is timed afresh
_NEWS_SECONDS = 0.02

_decode = Decoder[ToFetcher](ToFetcher)


class Arriving(NamedTuple):
    """Says how much of a piece is yet to come, and how fast the link is, or 0 if not known."""

    number: int
    head: PieceHead
    bytes_left: int
    bytes_per_second: float


class Arrived(NamedTuple):
    """A piece whose bytes are those that its source sent."""

    number: int
    digest: bytes
    piece: Piece


News = Arriving | Arrived | Done


def digest_of(fingerprint: str, namespace: bytes, key: bytes, piece: Piece) -> bytes:
    """Returns a digest of all that a piece's state depends on."""
    parts = fingerprint, namespace, key[: piece.end * TOKEN_BYTES], piece.rest
    return hashlib.blake2b(encode(parts), digest_size=16).digest()


def split(number: int, digest: bytes, piece: Piece) -> Iterator[bytes]:
    """Yields a piece's messages. Each is made only when it is asked for."""
    parts = memoryview(piece.state), memoryview(piece.checkpoint or b"")
    head = encode(PieceHead(number, *piece[:3], digest, piece.size, len(parts[1])))
    yield head
    checksum = zlib.crc32(head)
    for part in parts:
        for start in range(0, len(part), CHUNK_BYTES):
            data = part[start : start + CHUNK_BYTES]
            yield encode(Chunk(number, checksum := zlib.crc32(data, checksum), data))


@dataclass(slots=True)
class _Partial:
    head: PieceHead
    checksum: int
    buffer: memoryview
    filled: int = 0
    told_at: float = -math.inf

    def piece(self) -> Piece:
        head, cut = self.head, self.head.size - self.head.checkpoint_size
        # A checkpoint may outlive the rest in a store, which must then be freed.
        checkpoint = bytes(self.buffer[cut:]) or None
        return Piece(head.start, head.end, head.rest, self.buffer[:cut], checkpoint)


class Assembler:
    """Reads what one source sends, for the fetches that are open."""

    def __init__(self) -> None:
        self._open: dict[int, _Partial | None] = {}  # with the piece that is on its way
        self._speeds = deque[float](maxlen=_MOST_TIMED)
        self._last_at = -math.inf

    def note_sent(self, message: ToSource) -> None:
        """Expects a fetch's pieces from its `Want` on, and drops them from its `Close` on."""
        if isinstance(message, Want):
            self._open[message.number] = None
        elif isinstance(message, Close):
            self._open.pop(message.number, None)

    def read(self, payload: bytes, now: float) -> list[News]:
        """Takes a message, and returns any news. Raises `MalformedFrame` if it is damaged."""
        message = _decode(payload)
        gap, self._last_at = now - self._last_at, now
        if gap > _IDLE_SECONDS:
            self._speeds.clear()
        if message.number not in self._open:
            return []
        match message, self._open[message.number]:
            case Done() as done, None:
                return [done]
            case PieceHead() as head, None if head.checkpoint_size < head.size:
                partial = _Partial(head, zlib.crc32(payload), np.empty(head.size, np.uint8).data)
                self._open[head.number] = partial
            case Chunk() as chunk, _Partial() as partial:
                self._append(partial, chunk, gap)
            case _:
                raise MalformedFrame("a message of a piece is missing")
        return list(self._news_of(partial, now))

    def _append(self, partial: _Partial, chunk: Chunk, gap: float) -> None:
        end = partial.filled + len(chunk.data)
        partial.checksum = zlib.crc32(chunk.data, partial.checksum)
        if end > partial.head.size or partial.checksum != chunk.checksum:
            raise MalformedFrame("a chunk's checksum is wrong")
        partial.buffer[partial.filled : end], partial.filled = chunk.data, end
        if 2 * len(chunk.data) >= CHUNK_BYTES:  # which was ready, and so waited only for the link
            self._speeds.append(len(chunk.data) / max(gap, 1e-6))

    def _news_of(self, partial: _Partial, now: float) -> Iterator[News]:
        head, left = partial.head, partial.head.size - partial.filled
        if not left or now - partial.told_at >= _NEWS_SECONDS:
            partial.told_at = now
            speed = statistics.median(self._speeds) if len(self._speeds) >= _LEAST_TIMED else 0.0
            yield Arriving(head.number, head, left, speed)
        if not left:
            self._open[head.number] = None
            yield Arrived(head.number, head.digest, partial.piece())
