"""What every route does around its handler: access, errors, and the record of it."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Counter
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom import InvalidRequest, RouterClient, TokenloomError
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.errors import ApiError
from tokenloom.frontend.api.request import ApiRequest, ModelRequest
from tokenloom.frontend.api.store import Store
from tokenloom.frontend.http import tracing
from tokenloom.frontend.http.access import AccessCheck
from tokenloom.frontend.http.ignored import IgnoredFields
from tokenloom.frontend.http.incoming import read_json, request_id_for
from tokenloom.frontend.http.outgoing import Reply, json_response
from tokenloom.frontend.http.room import Claim, Room
from tokenloom.frontend.routes import CHAT_PATHS, Api, Handler
from tokenloom.protocol import limits
from tokenloom.protocol.errors import ABANDONED_STATUS
from tokenloom.protocol.request_ids import log_event, log_outcome

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shared:
    """What the routes of one app have in common."""

    client: RouterClient
    replies: Counter
    is_strict: bool
    image_hosts: frozenset[str] = frozenset()
    room: Room = field(default_factory=Room)
    store: Store = field(default_factory=lambda: Store(limits.MAX_STORED_RESPONSE_BYTES))
    ignored: IgnoredFields = field(default_factory=IgnoredFields)


class Endpoint:
    """One route as an ASGI app, which checks access, runs the handler and reports errors."""

    def __init__(
        self, route: str, handler: Handler, api: Api, access: AccessCheck | None, shared: Shared
    ) -> None:
        self._route, self._handler, self._api, self._access = route, handler, api, access
        self._shared = shared

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers one request, and then counts, logs and traces it."""
        request, started, shared = Request(scope, receive), time.time(), self._shared
        request_id = request_id_for(request)
        caller = Caller(
            shared.client,
            request_id,
            store=shared.store,
            image_hosts=shared.image_hosts,
            is_strict=shared.is_strict,
            is_llama_servers=self._api.is_llama_servers,
        )
        reply, outcome = Reply(scope, receive, send, caller, self._api.describe_error), None

        async def answer(given: list[Any], claim: Claim | None = None) -> None:
            nonlocal outcome
            outcome = await self._handler(caller, given.pop())  # which keeps only what it needs
            shared.ignored.log(self._route, caller.ignored)
            if not isinstance(outcome, ModelRequest):
                await reply.send(
                    outcome if isinstance(outcome, Response) else json_response(outcome)
                )
                return
            if claim:
                outcome.count_memory(claim.grow)
            if isinstance(outcome, ApiRequest) and outcome.is_streamed:
                await reply.stream(outcome)
            else:
                await reply.send(json_response(await outcome.whole()))

        try:
            is_post = request.method == "POST"
            if self._access:
                caller.tenant, caller.owner = await self._access.check(request, is_post)
            if is_post:
                with shared.room.claim(caller.owner) as claim:
                    body = [await read_json(request, claim, self._route in CHAT_PATHS)]
                    await reply.unless_abandoned(answer(body, claim))
            else:
                await reply.unless_abandoned(
                    answer([{**request.query_params, **request.path_params}])
                )
        except (ClientDisconnect, OSError):
            reply.status = ABANDONED_STATUS
        except asyncio.CancelledError:  # the server is stopping, and its patience has run out
            await reply.fail(ApiError(503, "unavailable", "the server stopped; send it again"))
            raise
        except TokenloomError as error:
            await reply.fail(error)
            if request.method == "POST" and not error.is_logged:
                self._log_refusal(caller, error, reply.status)
        except Exception:
            log.exception("request %s failed", request_id)
            await reply.fail(ApiError(500, "internal_error", "see the frontend's log"))
        shared.replies.labels(self._route, reply.status).inc()
        if request.method == "POST":
            seconds = round(time.time() - started, 3)
            log_event(
                "answered", request_id, route=self._route, status=reply.status, seconds=seconds
            )
        if isinstance(outcome, ModelRequest):
            tracing.record(self._route, request.headers, started, reply.status, outcome)

    def _log_refusal(self, caller: Caller, error: TokenloomError, status: int) -> None:
        """Logs the line of a request whose error no router has logged."""
        if isinstance(error, ApiError) and status < 500:
            error = InvalidRequest()
        log_outcome(caller.request_id, caller.owner, "", error, route=self._route, status=status)
