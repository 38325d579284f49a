"""The frontend's routes, as an ASGI app."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, Counter, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenloom import ClusterStatus, RouterClient, RouterUnavailable
from tokenloom.frontend.api.bodies import Json
from tokenloom.frontend.api.caller import Caller
from tokenloom.frontend.api.errors import ApiError
from tokenloom.frontend.http.access import AccessCheck
from tokenloom.frontend.http.endpoint import Endpoint, Shared
from tokenloom.frontend.http.outgoing import (
    ID_HEADERS,
    IGNORED_HEADER,
    RATE_LIMIT_HEADERS,
    error_response,
)
from tokenloom.frontend.page.routes import PAGE
from tokenloom.frontend.routes import OPENAI, ROUTES, Api, Handler
from tokenloom.protocol.errors import one_line
from tokenloom.runtime import metrics


def create_app(
    client: RouterClient | None = None,
    *,
    api_keys: Collection[str] = (),
    allow_origins: Collection[str] = (),
    strict: bool = False,
    like_llama_server: bool = False,
    image_hosts: Collection[str] = (),
    tenant_keys: bool = False,
    insecure: bool = False,
) -> Starlette:
    """Makes the ASGI app that serves the HTTP APIs through `client`.

    It needs no start-up or shut-down, so it can be mounted under any path of another app. The last
    five arguments are the frontend's flags of those names.
    """
    api_keys, allow_origins, image_hosts = (
        [given] if isinstance(given, str) else given
        for given in (api_keys, allow_origins, image_hosts)
    )
    client, own = client or RouterClient(), _OwnRoutes()
    access = AccessCheck(api_keys, allow_origins, client if tenant_keys else None, insecure)
    shared = Shared(client, own.replies, strict, frozenset(map(str.lower, image_hosts)))

    def route(
        method: str, path: str, handler: Handler, api: Api = OPENAI, is_open: bool = False
    ) -> Route:
        api = api.like_llama_server() if like_llama_server else api
        endpoint = Endpoint(path, handler, api, None if is_open else access, shared)
        return Route(path, endpoint, methods=[method])

    routes = [
        *(route(*each) for each in ROUTES),
        route("GET", "/status", own.status),
        route("GET", "/metrics", own.metrics),
        route("GET", "/health", own.health, is_open=True),
        route("GET", "/ready", own.ready, is_open=True),
        route("GET", "/v1/health", own.ready, is_open=True),
        *(route(method, path, handler, is_open=is_open) for method, path, handler, is_open in PAGE),
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=list(allow_origins),
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["retry-after", *ID_HEADERS, IGNORED_HEADER, *RATE_LIMIT_HEADERS],
    )
    return Starlette(
        routes=routes,
        middleware=[cors] if allow_origins else [],
        exception_handlers={HTTPException: own.no_such_route},
    )


class _OwnRoutes:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.replies = Counter(
            "tokenloom_http_requests",
            "HTTP requests that this frontend has answered.",
            ["route", "status"],
            registry=self._registry,
        )

    async def status(self, caller: Caller, _: Any) -> ClusterStatus:
        return await caller.status()

    async def metrics(self, caller: Caller, _: Any) -> Response:
        status = None
        with suppress(RouterUnavailable):
            status = await caller.status()
        text = metrics.render(status) + generate_latest(self._registry)
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def health(self, *_: Any) -> Json:
        return {"status": "ok"}

    async def ready(self, caller: Caller, _: Any) -> Json:
        with suppress(RouterUnavailable):  # its message has addresses, and this route needs no key
            if (await caller.client.status()).ready:
                return {"status": "ok"}
        raise ApiError(503, "unavailable", "no model can be served; see `tokenloom status`")

    async def no_such_route(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        path, headers = one_line(request.scope["path"]), error.headers or {}
        reason = f"the route {path} does not exist"
        if allowed := headers.get("Allow"):
            reason = f"the route {path} takes {allowed}, and not {request.method}"
        elif "/v1/v1/" in path:
            reason += "; leave /v1 out of this client's base URL"
        self.replies.labels("unknown", error.status_code).inc()  # a label for each path has no end
        response = error_response(ApiError(error.status_code, None, reason))
        response.headers.update(headers)
        return response
