"""Ours, from our router to a worker: where KV state can be fetched, and who is to decode.

They go only to a worker that has a `kv_address`. The state itself goes by `peer_wire.py`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Role = Literal["both", "prefill", "decode"]

LEAST_FETCHED = 8  # tokens

_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class Source(Struct, array_like=True, frozen=True):
    """A peer that has the first `tokens` tokens of a request, or is computing them."""

    address: str
    tokens: _Count
    is_computing: bool = False
    wait_seconds: Annotated[float, Meta(ge=0, le=1e9)] = 0.0  # until it should be able to answer


class TransferPlan(Struct, array_like=True, frozen=True):
    """What a worker is to do about one request's KV state."""

    source: Source | None = None
    hands_over: bool = False  # the request, after its next token
    cached_tokens: _Count | None = None  # to report, since an earlier worker read the prompt


class Prefix(Struct, array_like=True):
    """Packed tokens whose state the peer at `address` has."""

    address: str
    namespace: bytes
    key: bytes


class WarmUp(Struct, array_like=True):
    """Prefixes to fetch into the host tier, the most used first. A report then repeats `number`."""

    number: int
    prefixes: list[Prefix]
