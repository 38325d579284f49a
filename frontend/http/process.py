"""The frontend process. It runs uvicorn: Granian streams no faster, and takes more memory."""

import logging
import math
import resource
from contextlib import suppress
from pathlib import Path
from types import FrameType

import uvicorn

from tokenloom import RouterClient
from tokenloom.frontend.http import tracing
from tokenloom.frontend.http.app import create_app
from tokenloom.frontend.http.config import FrontendConfig
from tokenloom.frontend.http.connections import LimitedConnection
from tokenloom.frontend.http.tls import renewing_context
from tokenloom.protocol import limits
from tokenloom.protocol.transport.addresses import listen_on
from tokenloom.runtime.lifecycle import collect_garbage_rarely

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # longer than proxies keep an idle connection, so that they close first


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.should_exit  # at a second signal of any kind
        super().handle_exit(sig, frame)


def run_frontend(router: str, key: Path | None, config: FrontendConfig, insecure: bool) -> None:
    """Serves HTTP for the router at `router` until the process is told to stop."""
    client = RouterClient(router, key=key)
    app = create_app(
        client,
        api_keys=config.api_keys,
        allow_origins=config.allow_origin,
        strict=config.strict,
        like_llama_server=config.like_llama_server,
        image_hosts=config.image_hosts,
        tenant_keys=config.tenant_keys,
        insecure=insecure,
    )
    listener = listen_on(config.host, config.port, "--port")
    _allow_many_connections()
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        http=LimitedConnection,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(config.drain_seconds),
    )
    if config.tls_cert and config.tls_key:
        settings.load()
        settings.ssl = renewing_context(config.tls_cert, config.tls_key)
    send_last_spans = tracing.start_exporting()
    log.info("HTTP at %s", config.url)
    collect_garbage_rarely()
    try:
        _Server(settings).run([listener])
    finally:
        send_last_spans()


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, 2 * limits.MAX_HTTP_CONNECTIONS)
    with suppress(ValueError, OSError):
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
