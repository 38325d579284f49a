"""Sending one reply, as JSON or as server-sent events, for as long as somebody is listening."""

import asyncio
import math
from collections.abc import Coroutine
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.errors import ErrorFormat
from tokenloom.frontend.api.request import ApiRequest
from tokenloom.frontend.openai.errors import describe_error as openai_error
from tokenloom.protocol import limits
from tokenloom.protocol.errors import Overloaded, TokenloomError

IGNORED_HEADER = "x-ignored-fields"
ID_HEADERS = ("x-request-id", "request-id")  # Anthropic's clients read the latter
RATE_LIMIT_HEADERS = tuple(
    f"x-ratelimit-{what}-{unit}"
    for what in ("limit", "remaining", "reset")
    for unit in ("requests", "tokens")
)

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]
_KEEP_ALIVE = b": keep-alive\n\n"


def json_response(content: object, status: int = 200) -> Response:
    """Makes a response with `content` as its JSON."""
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: TokenloomError, describe: ErrorFormat = openai_error) -> Response:
    """Makes the response for an error, with the headers that its status calls for."""
    status, body = describe(error)
    response = json_response(body, status)
    if isinstance(error, Overloaded):
        response.headers["retry-after"] = str(math.ceil(error.retry_after))
        for unit, limit, remaining, seconds in error.allowances:
            response.headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            response.headers[f"x-ratelimit-remaining-{unit}"] = str(remaining)
            response.headers[f"x-ratelimit-reset-{unit}"] = _duration(seconds)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


def _duration(seconds: float) -> str:
    """Formats a time as OpenAI's headers do, such as 20s or 6m0s."""
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"


class Reply:
    """The reply to one HTTP request, whole or streamed, and the status that it came to."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, caller: Caller, describe: ErrorFormat
    ) -> None:
        self.status = 200
        self._scope, self._receive, self._send = scope, receive, send
        self._caller, self._describe = caller, describe
        self._streamed: ApiRequest | None = None
        self._has_sent_head = self._has_sent_lately = self._is_complete = False

    async def send(self, response: Response) -> None:
        """Sends a whole response."""
        self.status, self._is_complete = response.status_code, True
        response.raw_headers += self._headers()
        await response(self._scope, self._receive, self._send)

    async def stream(self, request: ApiRequest) -> None:
        """Sends a request's events as they come.

        The head waits for the first, or for a keep-alive, so that a refusal gets its own status.
        """
        self._streamed = request
        async with aclosing(request.events()) as events:
            async for frames in events:
                self._has_sent_lately = True
                await self._send_frames(frames)
        await self._send_frames(b"", is_last=True)

    async def fail(self, error: TokenloomError) -> None:
        """Sends an error: as the response, or as the last event of a stream that has begun."""
        if self._streamed and self._has_sent_head:
            self.status, body = self._describe(error)
            await self._send_frames(self._streamed.failure(body), is_last=True)
        else:
            await self.send(error_response(error, self._describe))

    async def unless_abandoned(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs the work, but cancels it and raises `ClientDisconnect` if the client leaves.

        A stream that is silent meanwhile gets comments, so that no proxy drops it.
        """
        working, leaving = asyncio.create_task(work), asyncio.create_task(self._disconnection())
        try:
            while not (working.done() or leaving.done()):
                self._has_sent_lately = False
                done, _ = await asyncio.wait(
                    [working, leaving],
                    timeout=limits.KEEP_ALIVE_SECONDS,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if self._streamed and not (done or self._has_sent_lately or self._is_complete):
                    await self._send_frames(_KEEP_ALIVE)
            if not (working.done() or self._is_complete):
                raise ClientDisconnect
            await working
        finally:
            working.cancel()
            leaving.cancel()

    async def _disconnection(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    def _headers(self) -> list[tuple[bytes, bytes]]:
        headers = dict.fromkeys(ID_HEADERS, self._caller.request_id)
        if self._caller.ignored:
            headers[IGNORED_HEADER] = ", ".join(self._caller.ignored)
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    async def _send_frames(self, frames: bytes, is_last: bool = False) -> None:
        self._is_complete = is_last
        if not self._has_sent_head:
            self._has_sent_head, headers = True, _EVENT_HEADERS + self._headers()
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": frames, "more_body": not is_last})
