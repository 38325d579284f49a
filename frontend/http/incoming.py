"""What an HTTP request must pass before it reaches the cluster."""

import asyncio
import hmac
from collections.abc import Collection
from typing import Any

from starlette.requests import Request

from tokenloom.frontend.openai.bodies import parse_json
from tokenloom.frontend.openai.errors import ApiError
from tokenloom.frontend.openai.exchange import new_request_id
from tokenloom.protocol import limits, request_ids


class AccessCheck:
    def __init__(self, api_keys: Collection[str], origins: Collection[str]) -> None:
        self._keys = [key.encode() for key in api_keys]
        self._origins = origins

    def check(self, request: Request) -> None:
        headers = request.headers
        # A page of any site can make its visitor's browser post to a server on loopback.
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_allowed = "*" in self._origins or headers.get("origin") in self._origins
        if is_foreign and request.method == "POST" and not is_allowed:
            raise ApiError(403, "origin_not_allowed", "this site needs the server's --allow-origin")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        matches = [hmac.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        if matches and not any(matches):
            raise ApiError(
                401,
                "invalid_api_key",
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY`",
            )


def request_id_for(request: Request) -> str:
    """The caller's own, if it is fit for a header and a log."""
    given = request.headers.get("x-request-id", "")
    return given if request_ids.is_valid(given) else new_request_id()


async def read_json(request: Request) -> Any:
    declared, body = request.headers.get("content-length", ""), bytearray()
    _check_size(int(declared) if declared.isascii() and declared.isdigit() else 0)
    try:
        async with asyncio.timeout(limits.HTTP_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                _check_size(len(body))
    except TimeoutError:
        reason = f"the body did not arrive in {limits.HTTP_BODY_SECONDS:g} seconds"
        raise ApiError(408, "request_timeout", reason) from None
    return parse_json(bytes(body).removeprefix(b"\xef\xbb\xbf"))


def _check_size(size: int) -> None:
    if size > limits.MAX_HTTP_BODY_BYTES:
        reason = f"the body is over the limit of {limits.MAX_HTTP_BODY_BYTES:,} bytes; shorten it"
        raise ApiError(413, "request_too_large", reason)
