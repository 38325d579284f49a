"""Ours, between our router and a worker whose model embeds or reranks."""

from typing import Annotated

from msgspec import Meta, Struct

from tokenloom.protocol import limits
from tokenloom.protocol.options import EmbeddingOptions

_Label = Annotated[str, Meta(max_length=limits.MAX_RID_LENGTH)]


class EmbedRequest(Struct, array_like=True):
    """Asks for a vector for each of several inputs. A failure comes as a frame's `abort` row."""

    rid: _Label
    tokens: bytes  # of all the inputs, as little-endian int32
    lengths: Annotated[
        list[Annotated[int, Meta(ge=1)]], Meta(min_length=1, max_length=limits.MAX_INPUTS)
    ]
    options: EmbeddingOptions
    tenant: tuple[_Label, _Label]


class PooledBatch(Struct, array_like=True, tag=True):
    """The requests that a step has finished, each with all its vectors as little-endian float32.

    A reranker's vector is its one score.
    """

    engine_index: int
    rows: list[tuple[str, bytes]]
