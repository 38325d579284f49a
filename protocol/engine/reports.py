"""Ours, from a worker to our router: that it is alive, what it has cached, how fast it is."""

import hashlib
from typing import Any

from msgspec import Struct

# Our keys in `custom_params`. With the second, `input_ids` goes on into an answer under way.
SALT_PARAMETER = "cache_salt"
PROMPT_LENGTH_PARAMETER = "prompt_length"
NAMESPACE_BYTES = 16


class Stored(Struct, array_like=True):
    """KV state for the tokens of `key` from `start` on. `key` is little-endian int32."""

    entry: int
    namespace: bytes
    key: bytes
    start: int


class Speed(Struct, array_like=True):
    """In seconds. The defaults are for an engine that does not say."""

    step: float = 0.01  # for a pass over the weights
    row: float = 0.001  # for each running request in it
    prefill_row: float = 0.001


class Totals(Struct):
    """Since the worker started."""

    prefilled_tokens: int = 0
    cached_tokens: dict[str, int] = {}  # by the tier that had them
    preemptions: int = 0
    spec_verify_ct: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class WorkerReport(Struct, array_like=True, tag=True):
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


def cache_namespace(custom_params: dict[str, Any] | None) -> bytes:
    """Only this digest is stored or reported, because the salt itself may be a secret."""
    salt = (custom_params or {}).get(SALT_PARAMETER)
    if salt is None:
        return bytes(NAMESPACE_BYTES)
    return hashlib.blake2b(salt.encode(), digest_size=NAMESPACE_BYTES).digest()
