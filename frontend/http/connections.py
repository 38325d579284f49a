"""The limits on a frontend's connections, which uvicorn would apply to its health check too."""

import asyncio
import time
from functools import partial
from typing import Any, ClassVar

from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom.frontend.api.errors import ApiError
from tokenloom.frontend.http.outgoing import error_response
from tokenloom.frontend.http.upgrades import DecliningUpgrades
from tokenloom.protocol import limits

_SPARE_CONNECTIONS = 1024  # beyond the limit, for health checks and refusals
_SILENT_SECONDS = 10.0  # without a first request, after which a connection makes way for another
_GOODBYE_SECONDS = 1.0
_LONG_HEAD = f"the headers are over {limits.MAX_HTTP_HEAD_BYTES:,} bytes; shorten them"


class LimitedConnection(DecliningUpgrades):
    """An HTTP connection. One that comes when there are too many is good only for the probes."""

    _silent: ClassVar[dict["LimitedConnection", float]] = {}  # to when each came, oldest first
    _is_surplus = False
    _head_bytes: int | None = None  # while a request's head is coming

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Takes a connection, if need be in place of one that has never asked for anything."""
        super().connection_made(transport)
        now, silent = time.monotonic(), self._silent
        silent[self] = now
        excess = len(self.connections) - limits.MAX_HTTP_CONNECTIONS
        if excess > 0:
            oldest = next(iter(silent))
            self._is_surplus = now - silent[oldest] < _SILENT_SECONDS
            if not self._is_surplus or excess > _SPARE_CONNECTIONS:
                del silent[oldest]
                oldest.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        """Forgets the connection."""
        self._silent.pop(self, None)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        """Closes the connection once it is idle, without waiting long for TLS's last word."""
        super().shutdown()
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle and self.scheme == "https":  # a client's pool does not read its idle connections
            self.loop.call_later(_GOODBYE_SECONDS, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        """Parses what has come, and refuses a head that goes on for too long."""
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > limits.MAX_HTTP_HEAD_BYTES:
                self.send_400_response(_LONG_HEAD)

    def on_message_begin(self) -> None:
        """Starts counting a request's head."""
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        """Starts a request, which is the last if it is refused or its connection is surplus."""
        if self.asks_for_upgrade():  # its head will come again, without that
            return
        self._head_bytes = None
        self._silent.pop(self, None)
        is_refused = self._is_surplus and len(self.connections) > limits.MAX_HTTP_CONNECTIONS
        self._is_surplus = False
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        is_long = size > limits.MAX_HTTP_HEAD_BYTES
        app: Any = self.app
        if is_long:
            app = error_response(ApiError(400, None, _LONG_HEAD))
        elif is_refused:
            app = partial(_only_probes, app)
        self.app = app
        super().on_headers_complete()
        if is_long or is_refused:
            self.cycle.keep_alive = False


async def _only_probes(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["path"] not in ("/health", "/ready", "/v1/health"):
        reason = f"this server has its limit of {limits.MAX_HTTP_CONNECTIONS:,} connections"
        app = error_response(ApiError(503, "unavailable", f"{reason}; retry later"))
    await app(scope, receive, send)
