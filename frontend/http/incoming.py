"""Reading an HTTP request's id and its body, within their limits."""

import asyncio
from typing import Any

from starlette.requests import Request

from tokenloom.frontend.api.bodies import memory_of_images, memory_when_parsed, parse_json
from tokenloom.frontend.api.caller import new_request_id
from tokenloom.frontend.api.errors import ApiError
from tokenloom.frontend.http.room import Claim
from tokenloom.protocol import limits, request_ids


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
