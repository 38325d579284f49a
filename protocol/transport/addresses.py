"""Checking `tcp://` and `ipc://` addresses, and the files behind the latter."""

import errno
import ipaddress
import socket
from pathlib import Path

import zmq

from tokenloom.protocol.errors import StartupError

DNS_SCHEME = "dns://"  # for each address that a name has, now and later
_MAX_PORT = 65_535


def ipc_path(address: str) -> Path | None:
    return Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None


def tcp_host(address: str) -> str:
    return address.removeprefix("tcp://").rpartition(":")[0]


def is_wildcard(address: str) -> bool:
    return address.startswith("tcp://") and tcp_host(address) in ("*", "0.0.0.0", "[::]")


def is_local(address: str) -> bool:
    if not address.startswith("tcp://"):
        return True
    host = tcp_host(address)
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host in ("localhost", "lo", "lo0")


def dialable(address: str) -> str:
    """The address at which this machine reaches a socket bound to `address`."""
    return f"tcp://127.0.0.1:{address.rpartition(':')[2]}" if is_wildcard(address) else address


def is_host_and_port(text: str) -> bool:
    host, _, port = text.rpartition(":")
    return bool(host) and port.isascii() and port.isdigit() and 0 < int(port) <= _MAX_PORT


def check_address(address: str) -> None:
    if address.startswith("ipc://") and address != "ipc://":
        if len(address.removeprefix("ipc://").encode()) > zmq.IPC_PATH_MAX_LEN:
            raise StartupError(
                f"the path in {address!r} is over {zmq.IPC_PATH_MAX_LEN} bytes; use a shorter one"
            )
        return
    if not (address.startswith("tcp://") and is_host_and_port(address.removeprefix("tcp://"))):
        raise StartupError(f"{address!r} is not an address; write tcp://HOST:PORT or ipc://PATH")


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def remove_stale_socket(address: str) -> None:
    """Delete the file behind an ipc address, unless a process is listening on it."""
    path = ipc_path(address)
    if path and path.is_socket() and not is_listening(path):
        path.unlink(missing_ok=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def free_address() -> str:
    return f"tcp://127.0.0.1:{free_port()}"


def listen_on(host: str, port: int, flag: str) -> socket.socket:
    """A plain TCP socket, for HTTP."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
        reason = "already in use" if is_taken else "not an address that this process can have"
        raise StartupError(
            f"cannot listen on {host}:{port}: {reason}; choose another with {flag}"
        ) from None
