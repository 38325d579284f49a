"""A few GET routes on a thread, for supervisors that cannot speak ZeroMQ."""

import ssl
import threading
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.transport.addresses import is_host_and_port, listen_on

Answer = tuple[bool, bytes]  # whether all is well, and a text
Routes = Mapping[str, Callable[[], Answer]]

_CLIENT_SECONDS = 2


def verdict(is_well: bool, otherwise: str) -> Answer:
    """Returns a route's answer: "ok" if all is well, or else the text `otherwise`."""
    return is_well, b"ok\n" if is_well else f"{otherwise}\n".encode()


def serve_probe(address: str, routes: Routes) -> None:
    """Serves the routes at HOST:PORT on a daemon thread, with 200 if all is well or else 503."""
    host, _, port = address.rpartition(":")
    if not is_host_and_port(address):
        raise StartupError(f"--probe takes HOST:PORT, not {address!r}")
    listener = listen_on(host.strip("[]"), int(port), "--probe")

    class Handler(BaseHTTPRequestHandler):
        """Answers a GET from its route, or with 404 and the list of routes."""

        timeout = _CLIENT_SECONDS

        def do_GET(self) -> None:
            """Calls the path's route, ignoring any query, and sends its answer as text."""
            route = routes.get(self.path.partition("?")[0])
            is_well, text = route() if route else (False, " ".join(routes).encode())
            self.send_response(200 if is_well else 503 if route else 404)
            self.send_header("content-type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("content-length", str(len(text)))
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(text)

        def log_message(self, *_: object) -> None:
            """Logs nothing, in place of a line for each request."""

    server = ThreadingHTTPServer(listener.getsockname()[:2], Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=[60], name="probe", daemon=True).start()


def is_healthy(host: str, port: int, has_tls: bool = False) -> bool:
    """Returns whether the probe or frontend bound to `host` answers `/health` with 200."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    http = HTTPConnection(host, port, timeout=1)
    if has_tls:  # it is our own child, and is told no secret, so any certificate will do
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        http = HTTPSConnection(host, port, timeout=1, context=context)
    with suppress(OSError, HTTPException), closing(http):
        http.request("GET", "/health")
        return http.getresponse().status == 200
    return False
