"""What every route does around its handler: access, errors, and the record of it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import Counter
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom import TokenloomError
from tokenloom.frontend.http import tracing
from tokenloom.frontend.http.incoming import AccessCheck, read_json, request_id_for
from tokenloom.frontend.http.outgoing import Reply, json_response
from tokenloom.frontend.http.room import Claim, Room
from tokenloom.frontend.openai.api_request import ApiRequest, Caller
from tokenloom.frontend.openai.errors import ApiError
from tokenloom.protocol.errors import ABANDONED_STATUS
from tokenloom.protocol.request_ids import log_event

log = logging.getLogger(__name__)


Handler = Callable[[Request, Any], Awaitable[Response | ApiRequest]]  # also given a POST's body


class Endpoint:
    """One route as an ASGI app, which checks access, runs the handler and reports errors."""

    def __init__(
        self, route: str, handler: Handler, access: AccessCheck | None, room: Room, replies: Counter
    ) -> None:
        self._route, self._handler, self._access, self._replies = route, handler, access, replies
        self._room = room

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers one request, and then counts, logs and traces it."""
        request, started = Request(scope, receive), time.time()
        request_id = request_id_for(request)
        reply, outcome = Reply(scope, receive, send, request_id), None

        async def answer(bodies: list[Any], claim: Claim | None = None) -> None:
            nonlocal outcome
            outcome = await self._handler(request, bodies.pop())  # which keeps only what it needs
            if isinstance(outcome, Response):
                await reply.send(outcome)
                return
            if claim:
                outcome.count_memory(claim.grow)
            if outcome.is_streamed:
                await reply.stream(outcome.events())
            else:
                await reply.send(json_response(await outcome.whole()))

        try:
            tenant = self._access.check(request) if self._access else ""
            request.state.caller = Caller(request_id, tenant)
            if request.method == "POST":
                with self._room.claim(tenant) as claim:
                    await reply.unless_abandoned(answer([await read_json(request, claim)], claim))
            else:
                await reply.unless_abandoned(answer([None]))
        except (ClientDisconnect, OSError):
            reply.status = ABANDONED_STATUS
        except asyncio.CancelledError:  # the server is stopping, and its patience has run out
            await reply.fail(ApiError(503, "unavailable", "the server stopped; send it again"))
            raise
        except TokenloomError as error:
            await reply.fail(error)
        except Exception:
            log.exception("request %s failed", request_id)
            await reply.fail(ApiError(500, "internal_error", "see the frontend's log"))
        self._replies.labels(self._route, reply.status).inc()
        if request.method == "POST":
            seconds = round(time.time() - started, 3)
            log_event(
                "answered", request_id, route=self._route, status=reply.status, seconds=seconds
            )
        if isinstance(outcome, ApiRequest):
            tracing.record(self._route, request.headers, started, reply.status, outcome)
