"""What an HTTP request must pass before it reaches the cluster."""

import asyncio
import hashlib
import hmac
from collections.abc import Collection
from typing import Any

from starlette.requests import Request

from tokenloom.frontend.api.bodies import memory_of_images, memory_when_parsed, parse_json
from tokenloom.frontend.api.caller import new_request_id
from tokenloom.frontend.api.errors import ApiError
from tokenloom.frontend.http.room import Claim
from tokenloom.protocol import limits, request_ids


class AccessCheck:
    """Decides who may use the API, by key and by the web site that a request comes from."""

    def __init__(self, api_keys: Collection[str], origins: Collection[str]) -> None:
        self._keys = [key.encode() for key in api_keys]
        self._origins = origins

    def check(self, request: Request) -> str:
        """Returns the request's tenant, which is empty without API keys. Raises `ApiError`."""
        headers = request.headers
        # A page of any site can make its visitor's browser post to a server on loopback.
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_allowed = "*" in self._origins or headers.get("origin") in self._origins
        if is_foreign and request.method in ("POST", "DELETE") and not is_allowed:
            raise ApiError(403, "origin_not_allowed", "this site needs the server's --allow-origin")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        sent = given.encode("latin-1")
        matches = [hmac.compare_digest(sent, key) for key in self._keys]
        if matches and not any(matches):
            raise ApiError(
                401,
                "invalid_api_key",
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
            )
        # The same on every frontend, and the key itself stays out of the cluster.
        return f"key-{hashlib.sha256(sent).hexdigest()[:16]}" if matches else ""


def request_id_for(request: Request) -> str:
    """Returns the caller's own id if it is fit for a header and a log, or else a new one."""
    given = request.headers.get("x-request-id", "")
    return given if request_ids.is_valid(given) else new_request_id()


async def read_json(request: Request, claim: Claim, is_chat: bool) -> Any:
    """Reads and parses a request's body, within the limits of size, time and memory."""
    declared, body = request.headers.get("content-length", ""), bytearray()
    limit = limits.MAX_HTTP_CHAT_BYTES if is_chat else limits.MAX_HTTP_BODY_BYTES
    _check_size(int(declared) if declared.isascii() and declared.isdigit() else 0, limit)
    try:
        async with asyncio.timeout(limits.HTTP_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                _check_size(len(body), limit)
                claim.grow(len(piece))
    except TimeoutError:
        reason = f"the body did not arrive in {limits.HTTP_BODY_SECONDS:g} seconds"
        raise ApiError(408, "request_timeout", reason) from None
    if b"image" not in body:
        _check_size(len(body), limits.MAX_HTTP_BODY_BYTES)
    size = memory_when_parsed(body)
    if size - memory_of_images(body) > limits.MAX_HTTP_PARSED_BYTES:
        raise ApiError(
            413,
            "request_too_large",
            f"the body's values would take {size:,} bytes of memory, and the limit is "
            f"{limits.MAX_HTTP_PARSED_BYTES:,}; send fewer at a time",
        )
    claim.grow(size - len(body))
    await claim.room.wait_for_turn(claim.tenant, size)
    return parse_json(bytes(body).removeprefix(b"\xef\xbb\xbf"))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        reason = f"the body is over the limit of {limit:,} bytes; shorten it"
        raise ApiError(413, "request_too_large", reason)
