"""Ours, from a worker to our router: that it is alive, what it has cached, how fast it is."""

import hashlib

from msgspec import Struct

from tokenloom.protocol.options import GenerationOptions

NAMESPACE_BYTES = 16


class Stored(Struct, array_like=True):
    """Reports KV state for the tokens of `key` from `start` on. `key` is little-endian int32."""

    entry: int
    namespace: bytes
    key: bytes
    start: int


class Speed(Struct, array_like=True):
    """What a worker's steps cost, in seconds. The defaults are for an engine that does not say."""

    step: float = 0.01  # for a pass over the weights
    row: float = 0.001  # for each running request in it
    prefill_row: float = 0.001
    fetch_row: float = 0.0  # for a token from a peer, once it has measured that


class Totals(Struct):
    """A worker's counters, since it started."""

    prefilled_tokens: int = 0
    cached_tokens: dict[str, int] = {}  # by the tier that had them
    preemptions: int = 0
    spec_verify_ct: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    encoded_images: int = 0
    fetches: dict[str, int] = {}  # from peers, by how they ended
    fetched_bytes: int = 0
    supplied_bytes: int = 0  # to peers


class Prefilled(Struct, array_like=True):
    """How much of a request's prompt was cached, and how much is done, with the cached part."""

    rid: str
    cached: int
    processed: int


class WorkerReport(Struct, array_like=True, tag=True):
    """The changes in a worker's cache, with its speed, its counters and its room."""

    engine_index: int
    stored: list[Stored]
    evicted: list[int]
    speed: Speed
    totals: Totals
    out_of_kv: bool = False  # requests are waiting there for KV cells
    slots: int = 0  # this router's share, if it serves several
    busy_seconds: float = 0.0  # its next step may take this long
    is_leaving: bool = False
    liveness_checks: list[str] = []  # the ids in the liveness checks since its last report
    is_slow: bool = False  # its steps take many times what they did
    progress: list[Prefilled] = []  # of the requests that asked for it, if they have got further
    handed_over: list[str] = []  # requests that it has given back, after a frame with their tokens
    warmed: list[int] = []  # the numbers of the warm-ups that it has finished


def cache_namespace(options: GenerationOptions) -> bytes:
    """Returns a digest of all but the tokens that decides whether two requests may share KV state.

    Only this digest is stored or reported, because a salt may be a secret. Disk files hold it, so
    it must stay the same for the same options. Their adapters must be named by digest.
    """
    namespace = bytes(NAMESPACE_BYTES)
    if options.cache_salt is not None:
        namespace = _digest(options.cache_salt)
    return _digest(repr(sorted(options.lora.items())), namespace) if options.lora else namespace


def _digest(text: str, key: bytes = b"") -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=NAMESPACE_BYTES, key=key).digest()
