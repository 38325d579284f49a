"""Sending one reply, as JSON or as server-sent events, for as long as somebody is listening."""

import asyncio
import math
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.frontend.openai.bodies import Json
from tokenloom.frontend.openai.errors import describe_error
from tokenloom.protocol.errors import Overloaded, TokenloomError

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]

_encode = msgspec.json.encode


def json_response(content: object, status: int = 200) -> Response:
    """Makes a response with `content` as its JSON."""
    return Response(_encode(content), status, media_type="application/json")


def error_response(error: TokenloomError) -> Response:
    """Makes the response for an error, with the headers that its status calls for."""
    status, body = describe_error(error)
    response = json_response(body, status)
    if isinstance(error, Overloaded):
        response.headers["retry-after"] = str(math.ceil(error.retry_after))
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


class Reply:
    """The reply to one HTTP request, whole or streamed, and the status that it came to."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, request_id: str) -> None:
        self.status = 200
        self._scope, self._receive, self._send = scope, receive, send
        self._id_header = (b"x-request-id", request_id.encode())
        self._is_streaming = self._is_complete = False

    async def send(self, response: Response) -> None:
        """Sends a whole response, with the request's id."""
        self.status, self._is_complete = response.status_code, True
        response.raw_headers.append(self._id_header)
        await response(self._scope, self._receive, self._send)

    async def stream(self, events: AsyncGenerator[Json, None]) -> None:
        """Sends events as they come.

        The head waits for the first, so that a refusal still gets its own status.
        """
        async with aclosing(events):
            async for event in events:
                if not self._is_streaming:
                    self._is_streaming, headers = True, [*_EVENT_HEADERS, self._id_header]
                    await self._send(
                        {"type": "http.response.start", "status": 200, "headers": headers}
                    )
                await self._send_event(_encode(event), is_last=False)
        await self._send_event(b"[DONE]", is_last=True)

    async def fail(self, error: TokenloomError) -> None:
        """Sends an error: as the response, or as the last event of a stream that has begun."""
        if self._is_streaming:
            self.status, body = describe_error(error)
            await self._send_event(_encode(body), is_last=True)
        else:
            await self.send(error_response(error))

    async def unless_abandoned(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs the work, but cancels it and raises `ClientDisconnect` if the client leaves."""
        working, leaving = asyncio.create_task(work), asyncio.create_task(self._disconnection())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not (working.done() or self._is_complete):
                raise ClientDisconnect
            await working
        finally:
            working.cancel()
            leaving.cancel()

    async def _disconnection(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _send_event(self, data: bytes, is_last: bool) -> None:
        self._is_complete, body = is_last, b"data: %b\n\n" % data
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
