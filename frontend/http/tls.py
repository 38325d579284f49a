"""TLS from a certificate file and a key file, which may be renewed while the server runs."""

import logging
import ssl
from contextlib import suppress
from pathlib import Path

from tokenloom.protocol.errors import StartupError

log = logging.getLogger(__name__)


def load_context(certificate: Path, key: Path) -> ssl.SSLContext:
    """Returns a server's context for two files in PEM. Raises `StartupError`."""

    def refuse_password() -> str:  # or OpenSSL would wait for one to be typed
        raise StartupError(f"--tls-key {key} has a password; give a copy that has none")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except OSError as error:
        raise StartupError(
            f"cannot use --tls-cert {certificate} with --tls-key {key} ({error.strerror}); give "
            "a certificate and its own key, both in PEM"
        ) from None
    return context


def renewing_context(certificate: Path, key: Path) -> ssl.SSLContext:
    """Returns a context that gives each new connection the latest good pair of files."""

    def stamp() -> list[int]:
        with suppress(OSError):
            return [path.stat().st_mtime_ns for path in (certificate, key)]
        return []

    seen = stamp()
    first = latest = load_context(certificate, key)

    def on_hello(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        nonlocal seen, latest
        if (now := stamp()) != seen:
            seen = now
            try:
                latest = load_context(certificate, key)
            except StartupError as error:
                log.warning("keeping the old certificate: %s", error)
        connection.context = latest

    first.sni_callback = on_hello
    return first
