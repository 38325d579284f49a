"""The messages by which one worker fetches KV state from another.

The fetcher sends a `Want`, a `Took` for each piece that it has loaded, and at the end a `Close`.
The source answers with pieces, each a `PieceHead` and its `Chunk`s, and then with `Done`.
"""

from typing import Annotated

from msgspec import Meta, Struct

from tokenloom.protocol import limits

_Position = Annotated[int, Meta(ge=0, lt=2**31)]
_Size = Annotated[int, Meta(ge=0, le=limits.MAX_PIECE_BYTES)]


class _Message(Struct, array_like=True, tag=True):
    number: int  # of the fetch, among those of its fetcher


class Want(_Message):
    """Asks for the state of the packed tokens in `key`, from the position `start` on."""

    fingerprint: str
    namespace: bytes
    key: bytes
    start: _Position
    piece_bytes: _Size  # that the fetcher would like to load at a time
    seconds: Annotated[float, Meta(ge=0, le=1e9)]  # without a word from it, after which it is gone
    may_wait: bool = False  # for tokens that the source is still computing
    is_probe: bool = False  # of an untimed link, so that one piece comes until that has been loaded


class Took(_Message):
    """Says that the oldest piece has been loaded, which makes room for another."""


class Close(_Message):
    """Ends a fetch, however far it has got."""


class PieceHead(_Message):
    """Announces the state of the tokens from `start` to `end`, and of the tokens in `rest`."""

    start: _Position
    end: _Position
    rest: bytes  # packed tokens beyond `end`, which the state has though they are not wanted
    digest: bytes  # of the fingerprint, the namespace and all the tokens
    size: _Size  # of the state and the checkpoint together
    checkpoint_size: _Size  # of the partial state at `end`, which comes last


class Chunk(_Message):
    """A piece's next bytes, with the CRC-32 of its head and of all its bytes so far."""

    checksum: int
    data: memoryview


class Done(_Message):
    """Says that no more pieces follow. Unless they gave all that was wanted, it says why."""

    reason: str = ""


ToSource = Want | Took | Close
ToFetcher = PieceHead | Chunk | Done
